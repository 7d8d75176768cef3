"""This process's view of a Session, kept up to date by following the journal."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from pilot.model import history
from pilot.model.errors import DoesNotExist
from pilot.model.messages import Entry
from pilot.model.records import Manager, Pilot, Session, Unit, Writer
from pilot.model.states import FINAL, State
from pilot.store.backends.base import Above
from pilot.store.journal import Page
from pilot.store.session_store import SessionStore

from .callbacks import Callback, CallbackThread

if TYPE_CHECKING:
    from pilot.client.api.handles import ComputePilot, ComputeUnit, Handle


class Mirror:
    """It holds every manager and pilot, but only the units to which someone has a handle."""

    def __init__(
        self,
        store: SessionStore,
        writer: str,
        make_unit: Callable[[Unit], "ComputeUnit"],
        make_pilot: Callable[[Pilot], "ComputePilot"],
    ) -> None:
        self._store, self._make_unit, self._make_pilot = store, make_unit, make_pilot
        self.changed = threading.Condition(threading.RLock())  # its lock guards all that follows
        self._reading = threading.RLock()  # taken first, and held across reads of the store
        self.callbacks = CallbackThread(self.notify)
        self.position, self.moved_at = store.journal.folded_through(), time.monotonic()
        if (session := store.records.session()) is None:
            raise DoesNotExist(f"The Session {store.uid!r} has been deleted.")
        self.session = session
        self.writer = Writer(writer)
        self.managers: dict[str, Manager] = {manager.uid: manager for manager in store.records.managers()}
        self.pilots: dict[str, ComputePilot] = {pilot.uid: make_pilot(pilot) for pilot in store.records.pilots()}
        self.units: WeakValueDictionary[str, ComputeUnit] = WeakValueDictionary()
        self.watched: dict[str, Handle[Any]] = {}  # kept alive for their callbacks
        self.state_callbacks: dict[str | None, list[Callback]] = {}  # by manager
        self.queue_callbacks: dict[str, list[tuple[Callback, Any]]] = {}  # each with its UnitManager
        self.catch_up()

    def require_same(self, session: Session | None) -> None:
        """A deleted Session's name may since have been given to a new one."""
        if session is None or session.created != self.session.created:
            raise DoesNotExist(f"The Session {self._store.uid!r} has been deleted.")

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def catch_up(self) -> bool:
        """Read the journal to its end, and say whether there was anything."""
        with self._reading:
            before = self.position
            while (entries := self._next_entries()) != []:
                with self.changed:
                    for entry in entries:
                        self._apply(entry)
                    self.changed.notify_all()
                if entries.is_last:
                    break
            return self.position != before

    def _next_entries(self) -> Page:
        if (entries := self._store.journal.read(self.position)) is not None:
            return entries
        # Trimmed away. The records' histories tell the same, as one entry.
        records, mark = self._store.records, self._store.journal.folded_through()
        units = list(records.units(version=Above(self.position)))
        writers = records.writers(uid=self.writer.uid)
        caught_up = Entry(mark, "", records.session(), records.managers(), records.pilots(), units, writers)
        page = Page([caught_up])
        page.is_last = False
        return page

    def _apply(self, entry: Entry) -> None:
        if entry.session is not None and entry.session.entry >= self.session.entry:
            self.require_same(entry.session)
            self.session = entry.session
        for writer in entry.writers:
            if writer.uid == self.writer.uid and writer.entry >= self.writer.entry:
                self.writer = writer
        for pilot in entry.pilots:
            if pilot.uid not in self.pilots:
                self.pilots[pilot.uid] = self._make_pilot(pilot)
            self._update(self.pilots[pilot.uid], pilot, entry.number)
        handle_of, callbacks = self.units.get, self.state_callbacks
        for unit in entry.units:
            if (handle := handle_of(unit.uid)) is None:
                if unit.manager not in callbacks:
                    continue
                handle = self.units[unit.uid] = self._make_unit(unit)
            elif (known := handle._record).work == unit.work and known.name == unit.name:
                # Share what has not changed: with a million handles, these copies would be a third of the memory.
                unit.uid, unit.manager, unit.work, unit.name = known.uid, known.manager, known.work, known.name
                if known.profile == unit.profile:
                    unit.profile = known.profile
                if unit.rank == unit.order:
                    unit.rank = unit.order
                if unit.entry == entry.number:
                    unit.entry = entry.number
            self._update(handle, unit, entry.number)
        for manager in entry.managers:
            earlier = self.managers.get(manager.uid)
            if earlier is None or manager.entry > earlier.entry:
                self.managers[manager.uid] = manager
                if earlier is not None and earlier.waiting != manager.waiting:
                    for callback, subject in self.queue_callbacks.get(manager.uid, ()):
                        self.callbacks.post(callback, subject, manager.waiting)
        self.position, self.moved_at = entry.number, time.monotonic()

    def _update(self, handle: "Handle[Any]", record: Unit | Pilot, number: int) -> None:
        if record.entry >= handle._record.entry:
            handle._record = record
        shared, hooks = self.state_callbacks.get(record.manager), handle._hooks
        if shared or (hooks is not None and hooks.callbacks):
            for state, _, entry in history.steps(record.history, self.position):
                if entry <= number:  # a record read in place of the journal may be ahead of it
                    for callback in shared or ():
                        self.callbacks.post(callback, handle, state)
                    for callback, since in hooks.callbacks if hooks is not None else ():
                        if entry > since:
                            self.callbacks.post(callback, handle, state)
        if hooks is not None:
            for watcher in tuple(hooks.watchers):
                watcher(handle)
            if handle._record.state in FINAL and handle._record.entry <= number:
                self.watched.pop(record.uid, None)

    def adopt(self, units: Iterable[Unit]) -> list["ComputeUnit"]:
        """Handles for these records, which are either new or come from `load`."""
        with self.changed:
            known, handles = self.units, []
            for unit in units:
                if (handle := known.get(unit.uid)) is None:
                    handle = known[unit.uid] = self._make_unit(unit)
                elif unit.entry > handle._record.entry:
                    handle._record = unit
                handles.append(handle)
            return handles

    def load(self, read: Callable[[], Iterable[Unit]]) -> list["ComputeUnit"]:
        """Handles for the records that `read` gives. No entry can slip by between the reading and the handles."""
        with self._reading:
            self.fold()
            return self.adopt(list(read()))

    def fold(self) -> None:
        """Make the records at least as new as the journal is now."""
        self.catch_up()
        self._store.journal.fold(self.position)

    def pilot_records(self) -> Iterator[Pilot]:
        return (pilot._record for pilot in list(self.pilots.values()))

    def manager_records(self) -> list[Manager]:
        """The user's managers, oldest first."""
        return sorted((each for each in list(self.managers.values()) if not each.hidden), key=lambda each: each.order)

    def unit_counts(self) -> Counter[State]:
        return sum((Counter(manager.counts) for manager in self.manager_records()), Counter())
