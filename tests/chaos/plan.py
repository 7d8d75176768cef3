"""What a run is made of, and what each of its units must come to."""

import random
from dataclasses import dataclass
from pathlib import Path

from pilot import DONE

SESSION = "chaos"
PILOTS, CORES, LEASE = 4, 4, 6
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

    @property
    def waves(self):
        return range(-(-self.units // self.wave))

    def rng(self, name):
        return random.Random(f"{self.seed}/{name}")


@dataclass(frozen=True)
class Expected:
    result: object = PRINTED_TAG
    parents: tuple = ()  # The names of the units that must have ended before it starts
    state: str = DONE
