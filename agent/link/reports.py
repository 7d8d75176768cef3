"""Collects the agent's reports, and writes them to the inbox in numbered batches."""

import logging
import threading
import time
from collections.abc import Callable, Hashable

from pilot.model.errors import DatabaseError, StoreLost
from pilot.model.messages import Ended, Report, Started
from pilot.model.records import Blob
from pilot.store.session_store import SessionStore

log = logging.getLogger(__name__)


def report_key(report: Report) -> Hashable:
    """A report replaces an unsent one with the same key. Ended implies Started, so the two share theirs."""
    return (report.uid, report.attempt) if isinstance(report, (Ended, Started)) else object()


class ReportSender:
    def __init__(self, store: SessionStore, agent: str, on_store_lost: Callable[[StoreLost], None]) -> None:
        self.store_reachable = True  # This is False while the latest write has failed.
        self._store, self._agent, self._on_store_lost = store, agent, on_store_lost
        self._lock, self._due = threading.Lock(), threading.Event()
        self._reports: dict[Hashable, Report] = {}
        self._blobs: dict[Blob, bytes] = {}
        self._sending = False

    def start(self, wake_service: Callable[[], object]) -> None:
        threading.Thread(target=self._send, args=(wake_service,), name="reports", daemon=True).start()

    def add(self, report: Report, blobs: dict[Blob, bytes] | None = None) -> None:
        """Add a report, and the blobs that it names, to the next batch."""
        with self._lock:
            self._reports[report_key(report)] = report
            if blobs:
                self._blobs.update(blobs)

    def flush(self) -> None:
        """Have the next batch written. This does not wait for it."""
        self._due.set()

    @property
    def unsent(self) -> int:
        return len(self._reports)

    @property
    def all_stored(self) -> bool:
        with self._lock:
            return not self._reports and not self._sending

    def _send(self, wake_service: Callable[[], object]) -> None:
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
                    self._store.inbox.send(self._agent, number, reports)
                    wake_service()
                    self._sending, self.store_reachable = False, True
                except StoreLost as error:
                    self._on_store_lost(error)
                    return
                except DatabaseError as error:
                    self.store_reachable = False
                    log.warning("%s", error)
                    time.sleep(0.5)
