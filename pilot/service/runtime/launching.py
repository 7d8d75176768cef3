"""One thread per pilot talks to its launcher, so that a slow `sbatch` or `ssh` holds up nothing else."""

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path

from pilot.launchers import JobState, Launch, Launcher, launcher_for
from pilot.launchers.spool import spool_of
from pilot.launchers.ssh.shell import NoAnswer
from pilot.launchers.start_failure import conceal, launch_failure, start_failure
from pilot.model.errors import DatabaseError, PilotException
from pilot.model.records import Pilot
from pilot.model.states import FINAL
from pilot.service.rules.events import Event, JobGone, JobSeen, Launched, LaunchFailed
from pilot.store.address import Address
from pilot.store.session_store import SessionStore

from . import hosting
from .spooling import SpoolReader
from .transfers import clear_delivered

log = logging.getLogger(__name__)
_CANCEL_TRIES_AFTER_END = 10


class LauncherThread(threading.Thread):
    def __init__(
        self,
        pilot: Pilot,
        address: Address,
        store: SessionStore,
        folder: Path,
        emit: Callable[[Event], None],
        fresh: bool,
    ) -> None:
        """Unless the pilot is `fresh`, an earlier service may have launched it and died before recording that."""
        super().__init__(name=pilot.uid, daemon=True)
        self._launch = Launch(store.uid, pilot.uid, pilot.spec, address, folder / "pilots" / pilot.uid)
        self._store, self._emit, self._fresh, self._job = store, emit, fresh, pilot.job
        self._changed = threading.Event()
        self._ending = self._kill = self._final = False
        self.update(pilot)

    def update(self, pilot: Pilot) -> None:
        """Tell the thread of the pilot's latest record, which must be in the journal."""
        flags = pilot.ending is not None, pilot.kill, pilot.state in FINAL
        if flags != (self._ending, self._kill, self._final):
            self._ending, self._kill, self._final = flags
            self._changed.set()

    def cancel(self) -> None:
        self._ending = self._kill = True
        self._changed.set()

    def run(self) -> None:
        uid = self._launch.pilot
        try:
            launcher = launcher_for(self._launch)
        except Exception as error:
            self._emit(LaunchFailed(uid, _describe(error)))
            return
        try:
            if job := self._job or self._start(launcher):
                self._watch(launcher, job)
        finally:
            launcher.close()

    def _start(self, launcher: Launcher) -> str | None:
        uid, job = self._launch.pilot, None
        while not self._fresh and not self._final:
            try:
                job = launcher.find()
                break
            except Exception as error:  # A failed query does not mean that there is no job.
                self._emit(JobSeen(uid, False, _describe(error)))
                self._changed.wait(launcher.poll_interval)
        if job is None and (self._kill or self._final):
            self._emit(JobGone(uid, "it was never launched"))
            return None
        try:
            spool_of(launcher).make()
            hosting.prepare_launch(launcher)
            job = job or launcher.launch()
            self._emit(Launched(uid, job, launcher.root()))
        except Exception as error:
            self._emit(LaunchFailed(uid, launch_failure(_describe(error), self._launch.address)))
            self._kill = self._final = True  # The job may exist despite the error, so it is cancelled.
        return job

    def _watch(self, launcher: Launcher, job: str) -> None:
        uid, seen, pause, late_tries = self._launch.pilot, None, 0.005, 0
        spool = spool_of(launcher)
        reader = SpoolReader(spool, uid, self._store, self._emit)
        while late_tries < _CANCEL_TRIES_AFTER_END:
            late_tries += self._final
            try:
                if self._kill or not spool.remote:
                    with contextlib.suppress(DatabaseError, NoAnswer):
                        reader.read()
                if self._kill:
                    launcher.cancel(job)
                status = hosting.own_end(self._launch) or launcher.status(job)
                if status.state is JobState.GONE:
                    reader.read()
                    if self._launch.spec.cleanup:
                        clear_delivered(self._launch)
                    reason = status.reason or "its agent ended unasked"
                    output, store = launcher.log(), self._launch.address
                    why = start_failure(output, reason, store)
                    self._emit(JobGone(uid, reason, conceal(output, store), status.crashed, why))
                    return
                if status.state is not JobState.UNKNOWN and status != seen:
                    seen = status
                    self._emit(JobSeen(uid, status.state is JobState.RUNNING, status.reason))
            except (DatabaseError, NoAnswer) as error:
                log.warning("%s: %s", uid, error)
            except Exception:
                log.exception("The launcher of %s failed", uid)
            # A pilot that is ending is polled sooner, since someone is probably waiting for it.
            pause = min(max(pause * 1.3, launcher.poll_interval / 100), launcher.poll_interval)
            if self._changed.wait(pause if self._ending else launcher.poll_interval):
                self._changed.clear()
                pause = 0.0


def _describe(error: Exception) -> str:
    if not isinstance(error, PilotException):
        log.error("A launcher failed", exc_info=error)
    text = str(error) if isinstance(error, PilotException) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()
