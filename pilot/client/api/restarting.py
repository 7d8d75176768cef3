"""Starts a Session's local pilots again after their host was down."""

import hashlib
import socket

from pilot.client.connection import waits
from pilot.client.connection.connection import Connection
from pilot.launchers import launcher_class
from pilot.launchers.local import LocalLauncher
from pilot.model import history, messages
from pilot.model.records import Pilot
from pilot.model.states import FINAL, State
from pilot.system.wakeups import is_listening

_TIMEOUT = 60.0


def restart_local_pilots(connection: Connection) -> list[str]:
    """Replace each local pilot that was lost while units still need it, and return the new pilots' uids."""
    mirror = connection.mirror
    connection.refresh()
    if mirror.session.closed or mirror.session.host != socket.gethostname():
        return []

    def local() -> list[Pilot]:  # An autoscaler replaces its own pilots.
        pilots = (pilot for pilot in mirror.pilot_records() if pilot.spec.local and pilot.rule is None)
        return [pilot for pilot in pilots if issubclass(launcher_class(pilot.spec.resource), LocalLauncher)]

    # A pilot that died with its host is Active on record until the service has looked for it.
    waits.wait_until(connection, lambda: all(pilot.state in FINAL or _runs(pilot) for pilot in local()), _TIMEOUT)
    pilots, new = list(mirror.pilot_records()), []
    for lost in filter(_was_lost, local()):
        *_, (_, _, ended) = history.steps(lost.history)
        # A manager that has been given a pilot since then needs no other.
        served = {uid for each in pilots if next(history.steps(each.history))[2] > ended for uid in each.serves}
        if any(mirror.managers[uid].unfinished for uid in lost.serves if uid not in served):
            # Two processes that do this at once choose the same uid, and so get one pilot.
            uid = f"pilot.{hashlib.blake2b(lost.uid.encode(), digest_size=8).hexdigest()}"
            new.append(Pilot(uid, lost.manager, lost.spec, serves=lost.serves))
    if new := [pilot for pilot in new if pilot.uid not in mirror.pilots]:
        connection.request(messages.SubmitPilots(new))
    return [pilot.uid for pilot in new]


def _runs(pilot: Pilot) -> bool:
    return pilot.live and pilot.state is State.ACTIVE and all(is_listening(node.agent) for node in pilot.nodes)


def _was_lost(pilot: Pilot) -> bool:
    """A shutdown sends a signal first, which ends a pilot in good order."""
    signalled = pilot.state is State.DONE and (pilot.reason or "").startswith("its agent got SIG")
    return signalled or pilot.state is State.FAILED
