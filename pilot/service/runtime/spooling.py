"""Passes on what a pilot's agents have left in its spool."""

import logging
from collections.abc import Callable

from msgspec import DecodeError

from pilot.launchers.spool import Spool
from pilot.launchers.ssh.shell import Refused
from pilot.model.errors import StoreLost
from pilot.service.rules.events import Event, ReportsFound
from pilot.store.report_batch import ReportBatch
from pilot.store.session_store import SessionStore
from pilot.system import spool_folder

log = logging.getLogger(__name__)


class SpoolReader:
    def __init__(self, spool: Spool, pilot: str, store: SessionStore, emit: Callable[[Event], None]) -> None:
        self._spool, self._pilot, self._store, self._emit = spool, pilot, store, emit

    def read(self) -> None:
        """Move the agents' reports to the inbox.

        This raises while the store or the pilot's host is away. No unit of the pilot may move until it has returned.
        """
        try:
            for name in self._spool.names():
                if name.endswith(spool_folder.BATCH):
                    self._deliver(name)
        except (OSError, Refused, StoreLost) as error:  # Waiting would not mend these.
            log.warning("The spool of %s cannot be read: %s", self._pilot, error)

    def _deliver(self, name: str) -> None:
        self._emit(ReportsFound(self._pilot))
        try:
            if data := self._spool.read(name):
                ReportBatch.decoded(data).send(self._store)
        except DecodeError as error:
            log.error("%s in the spool of %s is damaged, so its units run again: %s", name, self._pilot, error)
        self._spool.remove(name)
