"""Watches the units of other Sessions that units of this one have joined."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from pilot.model.errors import DoesNotExist
from pilot.model.messages import Heartbeat, Role
from pilot.model.reasons import why_stalled
from pilot.model.records import Unit
from pilot.model.states import FINAL, State
from pilot.model.work import sandbox_path
from pilot.service.rules.events import TwinEnded
from pilot.store.session_store import SessionStore

from .liveness import Liveness


class Twins:
    def __init__(self, store: SessionStore, is_present: Callable[[Heartbeat, bool], bool]) -> None:
        self._store, self._is_present = store, is_present
        self._liveness: dict[str, Liveness] = {}  # by Session

    def look(self, joined: Iterable[Unit], now: float) -> list[TwinEnded]:
        """An event for each unit whose twin has ended, or cannot be expected to. A Done twin's values are copied."""
        by_session: defaultdict[str, dict[str, Unit]] = defaultdict(dict)
        for unit in joined:
            assert unit.joins is not None
            by_session[unit.joins[0]][unit.uid] = unit
        self._liveness = {session: self._liveness.get(session) or Liveness() for session in by_session}
        events: list[TwinEnded] = []
        for session, units in by_session.items():
            try:
                events += list(self._look_into(SessionStore(self._store.backend, session), units.values(), now))
            except DoesNotExist:  # That Session is being deleted.
                events += map(TwinEnded, units)
        return events

    def _look_into(self, other: SessionStore, units: Iterable[Unit], now: float) -> Iterator[TwinEnded]:
        served = self._is_served(other, now)  # This comes first, since a service may end its units and then leave.
        other.journal.fold()
        records = other.records
        pairs = [(unit, unit.joins[1]) for unit in units if unit.joins]
        twins = {twin.uid: twin for twin in records.units_named({uid for _, uid in pairs})}
        managers, pilots = {each.uid: each for each in records.managers()}, {it.uid: it for it in records.pilots()}

        @cache
        def lookup(uid: str) -> Unit | None:
            return twins.get(uid) or next(iter(records.units_named([uid])), None)

        for unit, uid in pairs:
            twin = twins.get(uid)
            if twin is None or twin.cache_key != unit.cache_key or twin.manager not in managers:
                yield TwinEnded(unit.uid)
            elif twin.state is State.DONE and (outcome := twin.outcome) is not None and not outcome.dropped:
                self._store.copy_values(other, outcome)
                root = pilots[twin.pilot].root if twin.pilot in pilots else None
                yield TwinEnded(unit.uid, outcome, twin.sandbox or (root and sandbox_path(root, uid, twin.order)))
            elif twin.state in FINAL or twin.joins or not served or why_stalled([twin], managers, pilots, lookup, now):
                yield TwinEnded(unit.uid)

    def _is_served(self, other: SessionStore, now: float) -> bool:
        """A live agent stands in for a service that is being restarted, for one lease."""
        heartbeats = [each for each in other.records.heartbeats() if each.role in (Role.SERVICE, Role.AGENT)]
        silent = self._liveness[other.uid].observe(heartbeats, (), now)
        recent = [each for each in heartbeats if each.uid not in silent]
        return any(each.role is Role.SERVICE for each in recent) and any(self._is_present(it, True) for it in recent)
