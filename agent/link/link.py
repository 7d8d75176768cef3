"""Sends the agent's heartbeat and reads its orders, on threads, so that a slow store never holds up the units."""

import logging
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from pilot.model.errors import DatabaseError, DoesNotExist, StoreLost
from pilot.model.features import Feature
from pilot.model.messages import Grant, Heartbeat, Order, Role, Run, Stop
from pilot.model.states import FINAL
from pilot.store.session_store import SessionStore
from pilot.store.value_files import Location
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, is_listening, service_wakeup

from ..core import events as e
from ..core.execution import Delivery
from .fetching import BlobCache, Fetcher, TooLarge
from .listener import Listener
from .reports import ReportSender

T = TypeVar("T")
log = logging.getLogger(__name__)
# This is shorter than the lease, so a check is due right after any silence that could have counted as death.
_CHECK_INTERVAL = 8 * HEARTBEAT_INTERVAL
# An agent on another host than its service has six leases, and a cluster has thousands of such agents.
_REMOTE_CHECK_INTERVAL = 32 * HEARTBEAT_INTERVAL
_REMOTE_HEARTBEAT_INTERVAL = 7.5 * HEARTBEAT_INTERVAL  # It is paced by the shorter one, and so comes to eight of those.
_POLL_FACTOR, _LONGEST_POLL = 50, 4 * HEARTBEAT_INTERVAL  # A pause is this many times as long as the read before it.
_SMALL_FETCH = 1 << 20  # An order that needs more bytes from the store is fetched apart from the others.
_FETCH_THREADS = 3


