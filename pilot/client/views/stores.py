"""The stores that an Overview reads: the one that was named, or else all that the state folder knows of."""

import logging
import threading
from collections.abc import Iterator

from pilot.client.connection.addresses import names_no_store, resolve_address
from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.records import Session
from pilot.store import catalog, connect
from pilot.store.address import Address
from pilot.store.backends.base import Backend
from pilot.store.backends.host_lock import HostLock
from pilot.store.records import all_sessions
from pilot.store.session_store import SessionStore

log = logging.getLogger("pilot")
_RELEASE_INTERVAL = 0.5  # A job waits some seconds for its file, so a dashboard must not keep that open.
_MOST_NAMED = 3


class Stores:
    def __init__(self, database_url: str | None, database_name: str | None) -> None:
        self.main = resolve_address(database_url, database_name)
        self._is_default = names_no_store(database_url)
        self._lock = threading.RLock()
        self._addresses: dict[tuple[str, str | None], Address] = {}
        self._last_seen: dict[str, tuple[str, str | None] | None] = {}  # by uid: its store, or None for the main one
        self._open: dict[Address, Backend] = {}
        self._job_files: list[Backend] = []  # A closed one opens again at its next use.
        self._last_file: Backend | None = None
        self._closed = threading.Event()
        self._warned: set[str] = set()
        if not self._notes():  # Otherwise a job may be using the main store, while others can be read.
            self._connect(self.main)

    def uids(self) -> list[str]:
        """The uids of the Sessions, newest first."""
        notes = self._notes()[::-1]
        created = {note.uid: note.created for note in notes}
        self._last_seen |= {note.uid: (note.url, note.database) for note in notes}
        try:
            own = {session.uid: session.created for session in all_sessions(self._connect(self.main))}
            created |= own
            self._last_seen |= dict.fromkeys(own)
        except DatabaseError as error:
            if not created:
                raise
            self.warn(error)
        return sorted(created, key=created.__getitem__)[::-1]

    def readable(self, uids: list[str]) -> list[str]:
        """Leave out the Sessions whose files are in use by jobs on other hosts. Opening each would take seconds."""
        paths = {
            uid: self._address(key).path for uid in uids if (key := self._last_seen.get(uid)) and key[0] != "managed"
        }
        if busy := [uid for uid, path in paths.items() if path and HostLock(path).is_held_elsewhere()]:
            more = f" and {len(busy) - _MOST_NAMED:,} more" if len(busy) > _MOST_NAMED else ""
            self.warn(f"Jobs on other hosts are using the files of {', '.join(busy[:_MOST_NAMED])}{more}.")
        return [uid for uid in uids if uid not in busy]

    def open(self, uid: str, units: bool = True) -> tuple[SessionStore, Session, Address]:
        """Raise DoesNotExist if no store has the Session. Without `units`, their records may lag."""
        failure, tried = None, set()
        for address in self._candidates(uid):
            if address in tried:
                continue
            tried.add(address)
            try:
                store = SessionStore(self._connect(address), uid)
                if units or not store.journal.outline():
                    store.journal.fold()  # A service that died may have left the records behind the journal.
                if (record := store.records.session()) is not None:
                    return store, record, address
            except DatabaseError as error:
                failure = error
        raise failure or DoesNotExist(f"The store {self.main} has no Session {uid!r}.")

    def is_elsewhere(self, uid: str) -> bool:
        return bool(self._notes(uid))

    def warn(self, error: DatabaseError | str) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            log.warning("Some Sessions are left out. %s", error)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for backend in self._open.values():
                backend.close()

    def _notes(self, uid: str | None = None) -> list[catalog.Note]:
        return catalog.notes(uid) if self._is_default else []

    def _candidates(self, uid: str) -> Iterator[Address]:
        if uid in self._last_seen:  # This spares a listing of all Sessions' folders for each Session.
            yield self._address(self._last_seen[uid])
        if not (notes := self._notes(uid)) or catalog.is_unlisted(uid):
            yield resolve_address(session=uid) if self._is_default and not notes else self.main
        for note in notes:
            yield self._address((note.url, note.database))

    def _address(self, key: tuple[str, str | None] | None) -> Address:
        if key is not None and key not in self._addresses:
            self._addresses[key] = resolve_address(*key)
        return self.main if key is None else self._addresses[key]

    def _connect(self, address: Address) -> Backend:
        with self._lock:
            is_job_file = address.path is not None and address != self.main
            if (backend := self._open.get(address)) is None:
                backend = self._open[address] = connect(address, create=not is_job_file)
                if is_job_file:
                    self._job_files.append(backend)
                    if len(self._job_files) == 1:
                        threading.Thread(target=self._release_job_files, daemon=True).start()
            if is_job_file and backend is not self._last_file:  # An array of a thousand jobs has a thousand files.
                if self._last_file is not None:
                    self._last_file.close()
                self._last_file = backend
            return backend

    def _release_job_files(self) -> None:
        while not self._closed.wait(_RELEASE_INTERVAL):
            for backend in self._job_files:
                backend.close()
