"""The read-only views that schedulers get. `pilot.model.scheduler` says what each member means."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from pilot.model.booking import DEVICE, PARTS
from pilot.model.records import Blob, Unit
from pilot.model.states import State

from .ledger import Ledger
from .pilot_load import PilotLoad
from .queue import UnitQueue


def _field(path: str) -> Any:
    return property(attrgetter(path))


class UnitView:
    __slots__ = ("_ledger", "_unit")

    def __init__(self, unit: Unit, ledger: Ledger) -> None:
        self._unit, self._ledger = unit, ledger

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
            parent = self._ledger.units[uid]
            if parent.pilot is not None:
                result = parent.outcome.result if parent.outcome else None
                held[parent.pilot] += result.size if isinstance(result, Blob) else 1
        return tuple(pilot for pilot, _ in held.most_common())

    def __repr__(self) -> str:
        return f"<unit {self.uid}>"


class PilotView:
    __slots__ = ("_ledger", "_site")

    def __init__(self, site: PilotLoad, ledger: Ledger) -> None:
        self._site, self._ledger = site, ledger

    uid = _field("_site.pilot.uid")
    name = _field("_site.pilot.spec.name")
    state = _field("_site.pilot.state")
    tags = _field("_site.pilot.spec.tags")

    @property
    def cores(self) -> int:
        return sum(room.node.cores for room in self._site.rooms) or self._site.pilot.spec.cores or 0

    @property
    def memory(self) -> int:
        return sum(room.node.memory for room in self._site.rooms) or self._site.pilot.spec.memory or 0

    @property
    def gpus(self) -> int:
        if self.state is State.ACTIVE:
            return sum(len(room.node.gpus) for room in self._site.rooms)
        asked = self._site.pilot.spec.gpus
        return len(asked) if isinstance(asked, tuple) else asked or 0

    @property
    def free_cores(self) -> float:
        return sum(max(0, room.books.cores) for room in self._site.rooms) / PARTS

    @property
    def free_memory(self) -> int:
        return sum(max(0, room.books.memory) for room in self._site.rooms)

    @property
    def free_gpus(self) -> float:
        return round(sum(max(0, share) for room in self._site.rooms for share in room.books.shares) / DEVICE, 4)

    @property
    def load(self) -> int:
        return len(self._site.bound)

    @property
    def time_left(self) -> float | None:
        return self._site.time_left(self._ledger.now)

    def fits(self, unit: Any) -> bool:
        return self._site.fits(unit._unit, self._ledger.now)

    def has_room(self, unit: Any) -> bool:
        site, record, now = self._site, unit._unit, self._ledger.now
        if not site.rooms or not site.fits(record, now):
            return False
        # Slots are not booked during a transfer, so this is what keeps one pilot from staging for the whole queue.
        if site.inbound and record.needs.stages_in and len(site.inbound) * (unit.cores or 1) >= self.cores:
            return False
        return site.free_places(record, now) is not None

    def can_queue(self, unit: Any) -> bool:
        site, record, now = self._site, unit._unit, self._ledger.now
        return not record.needs.stages_in and site.queue_place(record, now) is not None and site.fits(record, now)

    def can_hold(self, unit: Any) -> bool:
        return self._site.can_hold(unit._unit, self._ledger.now)

    def free_in(self, unit: Any) -> float:
        if not self._site.rooms or not self._site.suits(unit._unit):
            return math.inf
        when = max(room.forecast(demand)[0] for room, demand in self._site.soonest(unit._unit))
        return 0.0 if when == -math.inf else max(1e-3, when - self._ledger.now)

    def __repr__(self) -> str:
        return f"<pilot {self.uid}>"


class WaitingUnits:
    def __init__(self, queue: UnitQueue, ledger: Ledger, pilots: list[PilotView]) -> None:
        self._queue, self._ledger, self._pilots = queue, ledger, pilots

    def __iter__(self) -> Iterator[UnitView]:
        for unit in self._queue.walk():
            if unit.estimate and self._is_too_long(unit):
                self._queue.shelve(unit)  # or many such would hide a briefer one of their kind from every walk
            else:
                yield UnitView(unit, self._ledger)

    def _is_too_long(self, unit: Unit) -> bool:
        suits = False
        for pilot in self._pilots:
            if pilot._site.fits(unit, self._ledger.now):
                return False
            suits = suits or pilot._site.suits(unit)
        return suits

    def __len__(self) -> int:
        return len(self._queue)

    def skip_like(self, unit: Any, after: int = 0) -> None:
        self._queue.skip_like(unit._unit, after)
