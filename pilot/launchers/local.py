"""A pilot on this machine."""

import signal
import socket
import subprocess

import msgspec

from pilot.system import linux
from pilot.system.state_folder import open_private_log, write_private

from .base import AgentTicket, JobState, JobStatus, Launcher


class LocalLauncher(Launcher):
    local = True
    poll_interval = 0.5
    _child: "subprocess.Popen[bytes] | None" = None

    def launch(self) -> str:
        request, origin = self.request, self.origin()
        ticket = AgentTicket(
            request.address, request.session, request.pilot, request.spec, self.root(), origin.affinity
        )
        write_private(request.folder / "ticket", msgspec.msgpack.encode(ticket))
        with open_private_log(request.folder / "agent.log") as log:
            self._child = subprocess.Popen(
                ["bash", "-c", self.bootstrap(str(request.folder / "ticket"))],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=request.folder,
                env=origin.environment | {"PILOT_ID": request.pilot},
                start_new_session=True,
            )
        return _job(next(iter(linux.processes([self._child.pid])), linux.Process(self._child.pid, 0, 0, 0, 0, 0)))

    def find(self) -> str | None:
        return _job(min(tagged, key=lambda each: (each.started, each.pid))) if (tagged := self._tagged()) else None

    def status(self, job: str) -> JobStatus:
        if job.rsplit(" ", 2)[0] != socket.gethostname():
            return JobStatus(JobState.UNKNOWN)
        if self._supervisor(job) is not None:
            return JobStatus(JobState.RUNNING)
        code = self._child.wait() if self._child is not None else None
        if left := self._tagged():  # the supervisor, which ends what its agent leaves, was itself killed
            linux.send_signal(linux.with_descendants(left, linux.processes()), signal.SIGKILL)
            return JobStatus(JobState.RUNNING)
        if code and code > 128:  # the supervisor passes on its agent's signal as a shell would
            code = 128 - code
        return JobStatus(JobState.GONE, f"its agent {linux.describe_exit(code)}" if code else None)

    def cancel(self, job: str) -> None:
        if (supervisor := self._supervisor(job)) is not None:
            linux.send_signal([supervisor], signal.SIGTERM)
            linux.send_signal([supervisor], signal.SIGCONT)

    def _supervisor(self, job: str) -> linux.Process | None:
        return next((each for each in linux.processes([int(job.rsplit(" ", 2)[1])]) if _job(each) == job), None)

    def _tagged(self) -> list[linux.Process]:
        return [
            each for each in linux.processes() if linux.environment_value(each.pid, "PILOT_ID") == self.request.pilot
        ]


def _job(process: linux.Process) -> str:
    """The job's name. The start time distinguishes the process from a later one with the same id."""
    return f"{socket.gethostname()} {process.pid} {process.started:.2f}"
