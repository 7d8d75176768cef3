"""Collects the agent's reports, and writes them to the inbox in numbered batches, or to the spool while it cannot."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from pilot.model.errors import DatabaseError, StoreLost
from pilot.model.messages import Ended, Report, Started
from pilot.model.records import Blob
from pilot.store.report_batch import ReportBatch
from pilot.store.session_store import SessionStore
from pilot.system import spool_folder

log = logging.getLogger(__name__)
_LATE_AFTER = 1.0  # A frozen store gives no error for a long time, so a write that takes this long counts as an outage.


def report_key(report: Report) -> Hashable:
    """A report replaces an unsent one with the same key. Ended implies Started, so the two share theirs."""
    return (report.uid, report.attempt) if isinstance(report, (Ended, Started)) else object()


class ReportSender:
    def __init__(
        self, store: SessionStore, agent: str, pilot: str, spool: str, on_store_lost: Callable[[StoreLost], None]
    ) -> None:
        self.store_reachable = True  # This is False while the latest write has failed.
        self._store, self._agent, self._spool, self._on_store_lost = store, agent, spool, on_store_lost
        self._pilot, self._supervisor = pilot, spool_folder.supervisor_name(os.getppid())
        self._lock, self._due, self._spool_due = threading.Lock(), threading.Event(), threading.Event()
        self._reports: dict[Hashable, Report] = {}
        self._blobs: dict[Blob, bytes] = {}
        self._batches: deque[ReportBatch] = deque()  # These have their numbers, and are not yet in the store.
        self._numbered = self._spooled = 0  # The last batch that was made, and the last that was written to the spool.
        self._sending_since: float | None = None

    def start(self, wake_service: Callable[[], object]) -> None:
        threading.Thread(target=self._send, args=(wake_service,), name="reports", daemon=True).start()
        threading.Thread(target=self._keep, name="spool", daemon=True).start()

    def add(self, report: Report, blobs: dict[Blob, bytes] | None = None) -> None:
        """Add a report, and the blobs that it names, to the next batch."""
        with self._lock:
            self._reports[report_key(report)] = report
            if blobs:
                self._blobs.update(blobs)

    def flush(self) -> None:
        """Have the next batch written. This does not wait for it."""
        self._due.set()
        self.spool_if_late()

    def spool_if_late(self) -> None:
        """Have all reports written to the spool if the store is not taking them. This does not wait."""
        since = self._sending_since
        if not self.store_reachable or (since is not None and time.monotonic() - since > _LATE_AFTER):
            self._spool_due.set()

    @property
    def unsent(self) -> int:
        return len(self._reports)

    @property
    def all_stored(self) -> bool:
        with self._lock:
            return not self._reports and not self._batches

    @property
    def all_spooled(self) -> bool:
        """Whether every report that the store lacks is in the spool, and no large result is being uploaded."""
        with self._lock:
            is_uploading = self.store_reachable and any(batch.needs_upload for batch in self._batches)
            return not self._reports and self._spooled == self._numbered and not is_uploading

    def _seal(self) -> None:
        """Make a batch of the reports that are in none yet."""
        with self._lock:
            if self._reports:
                self._numbered += 1
                reports, blobs = list(self._reports.values()), list(self._blobs.items())
                origin = self._pilot, self._store.files.location, self._supervisor
                self._batches.append(ReportBatch(self._agent, self._numbered, reports, blobs, *origin))
                self._reports, self._blobs = {}, {}

    def _send(self, wake_service: Callable[[], object]) -> None:
        while self._due.wait():
            self._due.clear()
            self._seal()
            while self._batches:
                self._sending_since = time.monotonic()
                try:
                    self._batches[0].send(self._store)
                except StoreLost as error:
                    self._on_store_lost(error)
                    return
                except DatabaseError as error:
                    self.store_reachable = False
                    self._spool_due.set()
                    log.warning("%s", error)
                    time.sleep(0.5)
                    continue
                wake_service()
                with self._lock:
                    number = self._batches.popleft().number
                self._sending_since, self.store_reachable = None, True
                if number <= self._spooled:
                    with contextlib.suppress(OSError):  # The service may have taken the file.
                        os.unlink(self._path(number))

    def _keep(self) -> None:
        logged = None
        while self._spool_due.wait():
            self._spool_due.clear()
            self._seal()
            self._due.set()
            try:
                while batch := self._first_unspooled():
                    batch.sync_drafts(self._store)
                    spool_folder.write(self._path(batch.number), batch.encoded())
                    self._spooled = batch.number
            except (OSError, UnicodeError, OverflowError, TypeError) as error:
                if logged is not type(error):
                    logged = type(error)
                    log.warning("Reports are only in memory until the store takes them: %s", error)

    def _first_unspooled(self) -> ReportBatch | None:
        with self._lock:
            return next((batch for batch in self._batches if batch.number > self._spooled), None)

    def _path(self, number: int) -> str:
        return f"{self._spool}/{self._agent}.{number:09d}{spool_folder.BATCH}"
