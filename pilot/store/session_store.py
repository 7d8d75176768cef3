"""One Session's part of a store."""

from .backends.base import LOGS, TABLES, Backend
from .blobs import Blobs
from .inbox import Inbox
from .journal import Journal
from .records import Records


class SessionStore:
    def __init__(self, backend: Backend, session: str) -> None:
        self.backend, self.uid = backend, session
        self.inbox = Inbox(backend, session)
        self.journal = Journal(backend, session)
        self.records = Records(backend, session)
        self.blobs = Blobs(backend, session)

    def erase(self) -> None:
        """Delete everything. The Session's own record goes last, so that an interrupted erase is taken up again."""
        for table in (*LOGS, *reversed(TABLES)):
            self.backend.delete(table, {"session": self.uid})
