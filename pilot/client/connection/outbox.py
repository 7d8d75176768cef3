"""Sends this process's requests to the inbox, in order, and units that nobody waits for in the background."""

import logging
import threading
import time
from collections.abc import Callable

from pilot.client.submit.cache.lookup import attach_outcomes
from pilot.client.submit.drafts import Drafts
from pilot.model.errors import DatabaseError
from pilot.model.messages import Request, SubmitUnits
from pilot.model.records import Blob
from pilot.store.session_store import SessionStore

log = logging.getLogger("pilot")
_GATHER = 0.005  # after a batch, so that a loop of calls makes a few large ones
_MOST_HELD = 20_000


class Outbox:
    def __init__(
        self, store: SessionStore, writer: str, on_sent: Callable[[], None], spawner: Callable[[], str | None]
    ) -> None:
        self._store, self._writer, self._on_sent, self._spawner = store, writer, on_sent, spawner
        self._sending = threading.RLock()
        self._held_lock = threading.Lock()
        self._due = threading.Event()
        self._held: list[tuple[str | None, Drafts]] = []  # by spawner
        self._taken: tuple[tuple[str | None, Drafts], ...] = ()  # out of `_held`, and not yet a batch
        self._doubtful: list[tuple[list[Request], dict[Blob, bytes]]] = []  # the first is batch `sent + 1`
        self._written: set[Blob] = set()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self.sent = 0

    def enqueue(self, request: Request, blobs: dict[Blob, bytes] | None = None) -> int:
        """Make a request the next batch, for `flush` to write, and return its number.

        A batch whose write was interrupted may or may not be in the store. It stays first in line, unchanged, which
        keeps the numbers free of gaps.
        """
        with self._sending:
            self._doubtful.append(([request], blobs or {}))
            return self.sent + len(self._doubtful)

    def submission(self, drafts: Drafts, spawner: str | None, background: bool = False) -> SubmitUnits:
        attach_outcomes(self._store, drafts)
        return SubmitUnits(drafts.units, background, spawner, drafts.derived, drafts.refresh, drafts.singletons)

    def hold(self, drafts: Drafts) -> None:
        """Have units sent in the background. Those of one call stay in one batch."""
        spawner = self._spawner()
        with self._held_lock:
            if not self._held or self._held[-1][0] != spawner:
                self._held.append((spawner, Drafts()))
            (held := self._held[-1][1]).extend(drafts)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="pilot-outbox", daemon=True)
                self._thread.start()
        if len(held.units) > _MOST_HELD:
            self.flush()  # the store cannot keep up, or is away
        elif not self._due.is_set():
            self._due.set()

    @property
    def empty(self) -> bool:
        return not self._held and not self._doubtful and not self._taken

    def flush(self) -> None:
        """Return once all that was held is in the store."""
        with self._sending:
            with self._held_lock:
                self._taken, self._held = (*self._taken, *self._held), []
            if self._taken:
                requests: list[Request] = [self.submission(drafts, spawner, True) for spawner, drafts in self._taken]
                blobs = {blob: data for _, drafts in self._taken for blob, data in drafts.blobs.items()}
                self._doubtful, self._taken = [*self._doubtful, (requests, blobs)], ()
            self._drain()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def _drain(self) -> None:
        while self._doubtful:
            requests, blobs = self._doubtful[0]
            self._store.blobs.write({blob: data for blob, data in blobs.items() if blob not in self._written})
            self._store.inbox.send(self._writer, self.sent + 1, requests)
            self._doubtful, self.sent = self._doubtful[1:], self.sent + 1
            if len(self._written) > 10_000:
                self._written.clear()
            self._written.update(blobs)
            self._on_sent()

    def _run(self) -> None:
        while self._due.wait() and not self._stopped:
            self._due.clear()
            try:
                self.flush()
                if self._held:  # a caller that waits for each result has nothing to gather
                    time.sleep(_GATHER)
            except DatabaseError as error:
                log.warning("Units are waiting to be submitted. %s", error)
                time.sleep(1)
                self._due.set()
