"""The default scheduler."""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from pilot.model.scheduler import (
    LOOK_AHEAD,
    Hold,
    Likewise,
    NarrowingUnits,
    PilotView,
    Scheduler,
    UnitView,
    WaitingUnits,
    should_stop_looking,
)
from pilot.model.states import State

# The key is a pilot's free share of cores, negated so that the idlest comes first. A key can only rise during a call,
# so it is enough to update it when it reaches the top.
_Heap = list[tuple[float, int, PilotView]]


class Backfilling(Scheduler):
    """Binds a unit only when an Active pilot can start it.

    A place is held for the first blocked unit where it comes free soonest. Later units start there only
    if their estimate or size cannot delay it.
    """

    late_binding = True

    def schedule(self, units: WaitingUnits, pilots: Sequence[PilotView]) -> Iterator[tuple[UnitView, PilotView]]:
        active = [pilot for pilot in pilots if pilot.state is State.ACTIVE]
        by_uid = {pilot.uid: pilot for pilot in active}
        # Room only shrinks during a call, so a pilot that is full for a kind of unit is not asked again.
        with_room: dict[bytes, _Heap] = {}
        queueing: dict[bytes, deque[PilotView]] = {}
        blocked: set[bytes] = set()
        holding = False
        for unit in units if active else ():
            kind = unit.kind
            if kind not in with_room:
                with_room[kind] = [(-2.0, turn, pilot) for turn, pilot in enumerate(active)]
                queueing[kind] = deque(active)
            pilot = (_nearest(unit, by_uid) or _idlest(unit, with_room[kind])) if with_room[kind] else None
            if pilot := pilot or _next_queueing(unit, queueing[kind]):
                only_queueing = not with_room[kind] and isinstance(units, NarrowingUnits)
                yield Likewise(unit, pilot) if only_queueing else (unit, pilot)
                continue
            if not holding and (fitting := [pilot for pilot in active if pilot.can_hold(unit)]):
                holding = True
                yield Hold(unit, min(fitting, key=lambda pilot: pilot.free_in(unit)))
            # Units that fit nowhere do not count: they would keep those behind them waiting for ever.
            if kind not in blocked and any(pilot.fits(unit) for pilot in active):
                blocked.add(kind)
                if should_stop_looking(len(blocked), lambda: any(pilot.free_cores for pilot in active)):
                    return
            units.skip_like(unit, after=LOOK_AHEAD if with_room[kind] else 0)
            if isinstance(units, NarrowingUnits):
                units.skip_too_large(unit, for_now=holding)


def _nearest(unit: UnitView, pilots: dict[str, PilotView]) -> PilotView | None:
    """The pilot with room that holds most of the unit's inputs."""
    for uid in unit.parent_pilots if len(pilots) > 1 else ():
        if uid in pilots and pilots[uid].has_room(unit):
            return pilots[uid]
    return None


def _idlest(unit: UnitView, heap: _Heap) -> PilotView | None:
    """The idlest pilot with room. Those that have none for any unit of this kind leave the heap."""
    kept, found = [], None
    while heap and found is None:
        key, turn, pilot = entry = heappop(heap)
        if not pilot.has_room(unit):
            if unit.estimate and pilot.free_in(unit) == 0:  # A shorter unit may still end before the hold there starts.
                kept.append(entry)
        elif heap and (now := -pilot.free_cores / pilot.cores) > key:
            heappush(heap, (now, turn, pilot))
        else:
            kept.append(entry)
            found = pilot
    for entry in kept:
        heappush(heap, entry)
    return found


def _next_queueing(unit: UnitView, pilots: deque[PilotView]) -> PilotView | None:
    """The next pilot, in turn, whose agent can queue the unit. Those that cannot leave the deque."""
    while pilots:
        pilot = pilots.popleft()
        if pilot.can_queue(unit):
            pilots.append(pilot)
            return pilot
    return None
