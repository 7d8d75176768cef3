"""The processes of a Session, each as something that takes a turn."""

import contextlib

from pilot.model import messages as m
from pilot.model.errors import DatabaseError
from pilot.model.scheduler import Scheduler
from pilot.model.states import FINAL
from pilot.schedulers.backfilling import Backfilling
from pilot.schedulers.round_robin import RoundRobin
from pilot.service.rules.events import JobGone, JobSeen, Launched, LaunchFailed, LaunchPostponed, Transferred
from pilot.service.runtime.engine import Engine
from pilot.service.runtime.liveness import Liveness
from pilot.service.runtime.spooling import SpoolReader
from pilot.store.journal import Superseded
from pilot.store.notices import decode_notice
from pilot.store.report_batch import ReportBatch
from pilot.store.session_store import SessionStore
from pilot.system import spool_folder

from .indexes import check_indexes
from .machine import Machine, nodes_for
from .oracle import require

SESSION = "session"
LEASE = 10.0
HOSTS = ("n1", "n2", "n3", "n4", "bad")


class Crash(BaseException):
    """The process is killed at this point."""


class Actor:
    def __init__(self, world):
        self.world, self.random, self.uid = world, world.random, world.new_uid(type(self).__name__.lower())
        self.store = SessionStore(_Wire(self), SESSION)
        self.alive, self.busy, self.paused_until = True, False, 0.0
        world.actors.append(self)

    def act(self):
        self.busy = True
        try:
            self.turn()
        except DatabaseError:
            pass
        except Crash:
            self.die()
        self.busy = False

    def die(self):
        self.alive = False

    def disturb(self):
        """It is being paused."""


