"""What a Session has left to do, and since when it has had nothing."""

import heapq

from pilot.model.phrases import Wording
from pilot.model.records import Session, Unit
from pilot.model.states import FINAL, UNIT_STATES
from pilot.service.rules.queue import queue_key
from pilot.store.backends.base import Above
from pilot.store.session_store import SessionStore

from .rows import UnitRow, unit_rows
from .status import attached_scripts


class QueueRow(UnitRow):
    """An unfinished unit."""

    session: str
    priority: int


def queue_rows(store: SessionStore, limit: int | None, wording: Wording) -> list[QueueRow]:
    """Running units by their start, and then waiting ones in the order in which the scheduler sees them."""
    keys: dict[str, int] = {}

    def position(unit: Unit) -> tuple[bool, float, int]:
        """This is called for the oldest unit first, so that a child can be put after its waiting parents."""
        if not unit.is_waiting:
            return False, unit.start_time or 0.0, unit.order
        keys[unit.uid] = max([queue_key(unit), *(keys[uid] for uid, _ in unit.parents if uid in keys)])
        return True, keys[unit.uid], unit.order

    shown = {manager.uid for manager in store.records.managers() if not manager.hidden}
    found = store.records.units(state=[str(state) for state in UNIT_STATES if state not in FINAL])
    units = (unit for unit in found if unit.manager in shown)
    first = sorted(units, key=position) if limit is None else heapq.nsmallest(limit, units, key=position)
    return [
        {"session": store.uid, **row, "priority": unit.priority}
        for unit, row in zip(first, unit_rows(store, first, wording), strict=True)
    ]


def finish_time(store: SessionStore, session: Session) -> float | None:
    if any(manager.unfinished or manager.replicas for manager in store.records.managers()):
        return None
    if not session.closed and attached_scripts(store):
        return None
    last = store.records.unit_page({"stopped": Above(0)}, order="stopped", descending=True, limit=1)
    return (last and last[0].stop_time) or session.created
