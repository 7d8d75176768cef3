"""Asks each manager's scheduler and checks what it proposes."""

import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from pilot.model.records import Manager
from pilot.model.scheduler import Hold, Likewise, Scheduler
from pilot.model.states import State

from .dispatch import Dispatch
from .queue import UnitQueue
from .views import PilotView, UnitView, WaitingUnits, load_behind, unit_behind
from .working_set import WorkingSet

SchedulerMaker = Callable[[Manager], Scheduler]
_RETRY_AFTER = 1.0
_DECLINE_TIMEOUT = 10.0


class SteppedScheduler(Scheduler):
    """A scheduler whose `schedule` may raise Undecided, and then goes on where it was when it is next called."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether `schedule` must be called even if no unit waits."""


class Undecided(Exception):
    """The scheduler has no more to propose in this step, and has not finished."""


class SchedulerFailed(Exception):
    """The scheduler has failed in another process. The text says how."""


class _PluginState:
    """One manager's scheduler, and the pilots that it has been told of."""

    def __init__(self, now: float) -> None:
        self.scheduler: Scheduler | None = None
        self.stepped: SteppedScheduler | None = None  # the same object, if it is of that class
        self.views: dict[str, PilotView] = {}
        # Each pilot's uid, end and `replicas_ended`. A shelved unit can come to fit only if one of these changes.
        self.shelved_for: list[tuple[str, float | None, int]] = []
        self.failed_at: float | None = None
        self.undecided = False  # The latest call bound nothing and goes on, so an earlier problem still stands.
        self.excused_at = now  # when the scheduler last had a reason to place nothing
        self.synced_at = 0  # the entry in which `views` was last compared with the pilots
        self.resting = False

    @property
    def follows_pilots(self) -> bool:
        """Whether the scheduler wants to hear of pilots that come and go."""
        hooks = ("pilot_added", "pilot_removed")
        return any(getattr(type(self.scheduler), name, None) is not getattr(Scheduler, name) for name in hooks)

    def backing_off(self, now: float) -> bool:
        return self.failed_at is not None and now - self.failed_at < _RETRY_AFTER


