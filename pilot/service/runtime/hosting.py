"""What a service does differently because it, or its store, runs inside a batch job."""

import contextlib
import os
import socket
from collections.abc import Mapping

from pilot.launchers import JobState, JobStatus, Launch, Launcher
from pilot.launchers.local import LocalLauncher
from pilot.model.errors import PilotException
from pilot.model.states import State
from pilot.service.rules.events import Hosted
from pilot.service.rules.pilot_load import PilotLoad
from pilot.store.address import Address
from pilot.store.lease import LeaseFiles
from pilot.system.batch_job import job_on_this_node
from pilot.system.standby_folder import HOST_VARIABLE, StandbyFolder

_SERVICE_MEMORY, _SERVER_MEMORY = 192 << 20, 448 << 20


def own_pilot() -> str | None:
    """The pilot whose standby started this service, if one did."""
    return os.environ.get(HOST_VARIABLE)


def survey(address: Address) -> Hosted:
    memory = {socket.gethostname(): _SERVICE_MEMORY} if own_pilot() or job_on_this_node() else {}
    if (folder := address.managed_folder) is not None:
        with contextlib.suppress(OSError):
            if (found := LeaseFiles(folder).read()) and found[0].phase.is_held and found[1].job is not None:
                memory[found[1].host] = memory.get(found[1].host, 0) + _SERVER_MEMORY
    return Hosted(own_pilot(), memory)


def prepare_launch(launcher: Launcher) -> None:
    """Let a job that shares the Session's folder run standbys. Refuse a pilot that would start on a job's node."""
    if isinstance(launcher, LocalLauncher):
        if (pilot := own_pilot()) is not None:
            raise PilotException(
                f"The Session's service has moved into the job of {pilot}, so it cannot start a pilot on your host. "
                f"Run `pilot join {launcher.request.session}` there."
            )
        if launcher.batch and job_on_this_node() is None:  # Under `salloc`, the nodes may not reach this host.
            StandbyFolder(launcher.request.folder).make()
    elif launcher.batch and launcher.shell() is None:
        StandbyFolder(launcher.request.folder).make()


def own_end(launch: Launch) -> JobStatus | None:
    """GONE, once the agents of this service's own job have exited. The batch system would say so too late."""
    if launch.pilot == own_pilot() and StandbyFolder(launch.folder).has_ended():
        return JobStatus(JobState.GONE)
    return None


def must_leave(pilot_loads: Mapping[str, PilotLoad]) -> bool:
    """Whether this service's own pilot has ended, and it has queued or cancelled all the jobs that it meant to."""
    if (own := own_pilot()) is None or own in pilot_loads:
        return False
    return not any(each.pilot.state is State.LAUNCHING or each.pilot.kill for each in pilot_loads.values())
