"""Sends this process's requests to the inbox, in order. Units that nobody waits for are sent in the background."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pilot.model.errors import DatabaseError
from pilot.model.messages import Request, RunningTry, SubmitUnits
from pilot.model.records import Blob, Unit
from pilot.store.session_store import SessionStore

log = logging.getLogger("pilot")
_GATHER = 0.005  # The pause after a batch, which lets a loop of calls make a few large batches.
_MOST_HELD = 20_000


@dataclass
class Drafts:
    """Units on their way to the store, with the blobs that they name."""

    units: list[Unit] = field(default_factory=list)
    blobs: dict[Blob, bytes] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)  # SubmitUnits explains this field and the next two.
    refresh: list[str] = field(default_factory=list)
    singletons: list[str] = field(default_factory=list)
    # This runs once for a whole batch, just before it is sent. The cache looks up earlier outcomes here.
    before_sending: Callable[[SessionStore, "Drafts"], None] | None = None

    def extend(self, other: "Drafts") -> None:
        self.units += other.units
        self.blobs.update(other.blobs)
        self.derived += other.derived
        self.refresh += other.refresh
        self.singletons += other.singletons
        if other.before_sending is not None:
            self.before_sending = other.before_sending


class Outbox:
    """Numbers this process's batches without gaps. `spawner` gives the try, if any, that this process is running."""

    def __init__(
        self, store: SessionStore, writer: str, on_sent: Callable[[], None], spawner: Callable[[], RunningTry | None]
    ) -> None:
        self._store, self._writer, self._on_sent, self._spawner = store, writer, on_sent, spawner
        self._sending = threading.RLock()
        self._held_lock = threading.Lock()
        self._due = threading.Event()
        self._held: list[tuple[RunningTry | None, Drafts]] = []  # Each pair has the units of one spawner.
        self._taken: tuple[
            tuple[RunningTry | None, Drafts], ...
        ] = ()  # These have left `_held`, and are not yet a batch.
        self._unsent: list[tuple[list[Request], dict[Blob, bytes]]] = []  # The first is batch `sent + 1`.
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
            self._unsent.append(([request], blobs or {}))
            return self.sent + len(self._unsent)

    def submission(self, drafts: Drafts, spawner: RunningTry | None, background: bool = False) -> SubmitUnits:
        """Make the request that submits these drafts."""
        if drafts.before_sending is not None:
            drafts.before_sending(self._store, drafts)
        uid = None if spawner is None else spawner.uid
        return SubmitUnits(drafts.units, background, uid, drafts.derived, drafts.refresh, drafts.singletons, spawner)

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
            self.flush()  # The store is slow or unreachable, so make the caller wait.
        elif not self._due.is_set():
            self._due.set()

    @property
    def empty(self) -> bool:
        return not self._held and not self._unsent and not self._taken

    def flush(self) -> None:
        """Return once all that was held is in the store."""
        with self._sending:
            with self._held_lock:
                self._taken, self._held = (*self._taken, *self._held), []
            if self._taken:
                requests: list[Request] = [self.submission(drafts, spawner, True) for spawner, drafts in self._taken]
                blobs = {blob: data for _, drafts in self._taken for blob, data in drafts.blobs.items()}
                self._unsent, self._taken = [*self._unsent, (requests, blobs)], ()
            self._drain()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def _drain(self) -> None:
        while self._unsent:
            requests, blobs = self._unsent[0]
            self._store.blobs.write({blob: data for blob, data in blobs.items() if blob not in self._written})
            self._store.inbox.send(self._writer, self.sent + 1, requests)
            self._unsent, self.sent = self._unsent[1:], self.sent + 1
            if len(self._written) > 10_000:
                self._written.clear()
            self._written.update(blobs)
            self._on_sent()

    def _run(self) -> None:
        while self._due.wait() and not self._stopped:
            self._due.clear()
            try:
                self.flush()
                if self._held:  # A caller that waits for each result must not pay for the pause.
                    time.sleep(_GATHER)
            except DatabaseError as error:
                log.warning("Units are waiting to be submitted. %s", error)
                time.sleep(1)
                self._due.set()
