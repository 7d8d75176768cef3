"""Squares each number in a call of its own, which leaves the result in a file."""

import json
import sys
from pathlib import Path

import slurminade


@slurminade.slurmify
def square(n):
    Path(f"{n}.txt").write_text(str(n * n))


def dispatch(dispatcher: slurminade.dispatcher.Dispatcher, steps: int) -> None:
    slurminade.set_dispatch_limit(None)
    slurminade.set_dispatcher(dispatcher)
    for n in range(steps):
        square.distribute(n)


def main(runner: str, steps: int) -> None:
    if runner == "Pilot":
        import pilot
        from pilot.integrations.slurminade import PilotDispatcher

        with pilot.start(cores=2):
            dispatch(PilotDispatcher(), steps)
    else:
        dispatch(getattr(slurminade.dispatcher, runner)(), steps)
    print(json.dumps([int(Path(f"{n}.txt").read_text()) for n in range(steps)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
