"""One Session's part of a store."""

import os

from pilot.model.errors import DoesNotExist
from pilot.model.manifest import files_of
from pilot.model.records import Blob, Outcome
from pilot.system import linux
from pilot.system.state_folder import home

from .backends.base import LOGS, TABLES, Backend
from .blobs import Blobs
from .inbox import Inbox
from .journal import Journal
from .records import Records
from .value_files import Location, ValueFiles


class SessionStore:
    def __init__(self, backend: Backend, session: str, sandboxes: str | None = None) -> None:
        """An agent gives the folder of its `sandboxes`, where it then caches value files if it has to."""
        self.backend, self.uid, self._sandboxes = backend, session, sandboxes
        self.inbox = Inbox(backend, session)
        self.records = Records(backend, session)
        self.blobs = Blobs(backend, session)
        self.files = ValueFiles(self._locate_files, lambda: self.blobs)
        self.journal = Journal(backend, session, self.files)

    def copy_values(self, other: "SessionStore", outcome: Outcome) -> None:
        """Copy what a Done unit's outcome names from another Session. Raises DoesNotExist if that is being deleted."""
        named = [each for each in (outcome.result, outcome.stdout, outcome.stderr) if isinstance(each, Blob)]
        self.blobs.write(copies := {blob: other.blobs.read(blob) for blob in named})
        # The manifest is asked, since a process of the first release drops `result_file` from a record that it writes.
        result = copies[outcome.result] if isinstance(outcome.result, Blob) else outcome.result
        for file in files_of(result or b""):
            other.files.copy_to(self.files, file)

    def erase(self) -> None:
        """Delete everything. The Session's own record goes last, so that an interrupted erase is taken up again."""
        if self.records.session() is not None:
            self.files.erase()
        for table in (*LOGS, *reversed(TABLES)):
            self.backend.delete(table, {"session": self.uid})

    def _locate_files(self) -> Location:
        if (session := self.records.session()) is None:
            raise DoesNotExist(f"The Session {self.uid!r} has been deleted.")
        name = os.path.basename(session.folder)  # Unlike the uid, it does not pass to a later Session.
        if (folder := self.backend.value_folder()) is not None:
            return Location(f"{folder}/{name}", is_cache=False)
        own = session.folder if self._sandboxes or os.path.isdir(session.folder) else home() / "sessions" / name
        # A cache is never synced, so none of it is trusted after the host has restarted.
        return Location(f"{self._sandboxes or f'{own}/sandboxes'}/.values.{name}.{linux.boot_id()}", is_cache=True)
