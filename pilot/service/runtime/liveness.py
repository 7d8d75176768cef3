"""Judges who is alive from counters, on the service's own clock, so that no other host's clock matters."""

from collections.abc import Iterable

from pilot.model.messages import Heartbeat, Role
from pilot.system.heartbeat import LEASE

_REMOTE_LEASES = 6  # a network may fail for a while, and a batch job is dear. Its launcher tells of a real death.


class Liveness:
    def __init__(self, lease: float = LEASE, own_uid: str | None = None, host: str | None = None) -> None:
        """`own_uid` is the service's own beat. While that stands still, the store takes nobody's.

        Agents elsewhere than on `host` get several leases.
        """
        self._lease, self._own_uid, self._host = lease, own_uid, host
        self.heartbeats: dict[str, Heartbeat] = {}
        self._changed: dict[str, tuple[int, float]] = {}  # the counter, and when it was first seen
        self._observed: float | None = None

    def observe(self, heartbeats: Iterable[Heartbeat], expected: Iterable[str], now: float) -> set[str]:
        """Those among the beating and the `expected` whose counter has stood still for a whole lease."""
        if self._observed is None or now - self._observed > self._lease / 4:
            self.start_afresh()  # the store was away, or this process was: the others could not be heard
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
        heartbeat = self.heartbeats.get(uid)
        remote = heartbeat is not None and heartbeat.role is Role.AGENT and self._host not in (None, heartbeat.host)
        return self._lease * (_REMOTE_LEASES if remote else 1)

    def start_afresh(self) -> None:
        self._changed = {}
