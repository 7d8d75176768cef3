"""This process's view of a Session, kept up to date by reading the journal."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from pilot.model import history
from pilot.model.errors import DoesNotExist
from pilot.model.messages import Entry
from pilot.model.records import Blob, Manager, Pilot, Session, Unit, Writer
from pilot.model.states import FINAL, State
from pilot.store.backends.base import Above
from pilot.store.journal import Page
from pilot.store.session_store import SessionStore
from pilot.system import forks

from .callbacks import Callback, CallbackThread
from .condition import Condition
from .health import Health

log = logging.getLogger("pilot")
R = TypeVar("R", Unit, Pilot)


class Observer(Protocol):
    """Is told of every unit in the journal, whether or not it is tracked."""

    def note(self, units: Iterable[Unit], position: int) -> None:
        """These units have changed since the entry `position`. This runs under the mirror's lock."""

    def flush(self) -> None:
        """Act on all that has been noted. A wait calls this before it returns."""


class Hooks:
    """The parts that few tracked records need. They are kept apart so that a million plain ones stay small."""

    __slots__ = ("blobs", "callbacks", "called", "watchers")

    def __init__(self) -> None:
        # Every future has hooks, and empty tuples cost the garbage collector nothing.
        self.callbacks: tuple[tuple[Callback, int], ...] = ()  # Each has been told of the journal up to this entry.
        self.watchers: tuple[Callable[[Any], None], ...] = ()  # They run under the mirror's lock, and must be quick.
        self.called: tuple[tuple[State, float], ...] = ()  # The states that callbacks were called with, and when.
        self.blobs: dict[Blob, bytes | memoryview] = {}  # These were read before the Session was deleted.


class Tracked(Generic[R]):
    """Holds the latest record of one unit or pilot. The mirror replaces the record as the journal moves.

    The members are private because the public handles inherit them. Other modules call `record_of`.
    """

    __slots__ = ("__weakref__", "_hooks", "_record")
    _record: R
    _hooks: Hooks | None


def record_of(tracked: Tracked[R]) -> R:
    return tracked._record


def describe_unsubmitted(count: int, why: str) -> str:
    return f"{count} {'call' if count == 1 else 'calls'} could not be submitted, and will not run: {why}"


U = TypeVar("U", bound=Tracked[Unit], covariant=True)
P = TypeVar("P", bound=Tracked[Pilot], covariant=True)
T = TypeVar("T", bound=Tracked[Any])


