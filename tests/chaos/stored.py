"""What the store says of a run. `python -m tests.chaos.stored FILE` writes that to a file."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

from pilot import DONE, FINAL, IncorrectState, Session
from tests.chaos.plan import DROPPED, SESSION


@dataclass
class Stored:
    """What the store says of one unit."""

    uid: str
    name: str
    spawner: tuple  # The uid and tag of the try that submitted it, if its name gives them
    finals: list
    reasons: list  # One for each try, which is None if the try succeeded
    pilots: list  # One for each try
    pilot: str
    started: float | None
    tag: str  # The tag that its recorded try printed
    result: object
    cached: bool
    log: list

    @classmethod
    def of(cls, unit):
        name, _, spawner = unit.name.partition(" of ")
        try:
            result = unit.result() if unit.state == DONE else None
        except IncorrectState:
            result = DROPPED
        tries = unit.attempts
        return cls(
            uid=unit.uid,
            name=name,
            spawner=tuple(spawner.split()),
            finals=[entry.state for entry in unit.state_history if entry.state in FINAL],
            reasons=[each.reason for each in tries],
            pilots=[each.pilot_id for each in tries],
            pilot=unit.pilot_id,
            started=next((each.start_time.timestamp() for each in tries if each.start_time), None),
            tag=(unit.stderr if name.startswith(("reader/", "writer/")) else unit.stdout).strip(),
            result=result,
            cached=unit.cached,
            log=unit.log,
        )

    def __str__(self):
        return f"{self.name} ({self.uid})"


@dataclass
class StoredPilot:
    state: str
    reason: str | None
    lost_nodes: list  # A sentence for each


def read_and_close():
    """The Session's units, and its pilots by uid."""
    session = Session(uid=SESSION)
    manager = session.get_unit_managers()[0]
    units = [Stored.of(unit) for unit in manager.get_units()]
    pilots = {
        row["uid"]: StoredPilot(row["state"], row["reason"], row["warnings"]) for row in session.status()["pilots"]
    }
    session.close()
    return units, pilots


if __name__ == "__main__":
    from tests.chaos import stored  # The pickle must not name `__main__`.

    Path(sys.argv[1]).write_bytes(pickle.dumps(stored.read_and_close()))
