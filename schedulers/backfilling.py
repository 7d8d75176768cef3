from collections.abc import Iterator, Sequence

from pilot.model.scheduler import LOOK_AHEAD, Hold, PilotView, Scheduler, UnitView, WaitingUnits, looked_enough
from pilot.model.states import State


class Backfilling(Scheduler):
    """Binds a unit only when an Active pilot can start it.

    A place is held for the first blocked unit where it comes free soonest. Others pass it there only
    if their estimate or size cannot delay it.
    """

    late_binding = True

    def schedule(self, units: WaitingUnits, pilots: Sequence[PilotView]) -> Iterator[tuple[UnitView, PilotView]]:
        active = [pilot for pilot in pilots if pilot.state is State.ACTIVE]
        # Room only shrinks during a call, so a pilot that is full for a kind of unit is not asked again.
        roomy: dict[bytes, list[PilotView]] = {}
        quick: dict[bytes, list[PilotView]] = {}
        blocked: set[bytes] = set()
        holding = False
        for unit in units if active else ():
            kind = unit.kind
            if kind not in roomy:
                roomy[kind], quick[kind] = active, active.copy()
            if roomy[kind]:
                candidates = [pilot for pilot in roomy[kind] if pilot.has_room(unit)]
                if candidates:
                    yield unit, _nearest(unit, candidates)
                    continue
                roomy[kind] = [pilot for pilot in roomy[kind] if unit.estimate and pilot.free_in(unit) == 0]
            if pilot := _next_quick(unit, quick[kind]):
                yield unit, pilot
                continue
            if not holding and (fitting := [pilot for pilot in active if pilot.can_hold(unit)]):
                holding = True
                yield Hold(unit, min(fitting, key=lambda pilot: pilot.free_in(unit)))
            # Units that fit nowhere do not count: they would keep those behind them waiting for ever.
            if kind not in blocked and any(pilot.fits(unit) for pilot in active):
                blocked.add(kind)
                if looked_enough(len(blocked), lambda: any(pilot.free_cores for pilot in active)):
                    return
            units.skip_like(unit, after=LOOK_AHEAD if roomy[kind] else 0)


def _nearest(unit: UnitView, candidates: list[PilotView]) -> PilotView:
    """The pilot that holds most of the unit's inputs, or else the idlest."""
    if len(candidates) == 1:
        return candidates[0]
    for uid in unit.parent_pilots:
        for pilot in candidates:
            if pilot.uid == uid:
                return pilot
    return max(candidates, key=lambda pilot: pilot.free_cores / pilot.cores)


def _next_quick(unit: UnitView, pilots: list[PilotView]) -> PilotView | None:
    while pilots:
        pilot = pilots.pop(0)
        if pilot.can_queue(unit):
            pilots.append(pilot)
            return pilot
    return None
