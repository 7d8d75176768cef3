"""The service's background threads, which send its heartbeat, outline the journal, and fold and trim it."""

import contextlib
import itertools
import os
import socket
import threading
import time

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.features import SUPPORTED
from pilot.model.messages import Heartbeat, Role
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL

from .engine import Engine
from .sweeping import Sweeper

MANY_UNFOLDED = 50_000  # With more ended units than this in memory, the journal is folded without delay.
_TIDY_EVERY = 0.25
_FOLD_EVERY = 4.0
_OUTLINE_AFTER = 5000  # units in new entries


class Housekeeping:
    def __init__(self, store: SessionStore, engine: Engine, uid: str) -> None:
        self._store, self._engine, self._uid = store, engine, uid
        self.sweeper = Sweeper(store)
        self._stopping = threading.Event()
        jobs = (self._send_heartbeats, self._outline, self._tidy)
        self._threads = [threading.Thread(target=each, daemon=True) for each in jobs]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Return once the threads have ended."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _send_heartbeats(self) -> None:
        host = socket.gethostname()
        for counter in itertools.count(1):
            heartbeat = Heartbeat(self._uid, Role.SERVICE, counter, host, os.getpid(), features=SUPPORTED)
            with contextlib.suppress(DatabaseError):
                self._store.records.heartbeat(heartbeat)
            if self._stopping.wait(HEARTBEAT_INTERVAL):
                return

    def _outline(self) -> None:
        """Keep the counts near the journal's end while the fold lags."""
        seen = 0
        while not self._stopping.wait(2 * _TIDY_EVERY):
            if (written := self._engine.units_written) - seen >= _OUTLINE_AFTER:
                seen = written
                with contextlib.suppress(DatabaseError):
                    self._store.journal.outline()

    def _tidy(self) -> None:
        """Fold when the journal is quiet, or else every few seconds, so that several changes become one write."""
        seen, folded_at = 0, time.monotonic()
        while not self._stopping.wait(_TIDY_EVERY):
            written, backlog = self._engine.written, self._engine.unfolded > MANY_UNFOLDED
            due = written == seen or backlog or time.monotonic() - folded_at > _FOLD_EVERY
            with contextlib.suppress(DatabaseError, DoesNotExist):
                self._engine.tidy(fold=due)
                self.sweeper.sweep(self._engine.mark)
            seen, folded_at = written, time.monotonic() if due else folded_at