class Link:
    """The agent's connection to the store."""

    def __init__(
        self, store: SessionStore, pilot: str, memory: int, post: Callable[[e.Event], None], spool: str
    ) -> None:
        """`post` is called on the link's threads, and passes an event to the loop. `spool` is the pilot's."""
        self.uid = new_uid()
        self.blob_cache = BlobCache(min(512 << 20, memory // 32))
        self.reports = ReportSender(store, self.uid, pilot, spool, self._on_store_lost)
        self.files: Location | None = None  # It is set before the first order.
        self.dismissed = False  # Once the Session has given this agent up, its reports no longer matter.
        self.service_seen = time.monotonic()
        self.heartbeat_due = threading.Event()  # The loop sets it, so a loop that is stuck sends no heartbeat.
        self._store, self._pilot, self._post = store, pilot, post
        self._wakeup, self._service = Wakeup(self.uid), ""
        self._fetch = Fetcher(store, self.blob_cache).fetch
        self._large_orders: queue.SimpleQueue[Run] = queue.SimpleQueue()
        self._listener = Listener(store, self.uid, _REMOTE_CHECK_INTERVAL, self._wakeup.wake)
        self._has_notices = self._is_remote = False  # These two go by the service's heartbeat.
        self._unannounced = 0  # Orders in this entry came without a notice, so the agent polls until that arrives.
        self._in_doubt = False  # The store has failed since the last check, so the agent may have been written off.
        self._has_gap = False  # The notices leave out orders that only the journal has.
        self._pilot_version = -1
        self._knows_hosts = False
        self._position: int | None = None  # The journal has been read up to here.
        self._service_heartbeats: set[tuple[str, int]] = set()

    def start(self) -> None:
        threading.Thread(target=self._receive, name="orders", daemon=True).start()
        for _ in range(_FETCH_THREADS):
            threading.Thread(target=self._fetch_large, name="fetching", daemon=True).start()

    def _persist(self, step: Callable[[], T]) -> T | None:
        """Repeat `step` for as long as the store is away. Return None if the agent is dismissed first."""
        while not self.dismissed:
            try:
                return step()
            except StoreLost as error:
                self._on_store_lost(error)
            except DatabaseError as error:
                log.warning("%s", error)
                self.service_seen, self._in_doubt = time.monotonic(), True
                self._listener.is_open = False  # Its read may hang on a server that has gone.
                time.sleep(0.5)
            except DoesNotExist:
                self._dismiss()
        return None

    def _send_heartbeats(self) -> None:
        heartbeat = Heartbeat(self.uid, Role.AGENT, 0, socket.gethostname(), os.getpid())
        sent = -math.inf
        while self.heartbeat_due.wait() and not self.dismissed:
            self.heartbeat_due.clear()
            is_rested = self._is_remote and not self._in_doubt and not is_listening(self._service)
            if not is_rested or time.monotonic() - sent >= _REMOTE_HEARTBEAT_INTERVAL:
                sent = time.monotonic()
                heartbeat = replace(heartbeat, counter=heartbeat.counter + 1, position=self._position or 0)
                self._persist(partial(self._store.records.heartbeat, heartbeat))

    def _receive(self) -> None:
        """A service on this host sends wake-ups, and one on another sends notices. Without either, the agent polls."""
        self._position = self._persist(self._join)
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()
        backoff, same_host, looked, checked = Backoff(0.1), False, time.monotonic() - _CHECK_INTERVAL, -math.inf
        while not self.dismissed:
            mark, now = None, time.monotonic()
            if now - looked >= HEARTBEAT_INTERVAL:
                was_paused, looked, same_host = now - looked >= _CHECK_INTERVAL, now, is_listening(self._service)
                is_rested = not (same_host or was_paused or self._in_doubt) and self._is_told()
                if now - checked >= (_REMOTE_CHECK_INTERVAL if is_rested else _CHECK_INTERVAL):
                    self._in_doubt = False
                    mark, checked = self._persist(self._check_records), now
                if self._has_notices and not same_host:
                    self._listener.start()
            is_told = not same_host and self._is_told()
            found = self._persist(partial(self._read_orders, mark, is_told))
            pause = backoff.after(bool(found))
            if same_host or (is_told and self._is_told()):
                pause = looked + HEARTBEAT_INTERVAL - time.monotonic()
            elif self._has_notices and not found:  # An overloaded store breaks all listeners, and must get to recover.
                pause = max(pause, min(_LONGEST_POLL, _POLL_FACTOR * (time.monotonic() - now)))
            self._wakeup.wait(pause)
            self._store.journal.durable_through = self._wakeup.number

    def _is_told(self) -> bool:
        return self._has_notices and self._listener.is_open and not self._unannounced

    def _read_orders(self, mark: int | None, is_told: bool) -> bool:
        """Deliver the orders in the notices, and read the journal unless those are known to be all."""
        notices, found = self._listener.notices, False
        while notices:
            if (notice := notices[0]) is None or (orders := notice.orders_after(self._position or 0)) is None:
                self._has_gap = True
            elif orders:
                self._deliver(orders)
                self._position, found = notice.number, True
            if notice is not None and notice.number >= self._unannounced:
                self._unannounced = 0
            notices.popleft()
        if (is_whole := is_told and not self._has_gap) and mark is None:
            return found
        last, orders = self._store.journal.orders(self.uid, self._position or 0)
        if orders:
            self._deliver(orders)
            self._unannounced = last if is_whole else self._unannounced
        self._position = max(last, mark or 0)  # The mark was read before the orders, so no order up to it is missed.
        self._has_gap = False
        return found or bool(orders)

    def _deliver(self, orders: list[Order]) -> None:
        """This delivers all the orders, or none if the store goes away."""
        deliveries: list[Delivery] = []
        large = []
        if spans := not self._knows_hosts and any(isinstance(order, Run) and order.places for order in orders):
            deliveries.append((Grant(self._read_hosts()), None))
        for order in orders:
            try:
                deliveries.append((order, self._fetch(order, _SMALL_FETCH) if isinstance(order, Run) else None))
            except TooLarge:
                assert isinstance(order, Run)
                large.append(order)
        for order in large:
            self._post(e.FetchBegan(order))  # This goes first, since a Cancel for the order may be among the others.
        self._post(e.OrdersArrived(deliveries))
        self._knows_hosts |= spans
        for order in large:
            self._large_orders.put(order)

    def _read_hosts(self) -> tuple[str, ...]:
        pilots = self._store.records.pilots(uid=self._pilot)
        if not pilots or pilots[0].active_at is None:  # Its record lags the journal.
            if not self._store.journal.outline():
                self._store.journal.fold()
            pilots = self._store.records.pilots(uid=self._pilot)
        return tuple(node.host for pilot in pilots for node in pilot.nodes)

    def _fetch_large(self) -> None:
        while True:
            order = self._large_orders.get()
            if (payload := self._persist(partial(self._fetch, order))) is not None:
                self._post(e.FetchEnded(order, payload))
            del payload

    def _join(self) -> int:
        """Start sending reports, and return the journal position after which this agent's orders come."""
        if (session := self._store.records.session()) is None:
            raise DoesNotExist(self._store.uid)
        self._service, mark = service_wakeup(session.uid, session.created), self._store.journal.folded_through()
        self.files = self._store.files.location
        # Orders answer the first report, so sending it only now ensures that none precedes the mark.
        self.reports.start(lambda: self._wakeup.wake(self._service))
        return mark

    def _check_records(self) -> int:
        """Notice if the pilot or node was ended while this agent was paused or cut off. Return the fold mark."""
        records = self._store.records
        version = records.pilot_version(self._pilot)
        if version is None and records.session() is None:
            self._dismiss()
        elif version is not None and version != self._pilot_version:  # The record of a large pilot is large.
            for pilot in records.pilots(uid=self._pilot):
                if pilot.state in FINAL or any(node.gone and node.agent == self.uid for node in pilot.nodes):
                    self._dismiss()
            self._pilot_version = version
        if services := records.heartbeats(role=Role.SERVICE.name):
            self._has_notices = all(Feature.NOTICES in each.features for each in services)
            self._is_remote = all(each.host != socket.gethostname() for each in services)
        heartbeats = {(heartbeat.uid, heartbeat.counter) for heartbeat in services}
        if heartbeats - self._service_heartbeats:
            self.service_seen = time.monotonic()
        self._service_heartbeats = heartbeats
        return self._store.journal.folded_through()

    def _on_store_lost(self, error: StoreLost) -> None:
        log.error("%s", error)
        self._dismiss("its store is gone or damaged")

    def _dismiss(self, reason: str = "its Session has written this pilot off") -> None:
        self.dismissed = self._listener.stopped = True
        self._post(e.OrdersArrived([(Stop(reason), None)]))
