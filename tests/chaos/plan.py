"""What a run is made of, and what each of its units must come to."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pilot import DONE

SESSION = "chaos"
CORES, LEASE = 4, 6
# Three such jobs fill the tests' Slurm, and each node has agents of two.
JOB = {"resource": "slurm", "nodes": 2, "cores": CORES, "memory": "1800M", "runtime": "3m", "idle_timeout": 20}
LOSSES = 4  # So many lost pilots fail a unit.
DROPPED = "(dropped)"
PRINTED_TAG = "(its tag)"


@dataclass(frozen=True)
class Plan:
    folder: Path
    seed: int
    units: int
    wave: int
    faults: int
    every: float
    cluster: bool = False

    @property
    def pilots(self):
        return 3 if self.cluster else 4

    @property
    def waves(self):
        return range(-(-self.units // self.wave))

    def rng(self, name):
        return random.Random(f"{self.seed}/{name}")


class Tag(NamedTuple):
    """Names one try in the log."""

    pilot: str
    number: str
    node: str
    pid: str

    @classmethod
    def of(cls, text):
        return cls(*text.split("/"))

    @property
    def agent(self):
        return self.pilot, self.node


@dataclass(frozen=True)
class Expected:
    result: object = PRINTED_TAG
    parents: tuple = ()  # The names of the units that must have ended before it starts
    state: str = DONE