class _Wire:
    """An actor's way to the store, on which anything can happen before and after each call."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        actor, world = self._actor, self._actor.world

        def call(*arguments, **keywords):
            world.hazard(actor, name, "before")
            result = world.perform(name, *arguments, **keywords)
            world.hazard(actor, name, "after")
            return result

        setattr(self, name, call)
        return call


class MemorySpool(dict):
    """A pilot's spool: the files' bytes by name."""

    def names(self):
        return sorted(self)

    def read(self, name):
        return self.get(name, b"")

    def touch(self, name):
        self[name] = b""

    def remove(self, name):
        self.pop(name, None)


class Writer(Actor):
    """Numbers its batches, has one in flight, and beats."""

    def __init__(self, world, role):
        super().__init__(world)
        self._role, self._beats, self._beaten = role, 0, -LEASE
        self.position = None
        self.sent, self.unsent = [], None

    def heartbeat(self):
        if due := self.world.now - self._beaten >= 1:
            self._beats += 1
            self.store.records.heartbeat(m.Heartbeat(self.uid, self._role, self._beats, "host", 1, self.position))
            self._beaten = self.world.now
        return due

    def send(self):
        if self.sent and self.world.chance(0.02):  # a write that was thought lost lands late
            number = self.random.randrange(len(self.sent))
            self.store.inbox.send(self.uid, number + 1, self.sent[number])
        if self.unsent:
            self.store.inbox.send(self.uid, len(self.sent) + 1, self.unsent)
            self.sent.append(self.unsent)
            self.unsent = None


class Agent(Writer):
    def __init__(self, world, pilot, node):
        super().__init__(world, m.Role.AGENT)
        node.epoch = self.random.choice([0, 0, 600, -600])  # its calendar may be wrong
        self.machine = Machine(
            pilot.uid, pilot.spec, node, world.now, lambda process: world.oracle.started(process, self.machine)
        )
        self._listens = self.random.random() < 0.5
        self._dismissed, self._spool, self._spooled = False, world.spools[pilot.uid], []

    def turn(self):
        if self.machine.node.supervisor + spool_folder.STOP in self._spool:
            self.machine.leave("its agent got SIGTERM", self.world.now)
        try:
            self._exchange()
        except DatabaseError:
            self._keep_reports()
        if self.machine.finished and len(self._spooled) >= bool(self.unsent) and self.position is not None:
            self._exit(0)

    def _keep_reports(self):
        """Write all batches to the spool. The first of `_spooled` is the one in flight."""
        if self.position is None:
            return
        batches = [self.unsent] if self.unsent and not self._spooled else []
        for reports in filter(None, [*batches, self.machine.collect()]):
            self._spooled.append(reports)
            batch = ReportBatch(self.uid, len(self.sent) + len(self._spooled), reports, [])
            self._spool[f"{self.uid}.{batch.number:09d}{spool_folder.BATCH}"] = batch.encoded()
            self.world.oracle.kept(reports)

    def _exit(self, code):
        if self.alive:
            self.alive = False
            self._spool[self.machine.node.supervisor + spool_folder.ENDED] = str(code).encode()
            self.world.oracle.seen["an agent ended with reports in the spool"] += bool(self._spooled)

    def _exchange(self):
        machine, store = self.machine, self.store
        machine.advance(self.world.now)
        if self.position is None:
            self.position = store.journal.folded_through()
        mark = None
        if self.heartbeat() and self._beats % 3 == 0:
            pilots = store.records.pilots(uid=machine.pilot)
            if any(each.state in FINAL or any(n.gone and n.agent == self.uid for n in each.nodes) for each in pilots):
                self._dismissed = True
                machine.leave("it was written off", self.world.now)
            mark = store.journal.folded_through()
        if not self._take_notices() or mark is not None:
            last, orders = store.journal.orders(self.uid, self.position)
            self._take(orders, max(last, mark or 0))
        while self._spooled:
            self.unsent = self._spooled[0]
            self.send()
            del self._spooled[0]
        self.unsent = machine.collect() + self._echo()
        self.send()

    def _take_notices(self):
        """Return whether the journal need not be read. Half of the agents are of an earlier release, and poll."""
        notices, is_whole = self.world.backend.notices.pop(self.uid, []), self._listens
        for notice in map(decode_notice, notices if self._listens else ()):
            if self.world.chance(0.1):
                self.world.note("lost notice", self.uid)
            elif (orders := notice.orders_after(self.position)) is None:
                is_whole = False
            elif orders:
                self.world.oracle.seen["orders from a notice"] += 1
                self._take(orders, notice.number)
        return is_whole

    def _take(self, orders, position):
        self.world.oracle.delivered(self.uid, self.position, position, orders)
        self.position = position
        if orders:
            self.machine.take(orders, self.world.now)
            self.machine.advance(self.world.now)

    def _echo(self):
        """Now and then, an old report once more."""
        if not self.sent or not self.world.chance(0.05):
            return []
        return [report for report in self.random.choice(self.sent) if not isinstance(report, m.Lending)]

    def die(self):
        self._exit(-9)
        self.disturb()
        self.machine.kill(self.world.now)

    def disturb(self):
        self.world.oracle.disturbed.add(self.machine.pilot)


class Moody(Scheduler):
    """A user's scheduler: it binds early, at random, and fails now and then."""

    def __init__(self, world):
        self._world = world

    def schedule(self, units, pilots):
        for unit in units:
            if self._world.chance(0.05):
                raise RuntimeError("out of sorts")
            if fitting := [pilot for pilot in pilots if pilot.fits(unit)]:
                yield unit, self._world.random.choice(fitting)


