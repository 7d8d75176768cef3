"""Sends the agent's heartbeat and reads its orders, on a thread, so that a slow store never holds up the units."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.messages import Heartbeat, Role, Run, Stop
from pilot.model.states import FINAL
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, is_listening, service_wakeup

from ..core.execution import Delivery
from .fetching import BlobCache, Fetcher
from .reports import ReportSender

log = logging.getLogger(__name__)
# This is shorter than the lease, so a check is due right after any silence that could have counted as death.
_CHECK_INTERVAL = 8 * HEARTBEAT_INTERVAL


class Link:
    """The agent's connection to the store."""

    def __init__(self, store: SessionStore, pilot: str, memory: int, deliver: Callable[[list[Delivery]], None]) -> None:
        """`deliver` is called on the link's thread."""
        self.uid = new_uid()
        self.blob_cache = BlobCache(min(512 << 20, memory // 32))
        self.reports = ReportSender(store, self.uid)
        self.dismissed = False  # Once the Session has given this agent up, its reports no longer matter.
        self.service_seen = time.monotonic()
        self._store, self._pilot, self._deliver = store, pilot, deliver
        self._wakeup, self._service = Wakeup(self.uid), ""
        self._fetch = Fetcher(store, self.blob_cache).fetch
        self._service_heartbeats: set[tuple[str, int]] = set()

    def start(self) -> None:
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self) -> None:
        position, counter, last_heartbeat, backoff, same_host = None, 0, -HEARTBEAT_INTERVAL, Backoff(0.1), False
        checked = time.monotonic()
        while not self.dismissed:
            try:
                if position is None:
                    position = self._join()
                mark = 0
                if time.monotonic() - last_heartbeat >= HEARTBEAT_INTERVAL:
                    counter, last_heartbeat, same_host = counter + 1, time.monotonic(), is_listening(self._service)
                    self._store.records.heartbeat(
                        Heartbeat(self.uid, Role.AGENT, counter, socket.gethostname(), os.getpid(), position)
                    )
                    if last_heartbeat - checked >= _CHECK_INTERVAL:
                        mark, checked = self._check_records(), last_heartbeat
                last, orders = self._store.journal.orders(self.uid, position)
                if orders:
                    self._deliver([(order, self._fetch(order) if isinstance(order, Run) else None) for order in orders])
                position = max(last, mark)  # The mark was read before the orders, so no order up to it is missed.
                # A service on this host sends a wake-up. One on another host has to be polled.
                self._wakeup.wait(
                    last_heartbeat + HEARTBEAT_INTERVAL - time.monotonic() if same_host else backoff.after(bool(orders))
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
        """Start sending reports, and return the journal position after which this agent's orders come."""
        if (session := self._store.records.session()) is None:
            raise DoesNotExist(self._store.uid)
        self._service, mark = service_wakeup(session.uid, session.created), self._store.journal.folded_through()
        # Orders answer the first report, so sending it only now ensures that none precedes the mark.
        self.reports.start(lambda: self._wakeup.wake(self._service))
        return mark

    def _check_records(self) -> int:
        """Notice if the pilot was ended while this agent was paused or cut off. Return the journal's fold mark."""
        records = self._store.records
        pilots = records.pilots(uid=self._pilot)
        if any(pilot.state in FINAL for pilot in pilots) or (not pilots and records.session() is None):
            self._dismiss()
        heartbeats = {(heartbeat.uid, heartbeat.counter) for heartbeat in records.heartbeats(role=Role.SERVICE.name)}
        if heartbeats - self._service_heartbeats:
            self.service_seen = time.monotonic()
        self._service_heartbeats = heartbeats
        return self._store.journal.folded_through()

    def _dismiss(self) -> None:
        self.dismissed = True
        self._deliver([(Stop("its Session has written this pilot off"), None)])
