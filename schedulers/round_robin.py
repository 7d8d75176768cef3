"""The scheduler that deals units out to the pilots in turn."""

from collections.abc import Iterator, Sequence

from pilot.model.scheduler import NarrowingUnits, PilotView, Scheduler, UnitView, WaitingUnits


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
                units.skip_like(unit)
                if isinstance(units, NarrowingUnits):
                    units.skip_too_large(unit, for_now=False)
