"""Asks each manager's scheduler and checks what it proposes."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pilot.model.records import Manager
from pilot.model.scheduler import Hold, Scheduler
from pilot.model.states import State

from .dispatch import Dispatch
from .ledger import Ledger
from .views import PilotView, UnitView, WaitingUnits

SchedulerMaker = Callable[[Manager], Scheduler]
# Runs a plug-in's generator; the service's own interrupts one that hangs.
Guard = Callable[[Iterator[Any]], Iterable[Any]]
_RETRY_AFTER = 1.0
_DECLINE_TIMEOUT = 10.0


class _Desk:
    """One manager's scheduler, and the pilots that it has been told of."""

    def __init__(self, now: float) -> None:
        self.scheduler: Scheduler | None = None
        self.views: dict[str, PilotView] = {}
        self.lives: list[tuple[str, float | None]] = []  # the pilots that the shelved units are too long for
        self.failed_at: float | None = None
        self.hopeful_at = now  # when something that it could react to was last under way

    def resting(self, now: float) -> bool:
        return self.failed_at is not None and now - self.failed_at < _RETRY_AFTER


class Scheduling:
    def __init__(self, ledger: Ledger, dispatch: Dispatch, make: SchedulerMaker, guard: Guard = iter) -> None:
        self._ledger, self._dispatch, self._make, self._guard = ledger, dispatch, make, guard
        self._desks: dict[str, _Desk] = {}

    def reset(self, manager: Manager) -> None:
        self._desks.pop(manager.uid, None)

    def scheduler_of(self, manager: Manager) -> Scheduler | None:
        """None while it cannot be made; `manager.problem` then says why."""
        desk = self._desk(manager)
        if desk.scheduler is None and not desk.resting(self._ledger.now):
            self._attempt(manager, desk, self._introduce(manager, desk))
        return desk.scheduler

    def run(self) -> None:
        ready = self._dispatch.ready
        managers = [manager for manager in self._ledger.managers.values() if manager.scheduler is not None]
        if len(managers) > 1:  # the oldest unit gets first call on pilots that managers share
            managers.sort(key=lambda manager: ready[manager.uid].first_key())
        for manager in managers:
            desk = self._desk(manager)
            if desk.resting(self._ledger.now):
                continue
            holds = self._attempt(manager, desk, self._proposals(manager, desk))
            if holds is not None:
                self._publish(manager, holds, self._declining(manager, desk))

    def _desk(self, manager: Manager) -> _Desk:
        return self._desks.get(manager.uid) or self._desks.setdefault(manager.uid, _Desk(self._ledger.now))

    def _introduce(self, manager: Manager, desk: _Desk) -> Iterator[Any]:
        if desk.scheduler is None:
            desk.scheduler, desk.views = self._make(manager), {}
        sites = {
            uid: site
            for uid, site in self._dispatch.sites.items()
            if site.pilot.ending is None and manager.uid in site.pilot.serves
        }
        if sites.keys() != desk.views.keys():
            for uid in [uid for uid in desk.views if uid not in sites]:
                del desk.views[uid]
                desk.scheduler.pilot_removed(uid)
            for uid, site in sites.items():
                if uid not in desk.views:
                    desk.views[uid] = PilotView(site, self._ledger)
                    desk.scheduler.pilot_added(desk.views[uid])
        yield from ()

    def _proposals(self, manager: Manager, desk: _Desk) -> Iterator[Any]:
        yield from self._introduce(manager, desk)
        if desk.scheduler is not None and desk.views and (queue := self._dispatch.ready[manager.uid]):
            views = list(desk.views.values())
            if (lives := [(view.uid, view._site.pilot.ends_at) for view in views]) != desk.lives:
                desk.lives = lives
                queue.unshelve()
            yield from desk.scheduler.schedule(WaitingUnits(queue, self._ledger, views), views.copy()) or ()

    def _attempt(self, manager: Manager, desk: _Desk, proposals: Iterator[Any]) -> dict[str, str] | None:
        """Carry out the proposals and return the holds; None if the plug-in failed."""
        holds: dict[str, str] = {}
        guarded = iter(self._guard(proposals))
        while True:
            try:  # only around the plug-in's own code: a fault of ours must not pass for one of its
                proposal = next(guarded, _END)
                if proposal is _END:
                    desk.failed_at = None
                    return holds
                unit, site = self._check(manager, desk, proposal)
            except (Exception, SystemExit) as error:
                desk.scheduler, desk.failed_at = None, self._ledger.now
                self._publish(manager, {}, f"the scheduler {manager.scheduler} failed: {_describe(error)}")
                return None
            if isinstance(proposal, Hold):
                if self._dispatch.hold(unit, site):
                    holds[unit.uid] = site.pilot.uid
            else:
                self._dispatch.ready[manager.uid].remove(unit)
                self._dispatch.bind(unit, site)

    def _check(self, manager: Manager, desk: _Desk, proposal: Any) -> tuple[Any, Any]:
        unit, pilot = proposal if isinstance(proposal, (tuple, list)) and len(proposal) == 2 else (None, None)
        if not isinstance(unit, UnitView) or not isinstance(pilot, PilotView):
            raise TypeError(f"schedule() must yield (unit, pilot) pairs of the objects that it was given: {proposal!r}")
        record, site = unit._unit, pilot._site
        if desk.views.get(site.pilot.uid) is not pilot:
            raise ValueError(f"it chose {pilot.uid}, which is not among its pilots")
        if record.manager != manager.uid or record not in self._dispatch.ready[manager.uid]:
            raise ValueError(f"it placed {unit.uid}, which is not waiting")
        if not site.fits(record, self._ledger.now):
            raise ValueError(f"it put {unit.uid} on {pilot.uid}, where it does not fit; ask pilot.fits(unit) first")
        return record, site

    def _declining(self, manager: Manager, desk: _Desk) -> str | None:
        """A scheduler sees only units and pilots, so one that leaves idle pilots idle will do so for ever."""
        now, queue = self._ledger.now, self._dispatch.ready[manager.uid]
        sites = [view._site for view in desk.views.values()]
        if (
            not queue
            or any(site.bound or site.busy_at == now or site.pilot.state is not State.ACTIVE for site in sites)
            or not any(site.fits(unit, now) for _, units in queue.kinds() for unit in units for site in sites)
        ):
            desk.hopeful_at = now
        if now - desk.hopeful_at < _DECLINE_TIMEOUT:
            return None
        return f"the scheduler {manager.scheduler} places no unit although its pilots are idle"

    def _publish(self, manager: Manager, holds: dict[str, str], problem: str | None) -> None:
        if (holds, problem) != (manager.holds, manager.problem):
            manager.holds, manager.problem = holds, problem
            self._ledger.touch(manager)


_END = object()


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/pilot/service/" not in frame.filename]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:1000]}{where}".encode(errors="backslashreplace").decode()
