"""Finds out which features the Session's service and pilots have, since they may run an earlier version of Pilot."""

import socket
import time
from collections.abc import Iterable, Sequence

from pilot.model.errors import IncorrectState
from pilot.model.features import SUPPORTED, Feature, missing_features
from pilot.model.messages import Heartbeat
from pilot.model.records import Pilot, Unit, profile_of
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.wakeups import is_listening

_HEARTBEAT_TIMEOUT = 10.0
_POLL_INTERVAL = 0.02
_CHECK_INTERVAL = 0.05  # less than another service needs to start


class Peers:
    """A service lists its features in its heartbeat, which no other process rewrites and no successor inherits."""

    def __init__(self, store: SessionStore, service_wakeup: str) -> None:
        self._store, self._service_wakeup = store, service_wakeup
        self._local: Heartbeat | None = None  # of the service that was last found on this host
        self._remote: list[Heartbeat] = []  # of the services that were last found on other hosts
        self._remote_until = self._checked_until = 0.0
        self._checked = b""  # a profile that the service was just found to support
        self._running: set[str] = set()  # remote services whose heartbeat has been seen to change
        self._stopped: set[Heartbeat] = set()  # remote heartbeats that stood still for the whole timeout

    def support(self, feature: Feature, manager: str, pilots: Iterable[Pilot]) -> bool:
        """Whether the service has the feature, and so does each of `pilots` that is live and serves the manager.

        An agent that has not reported yet is presumed to have it.
        """
        nodes = (node for pilot in pilots if pilot.live and manager in pilot.serves for node in pilot.nodes)
        return all(feature in node.features for node in nodes) and all(
            feature in service.features for service in self._services()
        )

    def check_service(self, units: Iterable[Unit]) -> None:
        """Raise IncorrectState if the units require a feature that the running service lacks."""
        required: tuple[str, ...] = ()
        for profile in {unit.profile for unit in units}:
            required += profile_of(profile).requires
        for service in self._services() if required else ():
            if missing := missing_features(required, service.features):
                raise IncorrectState(
                    f"The service of the Session {self._store.uid!r} (process {service.pid} on {service.host}) runs "
                    f"an earlier version of Pilot, which lacks what these units require: {', '.join(missing)}. Nothing "
                    "was submitted. Use a new Session, or try again once this one's pilots and scripts have ended: "
                    "its service then ends too, and the next script starts a current one."
                )

    def check_service_in_loop(self, units: Sequence[Unit]) -> None:
        """The same for a loop of single calls, where a look at the service each time would cost as much as the call."""
        if len(units) != 1 or units[0].profile != self._checked or time.monotonic() >= self._checked_until:
            self.check_service(units)
            self._checked, self._checked_until = units[0].profile if units else b"", time.monotonic() + _CHECK_INTERVAL

    def _services(self) -> list[Heartbeat]:
        """The heartbeats of the running services. With none, the client will start a service of its own version."""
        if (local := self._local) is not None and is_listening(local.uid):
            return [local]
        if self._remote and time.monotonic() < self._remote_until:
            return self._remote
        deadline = time.monotonic() + _HEARTBEAT_TIMEOUT
        while True:
            heartbeats = self._store.records.heartbeats(role="SERVICE")
            # A killed service leaves its heartbeat behind, but stops listening.
            self._local = local = next((each for each in heartbeats if is_listening(each.uid)), None)
            if local is not None:
                return [local]
            if not is_listening(self._service_wakeup):
                break
            if time.monotonic() > deadline:
                raise IncorrectState(
                    f"The service of the Session {self._store.uid!r} has sent no heartbeat, so its version is unknown. "
                    "Nothing was submitted. Check that the store takes writes, and try again."
                )
            time.sleep(_POLL_INTERVAL)  # A service is starting on this host, and has yet to send a heartbeat.
        self._remote = [each for each in heartbeats if each.host != socket.gethostname() and self._may_run(each)]
        self._remote_until = time.monotonic() + HEARTBEAT_INTERVAL
        return self._remote

    def _may_run(self, heartbeat: Heartbeat) -> bool:
        """Whether a service on another host counts as running. If it lacks a feature, wait for a new heartbeat."""
        if heartbeat.uid in self._running or not missing_features(SUPPORTED, heartbeat.features):
            return True
        deadline = time.monotonic() + _HEARTBEAT_TIMEOUT
        while heartbeat not in self._stopped and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_INTERVAL / 10)
            if not (latest := self._store.records.heartbeats(uid=heartbeat.uid)):
                return False
            if latest != [heartbeat]:
                self._running.add(heartbeat.uid)
                return True
        self._stopped.add(heartbeat)
        return False
