"""One thread per pilot talks to its launcher, so that a slow `sbatch` or `ssh` holds up nothing else."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pilot.launchers import JobState, JobStatus, Launch, Launcher, TryLater, launcher_for
from pilot.launchers.spool import spool_of
from pilot.launchers.ssh.shell import NoAnswer
from pilot.launchers.start_failure import conceal, launch_failure, start_failure
from pilot.model.errors import DatabaseError, PilotException
from pilot.model.records import Pilot
from pilot.model.states import FINAL, State
from pilot.service.rules import events as e
from pilot.store.address import Address
from pilot.store.session_store import SessionStore

from . import hosting
from .spooling import SpoolReader
from .transfers import clear_delivered

log = logging.getLogger(__name__)
_CANCEL_TRIES_AFTER_END = 10
_FIRST_BACKOFF, _LONGEST_BACKOFF = 2.0, 120.0
_ABANDONED_TIMEOUT = 45.0  # A launch waits this long for abandoned jobs, whose threads look at least every 30 s.


class LauncherThread(threading.Thread):
    def __init__(
        self, pilot: Pilot, address: Address, store: SessionStore, folder: Path, emit: Callable[[e.Event], None]
    ) -> None:
        super().__init__(name=pilot.uid, daemon=True)
        self.fresh = False  # Unless the pilot is new, an earlier service may have launched it without recording that.
        self.resource_worked = False  # If the resource has run units, a launch that gets no answer is tried again.
        self.abandoned_jobs: Callable[[], list[str]] = list  # the jobs on its resource that may still run units
        self._launch = Launch(store.uid, pilot.uid, pilot.spec, address, folder / "pilots" / pilot.uid, pilot.avoid)
        self._store, self._emit, self._job = store, emit, pilot.job
        self._autoscaled = pilot.rule is not None or pilot.after is not None
        self._changed = threading.Event()
        self._ending = self._kill = self._final = self._several = self._active = False
        self._to_stop: tuple[str, ...] = ()  # the supervisors of nodes that end alone
        self.update(pilot)

    def update(self, pilot: Pilot) -> None:
        """Tell the thread of the pilot's latest record, which must be in the journal."""
        self._several, self._active = pilot.node_count > 1, self._active or pilot.state is State.ACTIVE
        to_stop = tuple(node.supervisor for node in pilot.nodes if node.ending is not None and not node.gone)
        flags = pilot.ending is not None, pilot.kill, pilot.state in FINAL and not pilot.abandoned, to_stop
        if flags != (self._ending, self._kill, self._final, self._to_stop):
            self._ending, self._kill, self._final, self._to_stop = flags
            self._changed.set()

    def cancel(self) -> None:
        self._ending = self._kill = True
        self._changed.set()

    def run(self) -> None:
        uid = self._launch.pilot
        try:
            launcher = launcher_for(self._launch)
        except Exception as error:
            self._emit(e.LaunchFailed(uid, _describe(error)))
            return
        try:
            if job := self._job or self._start(launcher):
                self._watch(launcher, job)
        finally:
            launcher.close()

    def _start(self, launcher: Launcher) -> str | None:
        uid, job = self._launch.pilot, None
        while not self.fresh and not self._final:
            try:
                job = launcher.find()
                break
            except Exception as error:  # A failed query does not mean that there is no job.
                self._emit(e.JobSeen(uid, False, _describe(error)))
                if self._changed.wait(launcher.poll_interval):
                    self._changed.clear()
        try:
            if job := job or self._launch_with_retries(launcher):
                self._emit(e.Launched(uid, job, launcher.root(), _is_kept_by_batch_system(launcher)))
            else:
                self._emit(e.JobGone(uid, "it was never launched"))
        except Exception as error:
            self._emit(e.LaunchFailed(uid, launch_failure(_describe(error), self._launch.address)))
            self._kill = self._final = True  # The job may exist despite the error, so it is cancelled.
        return job

    def _launch_with_retries(self, launcher: Launcher) -> str | None:
        """Return None if the pilot ends first. Only an autoscaled pilot is tried again, since no user waits for it."""
        backoff = _FIRST_BACKOFF
        while not (self._kill or self._final):
            try:
                return self._launch_once(launcher)
            except TryLater as error:
                if not self._autoscaled:
                    raise
                why = conceal(_describe(error), self._launch.address).strip().replace("\n", "; ")
                reason = f"its job was refused for now, and is submitted again in {backoff:g} s: {why}"
                log.warning("%s: %s", self._launch.pilot, reason)
                self._emit(e.LaunchPostponed(self._launch.pilot, reason))
                self._changed.wait(backoff)
                backoff = min(2 * backoff, _LONGEST_BACKOFF)
        return None

    def _launch_once(self, launcher: Launcher) -> str:
        try:
            spool_of(launcher).make()
        except NoAnswer as error:
            if self.resource_worked:
                raise TryLater(str(error)) from None
            raise
        hosting.prepare_launch(launcher)
        deadline = time.monotonic() + _ABANDONED_TIMEOUT
        while jobs := self.abandoned_jobs():  # The new pilot would run the same units beside them.
            if time.monotonic() > deadline or self._changed.wait(0.5):
                raise TryLater(f"The job {jobs[0]} of an earlier pilot may still run, and has yet to be cancelled.")
        return launcher.launch()

    def _watch(self, launcher: Launcher, job: str) -> None:
        uid, seen, pause, late_tries = self._launch.pilot, None, 0.005, 0
        reader = SpoolReader(spool := spool_of(launcher), uid, self._store, self._emit)
        while late_tries < _CANCEL_TRIES_AFTER_END:
            late_tries += self._final
            try:
                if self._kill or not spool.remote:
                    with contextlib.suppress(DatabaseError, NoAnswer):
                        reader.read(agents_live=not self._kill)
                if self._kill:
                    launcher.cancel(job)
                status = hosting.own_end(self._launch) or launcher.status(job)
                if status.state is JobState.GONE:
                    self._job_gone(launcher, status, reader)
                    return
                if status != seen or _is_kept_by_batch_system(launcher):
                    self._report(launcher, seen := status)
                if self._several and status.state is JobState.RUNNING and not self._ending:
                    reader.follow_nodes(self._to_stop)
            except (DatabaseError, NoAnswer) as error:
                log.warning("%s: %s", uid, error)
            except Exception:
                log.exception("The launcher of %s failed", uid)
            # A pilot or node that is ending is polled sooner, since someone is probably waiting for it.
            pause = min(max(pause * 1.3, launcher.poll_interval / 100), launcher.poll_interval)
            if self._changed.wait(pause if self._ending or self._to_stop else launcher.poll_interval):
                self._changed.clear()
                pause = 0.0

    def _report(self, launcher: Launcher, status: JobStatus) -> None:
        uid = self._launch.pilot
        if status.state is JobState.SUSPENDED:
            self._emit(e.JobSuspended(uid))
        elif status.state is not JobState.UNKNOWN:
            self._emit(e.JobSeen(uid, status.state is JobState.RUNNING, status.reason))
        elif status.reason and _is_kept_by_batch_system(launcher):
            self._emit(e.JobUnreachable(uid, conceal(status.reason, self._launch.address).partition("\n")[0]))

    def _job_gone(self, launcher: Launcher, status: JobStatus, reader: SpoolReader) -> None:
        ended = reader.read()
        clear_delivered(self._launch)
        reason = status.reason or "its agent ended unasked"
        output, store = launcher.log(), self._launch.address
        why = start_failure(output, reason, store)
        hosts = () if self._active else reader.failed_hosts(ended)
        self._emit(e.JobGone(self._launch.pilot, reason, conceal(output, store), status.crashed, why, hosts))


def _is_kept_by_batch_system(launcher: Launcher) -> bool:
    """An `allocation` pilot is only a part of a job, and is watched as a process."""
    return launcher.batch and launcher.request.spec.resource != "allocation"


def _describe(error: Exception) -> str:
    if not isinstance(error, PilotException):
        log.error("A launcher failed", exc_info=error)
    text = str(error) if isinstance(error, PilotException) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()
