"""The submitter's environment, which pilots start in. It stays in a private file and never enters the store."""

import os
import pickle
from pathlib import Path
from typing import NamedTuple

from pilot.store.address import SECRET_VARIABLES, Address
from pilot.system import linux
from pilot.system.state_folder import write_private

UNIT_VARIABLES = ("PILOT_SESSION_ID", "PILOT_ID", "PILOT_UNIT_ID", "PILOT_ATTEMPT", "PILOT_TREE")


class SubmitEnvironment(NamedTuple):
    environment: dict[str, str]
    affinity: list[int]

    @classmethod
    def capture(cls, store: Address | None = None) -> "SubmitEnvironment":
        """This process's, without the store's password and without the variables of a unit that it may run in."""
        kept = {name: value for name, value in os.environ.items() if name not in (*SECRET_VARIABLES, *UNIT_VARIABLES)}
        if store is not None and store.conceal(store.url) != store.url:
            kept = {name: value for name, value in kept.items() if store.url not in value}
        if path := kept.get("PYTHONPATH"):  # the processes that get it have another working folder
            kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        return cls(kept, linux.affinity())

    @classmethod
    def load(cls, path: str | None) -> "SubmitEnvironment":
        """The environment saved at `path`, or this process's if that file is not on this host."""
        try:
            return cls.read(path) if path else cls.capture()
        except OSError:
            return cls.capture()

    @classmethod
    def read(cls, path: str) -> "SubmitEnvironment":
        """The environment saved at `path`. Raises OSError."""
        return cls(*pickle.loads(Path(path).read_bytes()))

    def save(self, path: Path) -> str:
        write_private(path, pickle.dumps(tuple(self)))
        return str(path)
