"""Squares each number in a call of its own."""

import json
import sys

import joblib


def square(n):
    return n * n


def main(runner: str, steps: int) -> None:
    if runner == "Pilot":
        import pilot.integrations.joblib  # noqa: F401

    with joblib.parallel_config(backend=runner.lower(), n_jobs=2):
        print(json.dumps(joblib.Parallel()(joblib.delayed(square)(n) for n in range(steps))))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