class Service(Actor):
    """The real engine, with the launcher's and the transfers' threads played out in turn."""

    def __init__(self, world):
        super().__init__(world)
        makers = {"backfilling": Backfilling, "round_robin": RoundRobin, "moody": lambda: Moody(world)}
        self.engine = Engine(
            self.store, self.uid, lambda manager: makers[manager.scheduler](), liveness=Liveness(LEASE)
        )
        self._ticked, self._transfers, self._told, self._pilots = -1.0, [], set(), {}
        self._readers = {}

    def turn(self):
        engine, world = self.engine, self.world
        self._gather()
        now = world.now
        tick = now - self._ticked >= 1
        try:
            step = engine.step(now, tick)
        except Superseded:
            world.oracle.seen["superseded"] += 1
            self.die()
            return
        self._ticked = now if tick else self._ticked
        if step is not None:
            world.oracle.acted(step.entry)
            self._transfers += [(now + self.random.random(), transfer.unit) for transfer in step.transfers]
        require(engine.rules is not None, "the rules raised")
        if step is not None and step.entry.number % 3 == 0:
            check_indexes(engine.rules, world.oracle.seen)
        self._pilots = {uid: (each.pilot, each.pilot.kill) for uid, each in engine.rules.dispatch.pilot_loads.items()}
        if self.random.random() < 0.2:
            engine.tidy(thorough=True)

    def _gather(self):
        world, events = self.world, self.engine.events
        for due, unit in self._transfers:
            if due <= world.now:
                events.append(Transferred(unit.uid, unit.attempt, "no such file" if world.chance(0.1) else None))
        self._transfers = [each for each in self._transfers if each[0] > world.now]
        for uid, (pilot, kill) in self._pilots.items():
            if world.unreachable.get(uid, 0) <= world.now and self.random.random() < 0.5:
                with contextlib.suppress(DatabaseError):
                    events.extend(self._tend(pilot, kill))

    def _tend(self, pilot, kill):
        world, uid = self.world, pilot.uid
        require(uid in world.oracle.pilots, "a pilot was launched before it was in the journal")
        if uid not in world.jobs:
            if kill:
                return [JobGone(uid, "it was never launched")]
            if world.chance(0.05):
                return [LaunchFailed(uid, "sbatch said no")]
            if pilot.rule is not None and world.chance(0.2):
                world.note("refused for now", uid)
                return [LaunchPostponed(uid, "the queue is drained")]
            hosts = self.random.sample(HOSTS if world.stormy else HOSTS[:-1], pilot.spec.nodes or 1)
            world.jobs[uid] = [Agent(world, pilot, node) for node in nodes_for(pilot.spec, hosts)]
            return []
        if uid not in self._told:
            self._told.add(uid)
            return [Launched(uid, f"job.{uid}", "/sandboxes"), JobSeen(uid, True, None)]
        for agent in world.jobs[uid] if kill else ():
            agent.die()
        if uid not in self._readers:
            self._readers[uid] = SpoolReader(world.spools[uid], uid, self.store, self.engine.events.append)
        if not any(agent.alive for agent in world.jobs[uid]):
            self._readers[uid].read()
            return [JobGone(uid, "its job ended")]
        if pilot.node_count > 1:
            self._readers[uid].follow_nodes(node.supervisor for node in pilot.nodes if node.ending and not node.gone)
        return []


class Follower(Actor):
    """Folds the journal and reads it, as a client does when it is asked for its units."""

    position = 0

    def turn(self):
        if self.random.random() < 0.1:
            self.store.journal.fold()
        if self.random.random() < 0.1 and self.store.journal.outline():
            self.world.note("outlined")
            outlined = self.store.journal.outlined_through()
            stored = {each.uid: each.entry for each in (*self.store.records.managers(), *self.store.records.pilots())}
            for entry in self.world.oracle.entries[:outlined]:
                for each in (*entry.managers, *entry.pilots):
                    require(stored.get(each.uid, 0) >= entry.number, "a record is older than the outline says", each)
        if self.random.random() < 0.1:
            entries = self.store.journal.read(self.position)
            if entries is None:
                self.world.oracle.seen["a reader was overtaken by trimming"] += 1
                self.position = self.store.journal.folded_through()
                return
            expected = self.world.oracle.entries[self.position :][: len(entries)]
            require(entries == expected, "a client read entries that are not the journal's")
            self.position += len(entries)


class Client(Writer):
    def __init__(self, world):
        super().__init__(world, m.Role.SCRIPT)
        self.position = 1 << 60  # the Follower reads for it, and may be overtaken

    def turn(self):
        self.heartbeat()
        if not self.unsent and (request := self.world.user.next_request()) is not None:
            self.unsent = [request]
            self.world.oracle.requests[self.uid, len(self.sent) + 1] = request
        self.send()
