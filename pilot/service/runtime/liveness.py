"""Judges which processes are alive by their heartbeats, on the service's clock, so that no other clock matters."""

from collections.abc import Iterable

from pilot.model.messages import Heartbeat, Role
from pilot.service.rules.pilots import LATE_NODES
from pilot.system.heartbeat import LEASE

# A network may fail for a while, and a batch job is costly to replace. The launcher reports a job that really died.
_REMOTE_LEASES = 6
LATE_NODES_TIMEOUT = 120.0  # It does not shrink with the lease, since an agent may be slow to load.


class Liveness:
    def __init__(self, lease: float = LEASE, own_uid: str | None = None, host: str | None = None) -> None:
        """`own_uid` names the service's own heartbeat, and `host` its host. Agents on other hosts get several leases.

        While the service's own heartbeat does not change, the store is not taking writes, and nobody counts as silent.
        """
        self._lease, self._own_uid, self._host = lease, own_uid, host
        self.heartbeats: dict[str, Heartbeat] = {}
        self._changed: dict[str, tuple[int, float]] = {}  # the counter, and when it was first seen
        self._observed: float | None = None

    def observe(self, heartbeats: Iterable[Heartbeat], expected: Iterable[str], now: float) -> set[str]:
        """Return the uids, of `heartbeats` and `expected`, whose counter has not changed for a whole lease."""
        if self._observed is None or now - self._observed > self._lease / 4:
            self.start_afresh()  # The store was down or this process was paused, so heartbeats went unseen.
        self._observed = now
        self.heartbeats = {heartbeat.uid: heartbeat for heartbeat in heartbeats}
        counters = dict.fromkeys(expected, 0) | {uid: heartbeat.counter for uid, heartbeat in self.heartbeats.items()}
        self._changed = {
            uid: seen if (seen := self._changed.get(uid)) and seen[0] == counter else (counter, now)
            for uid, counter in counters.items()
        }
        if self._own_uid is not None:
            own = self._changed.get(self._own_uid)
            if own is None or now - own[1] > self._lease / 2:
                self._changed = {self._own_uid: own} if own else {}
                return set()
        return {uid for uid, (_, since) in self._changed.items() if now - since > self._lease_of(uid)}

    def _lease_of(self, uid: str) -> float:
        if uid.startswith(LATE_NODES):
            return LATE_NODES_TIMEOUT
        heartbeat = self.heartbeats.get(uid)
        remote = heartbeat is not None and heartbeat.role is Role.AGENT and self._host not in (None, heartbeat.host)
        return self._lease * (_REMOTE_LEASES if remote else 1)

    def excuse(self, uids: Iterable[str]) -> None:
        """Give these processes a whole new lease."""
        for uid in uids:
            self._changed.pop(uid, None)

    def start_afresh(self) -> None:
        """Give every process a whole new lease."""
        self._changed = {}
