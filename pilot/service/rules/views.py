"""The read-only views that schedulers get. `pilot.model.scheduler` says what each member means."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from pilot.model.booking import DEVICE, PARTS
from pilot.model.records import Blob, Unit
from pilot.model.scheduler import NarrowingUnits
from pilot.model.states import State

from .node_index import free_cores, free_memory, free_shares
from .pilot_load import PilotLoad
from .queue import UnitQueue
from .working_set import WorkingSet

# The service gets at the objects behind the views with these. The attributes are private to keep plug-ins off them.
unit_behind: Callable[["UnitView"], Unit] = attrgetter("_unit")
load_behind: Callable[["PilotView"], PilotLoad] = attrgetter("_pilot_load")


def _field(path: str) -> Any:
    return property(attrgetter(path))


class UnitView:
    __slots__ = ("_unit", "_working_set")

    def __init__(self, unit: Unit, working_set: WorkingSet) -> None:
        self._unit, self._working_set = unit, working_set

    uid = _field("_unit.uid")
    name = _field("_unit.name")
    priority = _field("_unit.priority")
    estimate = _field("_unit.estimate")
    kind = _field("_unit.profile")
    cores = _field("_unit.needs.cores")
    memory = _field("_unit.needs.memory")
    gpus = _field("_unit.needs.gpus")
    gpu_slots = _field("_unit.needs.gpu_slots")
    gpu_memory = _field("_unit.needs.gpu_memory")
    tags = _field("_unit.needs.tags")

    @property
    def metadata(self) -> Any:
        return json.loads(self._unit.metadata) if self._unit.metadata else {}

    @property
    def parent_pilots(self) -> tuple[str, ...]:
        held: Counter[str] = Counter()
        for uid, _ in self._unit.parents:
            parent = self._working_set.units[uid]
            if parent.pilot is not None:
                result = parent.outcome and (parent.outcome.result_file or parent.outcome.result)
                held[parent.pilot] += result.size if isinstance(result, Blob) else 1
        return tuple(pilot for pilot, _ in held.most_common())

    def __repr__(self) -> str:
        return f"<unit {self.uid}>"


class PilotView:
    __slots__ = ("_pilot_load", "_working_set")

    def __init__(self, pilot_load: PilotLoad, working_set: WorkingSet) -> None:
        self._pilot_load, self._working_set = pilot_load, working_set

    uid = _field("_pilot_load.pilot.uid")
    name = _field("_pilot_load.pilot.spec.name")
    state = _field("_pilot_load.pilot.state")
    tags = _field("_pilot_load.pilot.spec.tags")

    @property
    def cores(self) -> int:
        return self._pilot_load.cores or self._pilot_load.pilot.spec.cores or 0

    @property
    def memory(self) -> int:
        return self._pilot_load.memory or self._pilot_load.pilot.spec.memory or 0

    @property
    def gpus(self) -> int:
        if self.state is State.ACTIVE:
            return self._pilot_load.gpus
        asked = self._pilot_load.pilot.spec.gpus
        return len(asked) if isinstance(asked, tuple) else asked or 0

    @property
    def free_cores(self) -> float:
        return self._pilot_load.index.total(free_cores) / PARTS

    @property
    def free_memory(self) -> int:
        return self._pilot_load.index.total(free_memory)

    @property
    def free_gpus(self) -> float:
        return round(self._pilot_load.index.total(free_shares) / DEVICE, 4)

    @property
    def load(self) -> int:
        return len(self._pilot_load.bound)

    @property
    def time_left(self) -> float | None:
        return self._pilot_load.time_left(self._working_set.now)

    def fits(self, unit: Any) -> bool:
        return self._pilot_load.fits(unit._unit, self._working_set.now)

    def has_room(self, unit: Any) -> bool:
        pilot_load, record, now = self._pilot_load, unit._unit, self._working_set.now
        if not pilot_load.node_loads or not pilot_load.fits(record, now):
            return False
        # Slots are not booked during a transfer, so this limit keeps one pilot from staging for the whole queue.
        if pilot_load.inbound and record.needs.stages_in and len(pilot_load.inbound) * (unit.cores or 1) >= self.cores:
            return False
        return pilot_load.free_places(record, now) is not None

    def can_queue(self, unit: Any) -> bool:
        pilot_load, record, now = self._pilot_load, unit._unit, self._working_set.now
        return (
            not record.needs.stages_in
            and pilot_load.queue_place(record, now) is not None
            and pilot_load.fits(record, now)
        )

    def can_hold(self, unit: Any) -> bool:
        return self._pilot_load.can_hold(unit._unit, self._working_set.now)

    def free_in(self, unit: Any) -> float:
        if not self._pilot_load.node_loads or not self._pilot_load.suits(unit._unit):
            return math.inf
        when = max(node_load.forecast(demand)[0] for node_load, demand in self._pilot_load.soonest(unit._unit))
        return 0.0 if when == -math.inf else max(1e-3, when - self._working_set.now)

    def __repr__(self) -> str:
        return f"<pilot {self.uid}>"


class WaitingUnits(NarrowingUnits):
    def __init__(self, queue: UnitQueue, working_set: WorkingSet, pilots: list[PilotView]) -> None:
        self._queue, self._working_set, self._pilots = queue, working_set, pilots

    def __iter__(self) -> Iterator[UnitView]:
        for unit in self._queue.walk():
            if unit.estimate and self._is_too_long(unit):
                # Many such units would otherwise hide a shorter one of their kind from every walk.
                self._queue.shelve(unit)
            else:
                yield UnitView(unit, self._working_set)

    def _is_too_long(self, unit: Unit) -> bool:
        suits = False
        for pilot in self._pilots:
            if pilot._pilot_load.fits(unit, self._working_set.now):
                return False
            suits = suits or pilot._pilot_load.suits(unit)
        return suits

    def __len__(self) -> int:
        return len(self._queue)

    def __contains__(self, unit: Any) -> bool:
        return unit._unit in self._queue

    def skip_like(self, unit: Any, after: int = 0) -> None:
        self._queue.skip_like(unit._unit, after)

    def skip_too_large(self, unit: Any, for_now: bool) -> None:
        if self._queue.has_other_sizes(record := unit._unit):
            now = self._working_set.now if for_now else None
            self._queue.skip_above(record, max(pilot._pilot_load.memory_for(record, now) for pilot in self._pilots))