class Scheduling:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, make: SchedulerMaker) -> None:
        self._working_set, self._dispatch, self._make = working_set, dispatch, make
        self._plugins: dict[str, _PluginState] = {}
        self._followers: dict[str, Manager] = {}  # resting managers whose schedulers follow the pilots
        self._ran_at = 0
        for manager in working_set.managers.values():
            self.reset(manager)

    def reset(self, manager: Manager) -> None:
        self._plugins.pop(manager.uid, None)
        self._wake(manager)

    def _wake(self, manager: Manager) -> None:
        self._dispatch.ready.setdefault(manager.uid, UnitQueue())

    def scheduler_of(self, manager: Manager) -> Scheduler | None:
        """The manager's scheduler, or None while it cannot be made. `manager.problem` then says why."""
        plugin = self._plugin(manager)
        if plugin.scheduler is None and not plugin.backing_off(self._working_set.now):
            self._wake(manager)
            self._carry_out(manager, plugin, self._sync_pilots(manager, plugin))
        return plugin.scheduler

    def run(self) -> None:
        """Ask the managers that have a queue in `ready`. One that has nothing to do loses its queue, and rests."""
        working_set, ready = self._working_set, self._dispatch.ready
        if working_set.pilots_changed_at >= self._ran_at:
            while self._followers:
                self._wake(self._followers.popitem()[1])
        self._ran_at = working_set.number
        managers = [working_set.managers[uid] for uid in ready]
        if len(managers) > 1:  # On shared pilots, the manager with the oldest unit chooses first.
            managers.sort(key=lambda manager: (ready[manager.uid].first_key(), manager.order))
        for manager in managers:
            if manager.scheduler is None or self._run(manager, self._plugin(manager)):
                del ready[manager.uid]

    def _run(self, manager: Manager, plugin: _PluginState) -> bool:
        """Return whether the manager may rest."""
        if plugin.resting:
            plugin.resting, plugin.excused_at = False, self._working_set.now
        if plugin.backing_off(self._working_set.now):
            return False
        if (holds := self._carry_out(manager, plugin, self._proposals(manager, plugin))) is None:
            return False
        problem = self._idle_problem(manager, plugin)
        self._publish(manager, holds, manager.problem if plugin.undecided else problem)
        if self._dispatch.ready[manager.uid] or holds or manager.problem or (plugin.stepped and plugin.stepped.busy):
            return False
        if manager.uid not in self._followers and plugin.follows_pilots:
            self._followers[manager.uid] = manager
        plugin.resting = True
        return True

    def _plugin(self, manager: Manager) -> _PluginState:
        return self._plugins.get(manager.uid) or self._plugins.setdefault(
            manager.uid, _PluginState(self._working_set.now)
        )

    def _sync_pilots(self, manager: Manager, plugin: _PluginState) -> Iterator[Any]:
        if plugin.scheduler is None:
            plugin.scheduler, plugin.views, plugin.synced_at = self._make(manager), {}, 0
            plugin.stepped = plugin.scheduler if isinstance(plugin.scheduler, SteppedScheduler) else None
        if plugin.synced_at > self._working_set.pilots_changed_at:
            return
        plugin.synced_at = self._working_set.number
        pilot_loads = {
            uid: pilot_load
            for uid, pilot_load in self._dispatch.pilot_loads.items()
            if pilot_load.pilot.ending is None and manager.uid in pilot_load.pilot.serves
        }
        if pilot_loads.keys() != plugin.views.keys():
            for uid in [uid for uid in plugin.views if uid not in pilot_loads]:
                del plugin.views[uid]
                plugin.scheduler.pilot_removed(uid)
            for uid, pilot_load in pilot_loads.items():
                if uid not in plugin.views:
                    plugin.views[uid] = PilotView(pilot_load, self._working_set)
                    plugin.scheduler.pilot_added(plugin.views[uid])
        yield from ()  # As a generator, this runs where `_carry_out` catches the plug-in's errors.

    def _proposals(self, manager: Manager, plugin: _PluginState) -> Iterator[Any]:
        yield from self._sync_pilots(manager, plugin)
        scheduler, queue = plugin.scheduler, self._dispatch.ready[manager.uid]
        if scheduler is not None and ((plugin.views and queue) or (plugin.stepped is not None and plugin.stepped.busy)):
            views = list(plugin.views.values())
            pilots = [(each.pilot.uid, each.pilot.ends_at, each.replicas_ended) for each in map(load_behind, views)]
            if pilots != plugin.shelved_for:
                plugin.shelved_for = pilots
                queue.unshelve()
            yield from scheduler.schedule(WaitingUnits(queue, self._working_set, views), views.copy()) or ()

    def _carry_out(self, manager: Manager, plugin: _PluginState, proposals: Iterator[Any]) -> dict[str, str] | None:
        """Carry out the proposals and return the holds; None if the plug-in failed."""
        holds: dict[str, str] = {}
        bound, queue = False, self._dispatch.ready[manager.uid]
        while True:
            try:  # This covers only the plug-in's code, so that a bug in the service is not blamed on it.
                proposal = next(proposals, _END)
                if proposal is _END:
                    plugin.failed_at, plugin.undecided = None, False
                    return holds
                unit, pilot_load = self._check(manager, plugin, proposal)
            except Undecided:
                plugin.undecided = not bound
                return holds
            except (Exception, SystemExit) as error:
                plugin.scheduler, plugin.failed_at = None, self._working_set.now
                self._publish(manager, {}, f"the scheduler {manager.scheduler} failed: {describe_failure(error)}")
                return None
            if isinstance(proposal, Hold):
                if self._dispatch.hold(unit, pilot_load):
                    holds[unit.uid] = pilot_load.pilot.uid
            else:
                queue.remove(unit)
                self._dispatch.bind(unit, pilot_load)
                bound = True
                if isinstance(proposal, Likewise):  # The other pilots get their shares of a short queue.
                    self._dispatch.queue_behind(unit, pilot_load, queue, len(queue) // len(plugin.views))

    def _check(self, manager: Manager, plugin: _PluginState, proposal: Any) -> tuple[Any, Any]:
        unit, pilot = proposal if isinstance(proposal, (tuple, list)) and len(proposal) == 2 else (None, None)
        if not isinstance(unit, UnitView) or not isinstance(pilot, PilotView):
            raise wrong_proposal(proposal)
        record, pilot_load = unit_behind(unit), load_behind(pilot)
        if plugin.views.get(pilot_load.pilot.uid) is not pilot:
            raise ValueError(f"it chose {pilot.uid}, which is not among its pilots")
        if record.manager != manager.uid or record not in self._dispatch.ready[manager.uid]:
            raise ValueError(f"it placed {unit.uid}, which is not waiting")
        if not pilot_load.fits(record, self._working_set.now):
            raise ValueError(f"it put {unit.uid} on {pilot.uid}, where it does not fit; ask pilot.fits(unit) first")
        return record, pilot_load

    def _idle_problem(self, manager: Manager, plugin: _PluginState) -> str | None:
        """Report a scheduler that leaves all its pilots idle. Nothing that it sees will change, so that would last."""
        now, queue = self._working_set.now, self._dispatch.ready[manager.uid]
        pilot_loads = [load_behind(view) for view in plugin.views.values()]
        if (
            not queue
            or any(
                pilot_load.bound
                or pilot_load.last_busy_at == now
                or pilot_load.pilot.state is not State.ACTIVE
                or pilot_load.is_held_back
                for pilot_load in pilot_loads
            )
            or any(pilot_load.lacks_gpus for pilot_load in pilot_loads)
            or not any(pilot_load.fits(unit, now) for unit in queue.smallest() for pilot_load in pilot_loads)
        ):
            plugin.excused_at = now
        if now - plugin.excused_at < _DECLINE_TIMEOUT:
            return None
        return f"the scheduler {manager.scheduler} places no unit although its pilots are idle"

    def _publish(self, manager: Manager, holds: dict[str, str], problem: str | None) -> None:
        if (holds, problem) != (manager.holds, manager.problem):
            manager.holds, manager.problem = holds, problem
            self._working_set.touch(manager)


_END = object()


def wrong_proposal(proposal: object) -> TypeError:
    return TypeError(f"schedule() must yield (unit, pilot) pairs of the objects that it was given: {proposal!r}")


def describe_failure(error: BaseException) -> str:
    if isinstance(error, SchedulerFailed):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/pilot/service/" not in frame.filename]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:1000]}{where}".encode(errors="backslashreplace").decode()
