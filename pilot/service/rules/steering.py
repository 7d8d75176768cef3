"""Pauses a manager, and changes units that have not started.

An agent may start an order at any moment, so an ordered unit is recalled, and is affected only if it comes back.
"""

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.model.errors import BadParameter
from pilot.model.messages import PauseUnits, UpdateUnits
from pilot.model.phrases import ASK_FOR_LESS
from pilot.model.reasons import label
from pilot.model.records import Change, Profile, Unit, profile_of

from .dispatch import Dispatch
from .intake import Intake
from .lifecycle import Lifecycle
from .reports import Reports
from .working_set import WorkingSet


class Steering:
    def __init__(
        self, working_set: WorkingSet, dispatch: Dispatch, lifecycle: Lifecycle, reports: Reports, intake: Intake
    ) -> None:
        self._working_set, self._dispatch, self._graph = working_set, dispatch, lifecycle.graph
        self._reports, self._intake, self._nesting = reports, intake, lifecycle.nesting

    def pause(self, request: PauseUnits) -> None:
        manager, dispatch = self._working_set.manager(request.manager), self._dispatch
        if manager.paused == request.paused:
            return
        manager.paused = request.paused
        self._working_set.touch(manager)
        if not manager.paused:
            for unit in dispatch.paused.pop(manager.uid, {}).values():
                dispatch.offer(unit)
            return
        ready = dispatch.ready[manager.uid]
        ready.unshelve()
        bound = [unit for pilot_load in dispatch.pilot_loads.values() for unit in pilot_load.bound.values()]
        for unit in [*ready.walk(), *bound]:
            self._take_back(unit)

    def pause_left_behind(self) -> None:
        """Once a unit is Done, a pause applies to the units that it has submitted."""
        while self._nesting.left_behind:
            self._take_back(self._nesting.left_behind.pop())

    def _take_back(self, unit: Unit) -> None:
        if self._working_set.managers[unit.manager].paused and unit.is_waiting and not unit.spawners:
            if unit.pilot is not None:
                self._recall(unit)
            elif self._dispatch.ready[unit.manager].remove(unit):
                self._dispatch.offer(unit)

    def update(self, request: UpdateUnits) -> None:
        """Change those of the units that have not started: all of them, or none if one would then fit no pilot."""
        known = ((self._working_set.units.get(draft.uid), draft) for draft in request.units)
        changes = [(unit, _change(unit, draft, request.fields)) for unit, draft in known if unit and unit.is_changeable]
        # A unit that fits no pilot already may still get another priority.
        resized = [
            replace(unit, profile=change.profile, estimate=change.estimate)
            for unit, change in changes
            if (change.profile, change.estimate) != (unit.profile, unit.estimate)
        ]
        if unfit := self._intake.unfit(resized):
            unit = next(unit for unit in resized if unit.uid in unfit)
            raise BadParameter(
                f"{label(unit)} would fit no pilot: {unfit[unit.uid]}. Nothing was changed. {ASK_FOR_LESS}"
            )
        for unit, change in changes:
            self._working_set.touch_unit(unit)
            if unit.assignment is None:
                self._change_now(unit, change)
            else:
                unit.assignment.change = change
                self._recall(unit)

    def _change_now(self, unit: Unit, change: Change) -> None:
        """Queues are keyed by what changes here, so the unit leaves its queue meanwhile."""
        dispatch = self._dispatch
        queue = dispatch.ready[unit.manager] if unit.pilot is None else dispatch.pilot_loads[unit.pilot].queue
        queued, profile = queue.remove(unit), unit.profile
        change.apply_to(unit)
        self._graph.reclassify(unit, profile)
        if queued:
            queue.add(unit)

    def _recall(self, unit: Unit) -> None:
        if unit.assignment is None or not unit.assignment.recalled:
            self._reports.recall(unit, evict=False)


def _change(unit: Unit, draft: Unit, fields: tuple[str, ...]) -> Change:
    """Take only `fields` from the draft, which may have been made before another client's change to other fields."""
    pending = unit.assignment.change if unit.assignment is not None else None
    before = pending or Change(unit.profile, unit.work, unit.priority, unit.estimate)
    own = {name: getattr(draft, name) for name in fields if name in Change.__struct_fields__}
    if needs := {name: getattr(draft.needs, name) for name in fields if name in Profile.__struct_fields__}:
        own["profile"] = encode(replace(profile_of(before.profile), **needs))
    return replace(before, **own)
