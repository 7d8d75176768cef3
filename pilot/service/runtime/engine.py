"""Runs the rules against a store, one step at a time. It has no thread or clock of its own."""

import logging
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.messages import Batch, Heartbeat, Role
from pilot.model.records import Unit
from pilot.model.states import UNFINISHED
from pilot.service.rules.core import Rules
from pilot.service.rules.events import Event
from pilot.service.rules.intake import Submission, submissions_in
from pilot.service.rules.scheduling import SchedulerMaker
from pilot.service.rules.working_set import Step, WorkingSet
from pilot.store.journal import Superseded
from pilot.store.notices import Announcer
from pilot.store.outputs import last_writers
from pilot.store.records import cached_units
from pilot.store.session_store import SessionStore

from .liveness import Liveness
from .twins import Twins

log = logging.getLogger(__name__)
_TRIM_EVERY = 200  # entries
_MAX_LAG = 20_000  # entries that are kept for a slow client, which can also catch up from the records


class Engine:
    """After a DatabaseError, call the same method again. After Superseded, this engine must not be used again."""

    def __init__(
        self,
        store: SessionStore,
        uid: str,
        make_scheduler: SchedulerMaker,
        liveness: Liveness | None = None,
        is_present: Callable[[Heartbeat, bool], bool] = lambda heartbeat, within_lease: within_lease,
        is_local: Callable[[str], bool] = lambda agent: False,
    ) -> None:
        """`is_present` is told whether a client is within its lease, and decides whether it is still attached.

        `is_local` says whether an agent gets wake-ups, and so needs no notices.
        """
        self._store, self._uid, self._make_scheduler = store, uid, make_scheduler
        self._liveness, self._is_present = liveness or Liveness(), is_present
        self._twins = Twins(store, is_present)
        self._announcer = Announcer(store.backend, store.uid, is_local)
        self.rules: Rules | None = None
        self.events: list[Event] = []  # The caller appends events for the next step.
        self.clients: set[str] = set()
        self._unwritten: Step | None = None
        self._answering: list[tuple[str, int]] = []  # batches that the unwritten step answers
        self._answered: set[tuple[str, int]] = set()  # batches that `tidy` may delete
        self._poison: set[tuple[str, int]] = set()  # batches that made the rules raise, and will be refused
        self._stale_heartbeats: list[str] = []
        self._read_by_all = 0  # No agent or client needs entries up to this one.
        self.written = self.mark = self._floor = 0
        self.units_written = 0

    @property
    def unfolded(self) -> int:
        """How many ended units stay in memory until the journal is folded."""
        return 0 if (rules := self.rules) is None else len(rules.working_set.finished)

    def step(
        self, now: float, tick: bool = False, on_written: Callable[[Step], None] = lambda step: None
    ) -> Step | None:
        """Read the inbox, decide, and write the entry. With `tick`, judge liveness and timeouts too.

        `on_written` is called before the entry is confirmed, so it may send wake-ups but must not act on the entry.
        """
        try:
            if self._unwritten is None:
                self._unwritten = self._decide(self.rules or self._load(now), now, tick)
            if (step := self._unwritten) is not None:
                self._store.journal.append(step.entry, step.orders)
                on_written(step)
                self._store.journal.confirm(step.entry.number)
                self._unwritten, self.written = None, step.entry.number
                self.units_written += len(step.entry.units)
                self._announcer.add(step.entry.number, step.orders)
            if tick or (step is not None and step.orders):
                self._announcer.send()
        except DatabaseError:
            self._liveness.start_afresh()
            raise
        self._answered.update(self._answering)
        self._answering = []
        return step

    def _load(self, now: float) -> Rules:
        store, records = self._store, self._store.records
        self.written = self.mark = store.journal.fold()
        if (session := records.session()) is None:
            raise DoesNotExist(f"The Session {store.uid!r} has been deleted.")
        working_set = WorkingSet(
            self._uid, self.mark, now, session, records.managers(), records.pilots(), records.writers()
        )
        units = list(self._unfinished_and_parents())
        self._ensure_alone()  # If another service wrote meanwhile, the records that were read are inconsistent.
        self.rules = Rules(working_set, units, self._make_scheduler)
        self._announcer.begin(self.mark, self.rules.pilots.agents)
        return self.rules

    def _ensure_alone(self) -> None:
        """Raise Superseded if another service has written to the journal."""
        if self._store.journal.read(self.written) != []:
            raise Superseded

    def _unfinished_and_parents(self) -> Iterator[Unit]:
        units = {unit.uid: unit for unit in self._store.records.units(state=[str(state) for state in UNFINISHED])}
        parents = {uid for unit in units.values() for uid, _ in unit.parents if uid not in units}
        yield from self._store.records.units_named(parents)
        yield from units.values()

    def _decide(self, rules: Rules, now: float, tick: bool) -> Step | None:
        # All reading comes first, so that a failure leaves the rules as they were. Events were gathered before
        # the inbox is read, so an agent's last reports count before the news that it is gone.
        heartbeats, twins_ended = None, []
        if tick:
            self._ensure_alone()  # A superseded service with nothing to write would otherwise never find out.
            heartbeats = self._store.records.heartbeats()
            twins_ended = self._twins.look(rules.lifecycle.joined.values(), now)
        batches = self._store.inbox.read(self._answered.copy())
        rules.lifecycle.forget(self.mark)
        if submissions := submissions_in(batches):
            self._load_named(rules, submissions)
        rules.working_set.now = now
        for ended in twins_ended:  # These come before the batches, which may reopen a unit as other work.
            rules.handle_event(ended)
        for batch in batches:
            if not self._apply(rules, batch):
                return None
        rules.working_set.inbox_read_at = now
        for event in self.events:
            rules.handle_event(event)
        self.events = []
        if heartbeats is not None:
            self._liveness.excuse(rules.pilots.excused_agents())
            self._check_liveness(rules, self._liveness.observe(heartbeats, rules.pilots.expected(), now))
        return rules.decide()

    def _load_named(self, rules: Rules, submissions: list[Submission]) -> None:
        """Give the rules the stored units that these requests name, their Done twins, and their paths' writers."""
        file_order = rules.lifecycle.file_order
        paths, folders = file_order.paths_to_load(submissions)
        stored = last_writers(self._store.backend, self._store.uid, paths, folders) if paths else {}
        if uids := rules.units_to_load(submissions) | file_order.set_loaded(stored):
            rules.add_loaded(self._store.records.units_named(uids))
        if keys := rules.keys_to_load(submissions):
            found = cached_units(self._store.backend, keys)
            rules.add_twins(unit for session, unit in found if session == self._store.uid)

    def _apply(self, rules: Rules, batch: Batch) -> bool:
        key = batch.writer, batch.number
        try:
            rules.apply(replace(batch, messages=None) if key in self._poison else batch)
        except Exception:
            # The rules may be half way through a change. Start again from the store, and refuse this batch.
            self.rules, self._answering = None, []
            self._ensure_alone()  # The batch is not at fault if another service has made the rules out of date.
            log.exception("Batch %s of %s cannot be applied", batch.number, batch.writer)
            self._poison.add(key)
            return False
        if batch.number <= rules.cursor(batch.writer):
            self._answering.append(key)
        return True

    def _check_liveness(self, rules: Rules, silent: set[str]) -> None:
        heartbeats, agents = self._liveness.heartbeats, rules.pilots.agents
        clients = {
            uid: heartbeat
            for uid, heartbeat in heartbeats.items()
            if heartbeat.role in (Role.SCRIPT, Role.UNIT) and self._is_present(heartbeat, uid not in silent)
        }
        self.clients = set(clients)
        self._stale_heartbeats = [
            uid for uid in heartbeats if uid in silent and uid not in clients and uid not in agents
        ]
        rules.tick(silent, clients, any(heartbeat.role is Role.SCRIPT for heartbeat in clients.values()))
        positions = [heartbeats[agent].position if agent in heartbeats else 0 for agent in agents]
        positions += [max(heartbeat.position, self.written - _MAX_LAG) for heartbeat in clients.values()]
        # Later entries may hold orders for agents that this service does not know.
        self._read_by_all = min([self.written, *positions])

    def tidy(self, thorough: bool = False, fold: bool = True) -> None:
        """Fold the journal, and delete what is no longer needed. It may run on another thread than `step`."""
        store = self._store
        until = self.written if fold else 0
        while self.mark < until:  # Folding in parts lets the rules drop ended units from memory after each.
            self.mark = store.journal.fold(self.mark + 1)
        if answered := self._answered.copy():
            store.inbox.discard(answered)
            self._answered -= answered
        if dead := self._stale_heartbeats:
            store.records.drop_heartbeats(dead)
            self._stale_heartbeats = []
        floor = min(self._read_by_all, self.mark - 1)
        if floor - self._floor >= (1 if thorough else _TRIM_EVERY):
            store.journal.trim(floor)
            self._floor = floor