class Mirror(Generic[U, P]):
    """Holds every manager and pilot, but only the units that someone refers to.

    `make_unit` and `make_pilot` make the tracked objects, which for a Session are the user's handles.
    """

    def __init__(
        self,
        store: SessionStore,
        writer: str,
        health: Health,
        make_unit: Callable[[Unit], U],
        make_pilot: Callable[[Pilot], P],
    ) -> None:
        self._store, self._make_unit, self._make_pilot = store, make_unit, make_pilot
        self._make_locks()
        forks.reset_in_child(self, Mirror._make_locks)
        self.callbacks = CallbackThread(health, self.notify, self._note_callback)
        self.position, self.moved_at = store.journal.outlined_through(), time.monotonic()
        if (session := store.records.session()) is None:
            raise DoesNotExist(f"The Session {store.uid!r} has been deleted.")
        self.session = session
        self.writer = Writer(writer)
        self.managers: dict[str, Manager] = {manager.uid: manager for manager in store.records.managers()}
        self.pilots: dict[str, P] = {pilot.uid: make_pilot(pilot) for pilot in store.records.pilots()}
        self.units: WeakValueDictionary[str, U] = WeakValueDictionary()
        self._watched: dict[str, Tracked[Any]] = {}  # This keeps them alive for their callbacks and watchers.
        self.state_callbacks: dict[str | None, list[Callback]] = {}  # The key is a manager's uid.
        self.queue_callbacks: dict[str, list[tuple[Callback, Any]]] = {}  # Each is paired with its UnitManager.
        self.observer: Observer | None = None
        self.unanswered: deque[tuple[int, list[Unit]]] = deque()  # The background batches, with their numbers.
        self.unsubmitted: dict[str, tuple[int, str]] = {}  # By manager: how many units never got there, and why.
        self.unawaited_reads = 0  # So many reads in a row have ended no wait and caused no callback.
        self.catch_up()

    def _make_locks(self) -> None:
        self.changed = Condition()  # It guards the mirror's records and hooks.
        self._reading = threading.RLock()  # It is taken before `changed`, and held while the store is read.

    def require_same(self, session: Session | None) -> None:
        """Raise if the Session has been deleted, also if a new one has taken its name since."""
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
                    posted = self.callbacks.posted
                    for entry in entries:
                        self._apply(entry)
                    awaited = self.changed.notify_ready() or posted != self.callbacks.posted
                    self.unawaited_reads = 0 if awaited else self.unawaited_reads + 1
                if entries.is_last:
                    break
            return self.position != before

    def _next_entries(self) -> Page:
        if (entries := self._store.journal.read(self.position)) is not None:
            return entries
        # The entries have been trimmed from the journal. Build one entry from the records that changed since.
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
        if self.observer is not None:
            self.observer.note(entry.units, self.position)
        find, callbacks = self.units.get, self.state_callbacks
        for unit in entry.units:
            if (tracked := find(unit.uid)) is None:
                if unit.manager not in callbacks:
                    continue
                tracked = self.units[unit.uid] = self._make_unit(unit)
            elif (known := tracked._record).work == unit.work and known.name == unit.name:
                # Share what has not changed: with a million handles, these copies would be a third of the memory.
                unit.uid, unit.manager, unit.work, unit.name = known.uid, known.manager, known.work, known.name
                if known.profile == unit.profile:
                    unit.profile = known.profile
                if unit.rank == unit.order:
                    unit.rank = unit.order
                if unit.entry == entry.number:
                    unit.entry = entry.number
            self._update(tracked, unit, entry.number)
        for manager in entry.managers:
            earlier = self.managers.get(manager.uid)
            if earlier is None or manager.entry > earlier.entry:
                self.managers[manager.uid] = manager
                if earlier is not None and earlier.waiting != manager.waiting:
                    for callback, subject in self.queue_callbacks.get(manager.uid, ()):
                        self.callbacks.post(callback, subject, manager.waiting)
        self.position, self.moved_at = entry.number, time.monotonic()
        while self.unanswered and self.unanswered[0][0] <= self.writer.cursor:
            number, units = self.unanswered.popleft()
            refusals = self.writer.refusals
            if refusal := next((each for each in refusals if each.batch == number), None):
                self.fail_unsubmitted(units, refusal.message)
            elif refusals and refusals[0].batch > number:
                # The journal keeps only the latest refusals, so this batch's may have been displaced.
                self.fail_unsubmitted([unit for unit in units if unit.uid in self.units], refusals[0].message)

    def _update(self, tracked: Tracked[Any], record: Unit | Pilot, number: int) -> None:
        if record.entry >= tracked._record.entry:
            tracked._record = record
        shared, hooks = self.state_callbacks.get(record.manager), tracked._hooks
        if shared or (hooks is not None and hooks.callbacks):
            for state, _, entry in history.steps(record.history, self.position):
                if entry <= number:  # A record that was read from the store can be ahead of the journal.
                    for callback in shared or ():
                        self.callbacks.post(callback, tracked, state)
                    for callback, since in hooks.callbacks if hooks is not None else ():
                        if entry > since:
                            self.callbacks.post(callback, tracked, state)
        if hooks is not None:
            for watcher in hooks.watchers:
                watcher(tracked)
            if tracked._record.state in FINAL and tracked._record.entry <= number:
                self._watched.pop(record.uid, None)

    def adopt(self, units: Iterable[Unit]) -> list[U]:
        """Start to track these records, which are either new or come from `load`."""
        with self.changed:
            known, adopted = self.units, []
            for unit in units:
                if (tracked := known.get(unit.uid)) is None:
                    tracked = known[unit.uid] = self._make_unit(unit)
                elif unit.entry > tracked._record.entry:
                    tracked._record = unit
                adopted.append(tracked)
            return adopted

    def load(self, read: Callable[[], Iterable[Unit]]) -> list[U]:
        """Track the records that `read` gives. The journal is not read meanwhile, so no change to them is missed."""
        with self._reading:
            self.fold()
            return self.adopt(list(read()))

    def withdraw(self, units: Iterable[Tracked[Unit]], reason: str, state: State = State.CANCELED) -> None:
        """End in this state those of these units that never reached the journal, and stop tracking them."""
        with self.changed:
            for unit in units:
                if not unit._record.entry:
                    self.units.pop(unit._record.uid, None)
                    unit._record = replace(unit._record, state=state, reason=reason)
                    for watcher in self.hooks(unit).watchers:
                        watcher(unit)
            self.changed.notify_all()

    def fail_unsubmitted(self, drafts: list[Unit], why: str) -> None:
        """End as Failed the units of a background batch that was refused or could not be sent."""
        with self.changed:
            tracked = [self.units.get(draft.uid) for draft in drafts]
            lost = [
                draft for draft, unit in zip(drafts, tracked, strict=True) if unit is None or not unit._record.entry
            ]
            for manager, count in Counter(draft.manager for draft in lost).items():
                self.unsubmitted[manager] = count + self.unsubmitted.get(manager, (0, ""))[0], why
            self.withdraw(filter(None, tracked), f"it could not be submitted: {why}", State.FAILED)
        if lost:
            log.error("%s", describe_unsubmitted(len(lost), why))

    def hooks(self, tracked: Tracked[Any]) -> Hooks:
        """Return its hooks, which are made on first use."""
        with self.changed:
            if tracked._hooks is None:
                tracked._hooks = Hooks()
            return tracked._hooks

    def add_callback(self, tracked: Tracked[Any], callback: Callback) -> None:
        """Have the callback thread call `callback` with the present state, and then with each new one."""
        with self.changed:
            self._keep(tracked).callbacks += ((callback, tracked._record.entry),)
            self.callbacks.post(callback, tracked, tracked._record.state)

    def watch(self, tracked: T, watcher: Callable[[T], None]) -> None:
        """Call `watcher` now and on every change, under the mirror's lock."""
        with self.changed:
            self._keep(tracked).watchers += (watcher,)
            watcher(tracked)

    def unwatch(self, tracked: T, watcher: Callable[[T], None]) -> None:
        with self.changed:
            if (hooks := tracked._hooks) is not None and watcher in hooks.watchers:
                place = hooks.watchers.index(watcher)
                hooks.watchers = hooks.watchers[:place] + hooks.watchers[place + 1 :]

    def _keep(self, tracked: Tracked[Any]) -> Hooks:
        """Keep it alive until it is final, and return its hooks."""
        if tracked._record.state not in FINAL:
            self._watched[tracked._record.uid] = tracked
        return self.hooks(tracked)

    def _note_callback(self, subject: object, value: Any) -> None:
        if isinstance(subject, Tracked):  # Managers keep no history of their callbacks.
            hooks = self.hooks(subject)
            if not hooks.called or hooks.called[-1][0] != value:
                hooks.called += ((value, time.time()),)

    def flush_observer(self, entry: int = 0) -> None:
        """Let the observer act on all changes up to now, and at least on those up to the journal entry `entry`."""
        if self.observer is not None:
            with self.changed:  # Without the lock, a unit may be seen as final while its entry is still being applied.
                behind = self.position < entry
            if behind:
                self.catch_up()
            self.observer.flush()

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
