"""Squares each number in a shell job of its own."""

import json
import subprocess
import sys
from pathlib import Path

SNAKEFILE = """
rule all:
    input: expand("out/{n}.txt", n=range(config["steps"]))

rule square:
    output: "out/{n}.txt"
    shell: "echo $(({wildcards.n} * {wildcards.n})) > {output}"
"""
# With Pilot, --jobs is how many are submitted ahead. The pilot's cores decide how many run.
OPTIONS = {"Pilot": "--executor pilot --pilot-cores 2 --jobs 100", "Pilot, --jobs 2": "--executor pilot --jobs 2"}


def main(runner: str, steps: int) -> None:
    Path("Snakefile").write_text(SNAKEFILE)
    options = OPTIONS.get(runner, runner).split()
    subprocess.run([sys.executable, "-m", "snakemake", *options, "--config", f"steps={steps}"], check=True)
    print(json.dumps([int(Path(f"out/{n}.txt").read_text()) for n in range(steps)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
