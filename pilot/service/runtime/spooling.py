"""Passes on what a pilot's agents and their supervisors have left in its spool."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

from msgspec import DecodeError

from pilot.launchers.spool import Spool
from pilot.launchers.ssh.shell import Refused
from pilot.model.errors import StoreLost
from pilot.service.rules.events import AgentEnded, Event, ReportsFound
from pilot.store.report_batch import ReportBatch
from pilot.store.session_store import SessionStore
from pilot.system import spool_folder
from pilot.system.linux import describe_exit

log = logging.getLogger(__name__)


class SpoolReader:
    """Every method raises while the store or the pilot's host is away."""

    def __init__(self, spool: Spool, pilot: str, store: SessionStore, emit: Callable[[Event], None]) -> None:
        self._spool, self._pilot, self._store, self._emit = spool, pilot, store, emit
        self._asked_to_stop: set[str] = set()  # This and the next hold the names of supervisors.
        self._ended: set[str] = set()

    def read(self, agents_live: bool = False) -> list[str]:
        """Move the agents' reports to the inbox, and return the supervisors that had ended before that.

        With `agents_live`, an agent that goes on is left to send the large results that only its host sees.
        """
        ended = []
        with self._tolerating_damage():
            ended = [name.removesuffix(spool_folder.ENDED) for name in self._names(spool_folder.ENDED)]
            # One listing could miss a batch that is written just before its supervisor's file.
            given_up, left = {*ended, *self._asked_to_stop} if agents_live else None, set()
            for name in self._names(spool_folder.BATCH):
                if (agent := name.partition(".")[0]) not in left and not self._deliver(name, given_up):
                    left.add(agent)  # Its later batches count only after this one.
        return ended

    def follow_nodes(self, to_stop: Iterable[str]) -> None:
        """Ask these supervisors to stop their agents, and tell the rules of each agent that has ended."""
        with self._tolerating_damage():
            for supervisor in set(to_stop) - self._asked_to_stop:
                self._spool.touch(supervisor + spool_folder.STOP)
                self._asked_to_stop.add(supervisor)
            for supervisor in sorted(set(self.read(agents_live=True)) - self._ended):
                reason = f"its agent {describe_exit(self._code(supervisor))}"
                self._emit(AgentEnded(self._pilot, supervisor, spool_folder.host_of(supervisor), reason))
                self._ended.add(supervisor)

    def failed_hosts(self, ended: list[str]) -> tuple[str, ...]:
        """The hosts of those of these supervisors whose agents exited with an error."""
        with self._tolerating_damage():
            return tuple(spool_folder.host_of(supervisor) for supervisor in ended if self._code(supervisor) > 0)
        return ()

    def _names(self, suffix: str) -> list[str]:
        return [name for name in self._spool.names() if name.endswith(suffix)]

    def _code(self, supervisor: str) -> int:
        return int(self._spool.read(supervisor + spool_folder.ENDED) or 1)

    def _deliver(self, name: str, given_up: set[str] | None) -> bool:
        """Return False if the batch is left to its agent, whose supervisor is not `given_up`. None stands for all."""
        self._emit(ReportsFound(self._pilot))
        try:
            if data := self._spool.read(name):
                batch = ReportBatch.decoded(data)
                if (
                    given_up is not None
                    and batch.supervisor not in given_up
                    and not batch.can_be_sent_whole(self._store)
                ):
                    return False
                batch.send(self._store)
        except DecodeError as error:
            log.error("%s in the spool of %s is damaged, so its units run again: %s", name, self._pilot, error)
        self._spool.remove(name)
        return True

    @contextlib.contextmanager
    def _tolerating_damage(self) -> Iterator[None]:
        """Log the errors that waiting would not mend."""
        try:
            yield
        except (OSError, ValueError, Refused, StoreLost) as error:
            log.warning("The spool of %s cannot be used: %s", self._pilot, error)
