from collections.abc import Iterator, Sequence

from pilot.model.scheduler import PilotView, Scheduler, UnitView, WaitingUnits

# Units of one kind differ in their estimates, so a later one may fit a pilot's time left where this one does not.
_LOOK_AHEAD = 64


class RoundRobin(Scheduler):
    """Binds each unit at once, in turn among the live pilots that it fits."""

    _turn = 0

    def schedule(self, units: WaitingUnits, pilots: Sequence[PilotView]) -> Iterator[tuple[UnitView, PilotView]]:
        for unit in units:
            for step in range(len(pilots)):
                pilot = pilots[(self._turn + step) % len(pilots)]
                if pilot.fits(unit):
                    self._turn += step + 1
                    yield unit, pilot
                    break
            else:
                units.skip_like(unit, after=_LOOK_AHEAD if unit.estimate else 0)
