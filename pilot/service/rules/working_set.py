"""The records that the service holds in memory, and what has changed in them since the last journal entry."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pilot.model import history
from pilot.model.errors import DoesNotExist
from pilot.model.messages import Entry, Order
from pilot.model.records import Blob, Manager, Pilot, Session, Unit, Writer
from pilot.model.states import FINAL, POSITION, State
from pilot.model.transitions import PILOT_TRANSITIONS, UNIT_TRANSITIONS, IllegalTransition
from pilot.model.work import sandbox_path

from .events import Transfer

# Python 3.11 takes as long to look up an enum's member as to call a function, and every unit passes these states.
_SCHEDULING, _UNSCHEDULED = State.SCHEDULING, State.UNSCHEDULED


class Step(NamedTuple):
    """What the rules decided. Nothing may act on it before the entry is in the journal."""

    entry: Entry
    orders: dict[str, list[Order]]
    transfers: list[Transfer]


class WorkingSet:
    def __init__(
        self,
        author: str,
        last_entry: int,
        now: float,
        session: Session,
        managers: Iterable[Manager] = (),
        pilots: Iterable[Pilot] = (),
        writers: Iterable[Writer] = (),
    ) -> None:
        self.now = now
        self.inbox_read_at = 0.0  # A batch that is new in the inbox was sent after this time.
        self.session = session
        self.managers = {manager.uid: manager for manager in managers}
        self.pilots = {pilot.uid: pilot for pilot in pilots}
        self.writers = {writer.uid: writer for writer in writers}
        self.units: dict[str, Unit] = {}  # unfinished units, their parents, and ended units that are not yet folded
        # Each of these units may be dropped from memory once the entry with that number is folded.
        self.finished: deque[tuple[int, str]] = deque()
        self.pilots_changed_at = last_entry + 1  # the latest entry that has changed a pilot's record
        self.lending = 0  # the sum of the managers' `lending`
        self._begin(Entry(last_entry + 1, author))

    def _begin(self, entry: Entry) -> None:
        self.number = entry.number
        self.step = Step(entry, {}, [])
        self._changed_units: dict[str, Unit] = {}

    def flush(self) -> Step | None:
        """Return what has changed, if anything, and start the next entry."""
        step, entry = self.step, self.step.entry
        entry.units += self._changed_units.values()
        for unit in entry.units:
            if unit.state is _SCHEDULING:
                self.move(unit, _UNSCHEDULED)
        if not (entry.units or entry.pilots or entry.managers or entry.writers or entry.session or step.orders):
            return None
        self._begin(Entry(entry.number + 1, entry.author))
        return step

    def touch(self, record: Manager | Pilot | Session | Writer) -> None:
        """Mark a record as changed, so that it is written with the current entry."""
        if record.entry == self.number:
            return
        record.entry, entry = self.number, self.step.entry
        if isinstance(record, Manager):
            entry.managers.append(record)
        elif isinstance(record, Pilot):
            entry.pilots.append(record)
            self.pilots_changed_at = self.number
        elif isinstance(record, Writer):
            entry.writers.append(record)
        else:
            entry.session = record

    def touch_unit(self, unit: Unit) -> None:
        unit.entry = self.number
        self._changed_units[unit.uid] = unit

    def serials(self, count: int) -> range:
        """Hand out the next values for the `order` field of new records."""
        self.touch(self.session)
        self.session.serial += count
        return range(self.session.serial - count + 1, self.session.serial + 1)

    def manager(self, uid: str) -> Manager:
        if uid not in self.managers:
            raise DoesNotExist(f"The Session {self.session.uid!r} has no manager {uid!r}.")
        return self.managers[uid]

    def pilot(self, uid: str) -> Pilot:
        if uid not in self.pilots:
            raise DoesNotExist(
                f"The Session {self.session.uid!r} has no pilot {uid!r}. Pilots serve their own Session."
            )
        return self.pilots[uid]

    def enter(self, unit: Unit, instead_of: Unit | None = None) -> None:
        """Add a new unit, or one that reopens the final unit `instead_of`."""
        old = None if instead_of is None else instead_of.state
        if _SCHEDULING not in UNIT_TRANSITIONS[old]:
            raise IllegalTransition(instead_of or unit, old, State.SCHEDULING)
        if instead_of is not None:
            self._count(instead_of, -1)
        unit.state = _SCHEDULING
        unit.history = history.extended(unit.history, unit.state, self.now, self.number)
        self.units[unit.uid] = unit
        self._count(unit, 1).waiting += 1
        self.touch_unit(unit)

    def move(self, unit: Unit, state: State, time: float | None = None) -> None:
        """Change a unit's state at `time`, which is now by default, or raise IllegalTransition and change nothing."""
        if state not in UNIT_TRANSITIONS[unit.state]:
            raise IllegalTransition(unit, unit.state, state)
        manager = self._count(unit, -1)
        manager.counts[state] = manager.counts.get(state, 0) + 1
        unit.state = state
        unit.history = history.extended(unit.history, state, self.now if time is None else time, self.number)
        if state in FINAL:
            manager.waiting -= unit.pilot is None
            self.finished.append((self.number, unit.uid))
        unit.entry = self.number
        self._changed_units[unit.uid] = unit

    def advance(self, unit: Unit, state: State) -> None:
        """Move a unit forward to `state`, unless it is there already or beyond it."""
        if POSITION[unit.state] < POSITION[state]:
            self.move(unit, state)

    def set_pilot(self, unit: Unit, pilot: str | None) -> None:
        manager = self.managers[unit.manager]
        if unit.uid not in manager.replicas:
            manager.waiting += (pilot is None) - (unit.pilot is None)
        unit.pilot = pilot
        if manager.entry != self.number:
            self.touch(manager)
        self.touch_unit(unit)

    def count_lending(self, unit: Unit, change: int) -> Manager:
        manager = self.managers[unit.manager]
        if unit.uid not in manager.replicas:
            manager.lending += change
            self.lending += change
        return manager

    def _count(self, unit: Unit, change: int) -> Manager:
        manager = self.managers[unit.manager]
        if count := manager.counts.get(unit.state, 0) + change:
            manager.counts[unit.state] = count
        else:
            del manager.counts[unit.state]
        if manager.entry != self.number:
            self.touch(manager)
        return manager

    def move_pilot(self, pilot: Pilot, state: State) -> None:
        """Change a pilot's state, or raise IllegalTransition and change nothing. A pilot without a history is new."""
        old = pilot.state if pilot.history else None
        if state not in PILOT_TRANSITIONS[old]:
            raise IllegalTransition(pilot, old, state)
        pilot.state = state
        pilot.history = history.extended(pilot.history, state, self.now, self.number)
        self.touch(pilot)

    def send(self, agent: str, order: Order) -> None:
        self.step.orders.setdefault(agent, []).append(order)

    def discard(self, value: object) -> None:
        """Have the value's blob, if it has one, deleted when the current entry is folded."""
        if isinstance(value, Blob):
            self.step.entry.garbage.append(value)

    def sandbox(self, unit: Unit) -> str:
        root = self.pilots[unit.pilot].root if unit.pilot is not None else None
        return unit.sandbox or (sandbox_path(root, unit.uid, unit.order) if root else "")
