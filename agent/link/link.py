"""The agent's side of the store, on two threads, so that a slow or absent store never holds up the units."""

import logging
import os
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

from msgspec import Struct

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.messages import Heartbeat, Order, Report, Role, Run, Stop
from pilot.model.records import Blob, Value
from pilot.model.states import FINAL
from pilot.model.work import Work, decode_work
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, is_listening, service_wakeup

log = logging.getLogger(__name__)
_CHECK_EVERY = (
    8 * HEARTBEAT_INTERVAL
)  # within a lease, so it is due as soon as a silence that could count as death is over


class Payload(Struct, frozen=True, gc=False):
    """What a Run names, fetched."""

    work: Work
    function: bytes | None = None
    inputs: tuple[bytes | None, ...] = ()


Delivery = tuple[Order, Payload | str | None]  # text says why a payload cannot be had


class RecentValues:
    """The latest blobs that passed through this agent, so that a unit's children find its result here."""

    def __init__(self, budget: int) -> None:
        self._budget, self._size = budget, 0
        self._values: OrderedDict[Blob, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, blob: Blob) -> bytes | None:
        with self._lock:
            if blob in self._values:
                self._values.move_to_end(blob)
            return self._values.get(blob)

    def put(self, blob: Blob, data: bytes) -> None:
        with self._lock:
            if blob not in self._values and blob.size <= self._budget:
                self._values[blob] = data
                self._size += blob.size
                while self._size > self._budget:
                    self._size -= self._values.popitem(last=False)[0].size


class Link:
    def __init__(self, store: SessionStore, pilot: str, memory: int, deliver: Callable[[list[Delivery]], None]) -> None:
        """`deliver` is called on the link's thread."""
        self.uid = new_uid()
        self.recent = RecentValues(min(512 << 20, memory // 32))
        self.dismissed = False  # the Session no longer counts on this agent, so its reports do not matter
        self.reachable = True
        self.service_seen = time.monotonic()
        self._store, self._pilot, self._deliver = store, pilot, deliver
        self._wakeup, self._service = Wakeup(self.uid), ""
        self._lock, self._due = threading.Lock(), threading.Event()
        self._reports: dict[Hashable, Report] = {}
        self._blobs: dict[Blob, bytes] = {}
        self._sending = False
        self._service_beats: set[tuple[str, int]] = set()

    def start(self) -> None:
        threading.Thread(target=self._receive, daemon=True).start()

    def report(self, report: Report, key: Hashable = None, blobs: dict[Blob, bytes] | None = None) -> None:
        """Add to the next batch, in place of an unsent report with the same key."""
        with self._lock:
            self._reports[key or object()] = report
            if blobs:
                self._blobs.update(blobs)

    def flush(self) -> None:
        self._due.set()

    @property
    def unsent(self) -> int:
        return len(self._reports)

    @property
    def settled(self) -> bool:
        """All reports are in the store."""
        with self._lock:
            return not self._reports and not self._sending

    def _send(self) -> None:
        number = 0
        while self._due.wait():
            self._due.clear()
            with self._lock:
                reports, blobs = list(self._reports.values()), self._blobs
                self._reports, self._blobs, self._sending = {}, {}, bool(reports)
            number += bool(reports)
            while self._sending:
                try:
                    self._store.blobs.write(blobs)
                    self._store.inbox.send(self.uid, number, reports)
                    self._wakeup.wake(self._service)
                    self._sending, self.reachable = False, True
                except DatabaseError as error:
                    self.reachable = False
                    log.warning("%s", error)
                    time.sleep(0.5)

    def _receive(self) -> None:
        position, counter, beaten, backoff, near = None, 0, -HEARTBEAT_INTERVAL, Backoff(0.1), False
        checked = time.monotonic()
        while not self.dismissed:
            try:
                if position is None:
                    position = self._join()
                mark = 0
                if time.monotonic() - beaten >= HEARTBEAT_INTERVAL:
                    counter, beaten, near = counter + 1, time.monotonic(), is_listening(self._service)
                    self._store.records.heartbeat(
                        Heartbeat(self.uid, Role.AGENT, counter, socket.gethostname(), os.getpid(), position)
                    )
                    if beaten - checked >= _CHECK_EVERY:
                        mark, checked = self._check_in(), beaten
                last, orders = self._store.journal.orders(self.uid, position)
                if orders:
                    self._deliver([(order, self._fetch(order) if isinstance(order, Run) else None) for order in orders])
                position = max(last, mark)  # the mark was read before the orders, so none up to it is missed
                # A service on this host rings; one elsewhere has to be polled for.
                self._wakeup.wait(
                    beaten + HEARTBEAT_INTERVAL - time.monotonic() if near else backoff.after(bool(orders))
                )
            except DatabaseError as error:
                log.warning("%s", error)
                self.service_seen = time.monotonic()
                time.sleep(0.5)
            except DoesNotExist:
                self._dismiss()
            except Exception:
                log.exception("The agent cannot read its orders")
                self._dismiss()

    def _join(self) -> int:
        if (session := self._store.records.session()) is None:
            raise DoesNotExist(self._store.uid)
        self._service, mark = service_wakeup(session.uid, session.created), self._store.journal.folded_through()
        threading.Thread(target=self._send, daemon=True).start()  # only now, so that no order can precede the mark
        return mark

    def _check_in(self) -> int:
        """Notice what no order may have told: that this agent was written off while it was paused or cut off."""
        records = self._store.records
        pilots = records.pilots(uid=self._pilot)
        if any(pilot.state in FINAL for pilot in pilots) or (not pilots and records.session() is None):
            self._dismiss()
        heartbeats = {(heartbeat.uid, heartbeat.counter) for heartbeat in records.heartbeats(role=Role.SERVICE.name)}
        if heartbeats - self._service_beats:
            self.service_seen = time.monotonic()
        self._service_beats = heartbeats
        return self._store.journal.folded_through()

    def _dismiss(self) -> None:
        self.dismissed = True
        self._deliver([(Stop("its Session has written this pilot off"), None)])

    def _fetch(self, order: Run) -> Payload | str | None:
        if order.work is None:
            return None
        try:
            work = decode_work(self._read(order.work))
            function = None if work.function is None else self._read(work.function)
            inputs = tuple(None if each is None else self._read(each) for each in order.inputs)
            return Payload(work, function, inputs)
        except (DoesNotExist, ValueError) as error:
            return f"what it needs cannot be read from the store: {error}"

    def _read(self, value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        if (data := self.recent.get(value)) is None:
            self.recent.put(value, data := self._store.blobs.read(value))
        return data
