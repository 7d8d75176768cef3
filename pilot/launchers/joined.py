"""A pilot that `pilot join` has started. The service cannot see its processes, and knows only what the store says."""

from functools import cache
from pathlib import Path

from pilot.model.errors import PilotException
from pilot.model.messages import JoinedJob
from pilot.model.records import PilotSpec
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.records import Records
from pilot.store.session_store import SessionStore

from .base import JobState, JobStatus, Launcher

SCHEME = "joined"
AWAY = "away"
"""This file marks a Session's folder on a host that has joined, and that does not share the real folder."""


def is_joined(spec: PilotSpec) -> bool:
    return spec.resource.startswith(f"{SCHEME}://")


def marker(spec: PilotSpec, pilot: str) -> Path:
    """A file that `pilot join` writes. A host that sees it shares the pilot's sandboxes."""
    return Path(spec.sandbox or "", f".{pilot}")


class JoinedLauncher(Launcher):
    """`pilot join` sends a heartbeat under the pilot's uid, with news of its job. Its spec's `sandbox` is its root."""

    poll_interval = 2.0
    _cancelled = False
    _log = ""

    def launch(self) -> str:
        if (job := self.find()) is None:
            raise PilotException("`pilot join` ended before the Session's service heard of it")
        return job

    def find(self) -> str | None:
        return None if (news := self._news()) is None else news.name

    def status(self, job: str) -> JobStatus:
        try:
            if (news := self._news()) is not None:
                self._log = news.log
                return JobStatus(JobState(news.state), news.reason, news.crashed)
            # The service has deleted the silent heartbeat. The agents may still work, as when only `pilot join` is
            # paused. Their own heartbeats decide that, and the service cancels a pilot whose agents are silent.
            if self._cancelled or not any(each.nodes for each in self._records().pilots(uid=self.request.pilot)):
                return JobStatus(JobState.GONE, "`pilot join` was killed, or lost the store")
        except PilotException as error:
            return JobStatus(JobState.UNKNOWN, str(error))
        return JobStatus(JobState.UNKNOWN)

    def cancel(self, job: str) -> None:
        """`pilot join` reads from the pilot's record that it must end its job."""
        self._cancelled = True

    def root(self) -> str:
        return self.request.spec.sandbox or ""

    def log(self) -> str:
        return self._log or super().log()

    def _news(self) -> JoinedJob | None:
        return next((each.job for each in self._records().heartbeats(uid=self.request.pilot)), None)

    def _records(self) -> Records:
        return _records_of(self.request.address, self.request.session)


@cache
def _records_of(address: Address, session: str) -> Records:
    """All of a service's joined pilots share one connection."""
    return SessionStore(connect(address, create=False), session).records
