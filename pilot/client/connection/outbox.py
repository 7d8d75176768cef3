"""Sends this process's requests to the inbox, in order. Units that nobody waits for are sent in the background."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from pilot.model.errors import DatabaseError, StoreLost
from pilot.model.messages import Request, RunningTry, SubmitUnits
from pilot.model.records import Blob, Unit
from pilot.store.session_store import SessionStore

from .health import Health
from .mirror import Mirror

_GATHER = 0.005  # The pause after a batch, which lets a loop of calls make a few large batches.
_MOST_HELD = 20_000


@dataclass(slots=True)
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
        self,
        store: SessionStore,
        mirror: Mirror[Any, Any],
        health: Health,
        on_sent: Callable[[], None],
        spawner: Callable[[], RunningTry | None],
    ) -> None:
        self._store, self._mirror, self._health = store, mirror, health
        self._writer, self._on_sent, self._spawner = mirror.writer.uid, on_sent, spawner
        self._sending = threading.RLock()
        self._held_lock = threading.Lock()
        self._due: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C could leave an Event's lock held.
        self._held: list[tuple[RunningTry | None, Drafts]] = []  # Each pair has the units of one spawner.
        # These have left `_held`, and are not yet a batch.
        self._taken: tuple[tuple[RunningTry | None, Drafts], ...] = ()
        self._unsent: list[tuple[list[Request], dict[Blob, bytes]]] = []  # The first is batch `sent + 1`.
        self._written: set[Blob] = set()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self.sent = self._announced = 0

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

    def hold(self, drafts: Drafts, in_background: bool = True) -> None:
        """Have units sent in the background, or else by the next `flush`. Those of one call stay in one batch."""
        spawner = self._spawner()
        with self._held_lock:
            if not self._held or self._held[-1][0] != spawner:
                self._held.append((spawner, Drafts()))
            (held := self._held[-1][1]).extend(drafts)
            if self._thread is None and in_background:
                with contextlib.suppress(RuntimeError):  # No thread can start, as while the interpreter exits.
                    self._thread = self._health.start_thread("pilot-outbox", self._run)
        if len(held.units) > _MOST_HELD or (self._thread is None and in_background):
            self.flush()  # The store is slow or unreachable, so make the caller wait.
        elif self._due.empty():
            self._due.put(None)

    @property
    def empty(self) -> bool:
        return not self._held and not self._unsent and not self._taken

    def flush(self) -> None:
        """Return once all that was held is in the store."""
        with self._sending:
            with self._held_lock:
                self._taken, self._held = (*self._taken, *self._held), []
            if self._taken:
                ready = [each for spawner, drafts in self._taken if (each := self._prepared(drafts, spawner))]
                blobs = {blob: data for _, drafts in self._taken for blob, data in drafts.blobs.items()}
                self._unsent, self._taken = [*self._unsent, (list[Request](ready), blobs)], ()
            self._drain()

    def _prepared(self, drafts: Drafts, spawner: RunningTry | None) -> SubmitUnits | None:
        """Make the request. An error that is not the store's fails these units, so that later ones are not held up."""
        try:
            return self.submission(drafts, spawner, True)
        except DatabaseError:
            raise
        except Exception as error:
            self._mirror.fail_unsubmitted(drafts.units, f"{type(error).__name__}: {error}")
            return None

    def stop(self) -> None:
        self._stopped = True
        self._due.put(None)

    def _drain(self) -> None:
        while self._unsent:
            requests, blobs = self._unsent[0]
            self._store.blobs.write({blob: data for blob, data in blobs.items() if blob not in self._written})
            if self._announced <= self.sent:  # The answer may come before `send` returns.
                self._announced = self.sent + 1
                if units := [unit for each in requests if _in_background(each) for unit in each.units]:
                    self._mirror.unanswered.append((self._announced, units))
            self._store.inbox.send(self._writer, self.sent + 1, requests)
            self._unsent, self.sent = self._unsent[1:], self.sent + 1
            if len(self._written) > 10_000:
                self._written.clear()
            self._written.update(blobs)
            self._on_sent()

    def _run(self) -> None:
        while self._due.get() is None and not self._stopped:
            try:
                self.flush()
                if self._held:  # A caller that waits for each result must not pay for the pause.
                    time.sleep(_GATHER)
            except StoreLost:
                raise
            except DatabaseError as error:
                self._health.note_outage(error)
                time.sleep(1)
                self._due.put(None)


def _in_background(request: Request) -> TypeGuard[SubmitUnits]:
    return isinstance(request, SubmitUnits) and request.background
