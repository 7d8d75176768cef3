"""One seeded run: a storm of requests and faults, then calm, in which everything has to come to rest."""

import hashlib
from collections import Counter, defaultdict
from random import Random
from unittest import mock

from pilot.model import messages as m
from pilot.model.errors import DatabaseError
from pilot.model.reasons import why_stalled
from pilot.model.records import Session
from pilot.model.states import FINAL
from pilot.service.rules.pilots import KILL_GRACE, START_GRACE
from pilot.store import journal
from pilot.store.session_store import SessionStore

from .actors import LEASE, SESSION, Agent, Client, Crash, Follower, MemorySpool, Service
from .memory import MemoryBackend
from .oracle import Oracle, Violation, require
from .user import User

# The chance of each fault at a store call. A call that writes is this much more likely to meet one.
_RATES = {"crash": 0.0004, "error": 0.004, "pause": 0.0004}
_WRITES = {"append": 8, "announce": 6, "send": 3, "put": 3, "discard": 6, "trim": 6, "delete": 40, "journal": 3}


class World:
    def __init__(self, seed, whims=25, stormy=True, crash_at=None, verbose=False):
        """`crash_at` kills the service at one point: the points before and after its store calls are counted."""
        self.random, self.oracle, self.backend = Random(seed), Oracle(), MemoryBackend()
        self.now, self.actors, self.jobs, self.unreachable = 1000.0, [], {}, {}
        self.stormy, self.points, self._crash_at, self._verbose = stormy, 0, crash_at, verbose
        self._serials, self._outage_until, self._pausing = Counter(), 0.0, 0
        self.spools = defaultdict(MemorySpool)  # by pilot
        self._digest = hashlib.sha256()
        self._rates = {fault: rate * self.random.choice([0, 1, 1, 3]) for fault, rate in _RATES.items()}
        self._store = SessionStore(self.backend, SESSION)
        self._store.records.create(Session(SESSION, self.now, "host", "/home"))
        self.user = User(self)
        self.user.whims = whims

    def new_uid(self, kind):
        self._serials[kind] += 1
        return f"{kind}.{self._serials[kind]}"

    def chance(self, probability):
        """Whether a mishap happens. None does once the storm is over."""
        return self.stormy and self.random.random() < probability

    def note(self, event, *details):
        self.oracle.seen[event] += 1
        if self._verbose:
            print(f"{self.now:9.3f} {event}", *details)

    @mock.patch.object(journal, "_QUICK_FOLD", 2000)
    def run(self):
        """Raises Violation, or returns a digest of the journal."""
        self._until(lambda: not self.user.whims, "the user is never served")
        self._pass(self.random.uniform(0, 8))
        self.stormy = False
        self._until(self._answered, "requests are left unanswered")
        self._check_stall()
        self.user.make_room()
        self._until(lambda: self._answered() and not self._unfinished(), "units hang")
        self.user.agenda.append(m.Close())
        self._until(self._at_rest, "pilots or agents stay")
        self._check_store()
        return self._digest.hexdigest()

    def perform(self, name, *arguments, **keywords):
        result = getattr(self.backend, name)(*arguments, **keywords)
        if name == "append" and result and arguments[1] == len(self.oracle.entries) + 1:
            self._digest.update(arguments[2])
            self.oracle.written(*arguments[2:])
            if self._verbose:
                entry = self.oracle.entries[-1]
                changes = [f"{each.uid}:{each.state}" for each in (*entry.pilots, *entry.units)]
                self.note(f"entry {entry.number}", entry.author, *changes)
        elif name == "append" and result:
            self.note("a service wrote below the floor")
        elif name == "put" and arguments[0] in ("units", "marks") and arguments[2]:
            versions = {uid: row["version"] for (_, uid), row in self.backend.tables["units"].items()}
            self.oracle.folded(self._store.journal.folded_through(), versions)
        return result

    def hazard(self, actor, call, moment):
        if self._crash_at is not None and isinstance(actor, Service):
            self.points += 1
            if self.points == self._crash_at:
                self.note("aimed crash", call)
                raise Crash
        if self.stormy:
            draw, rates = self.random.random() / _WRITES.get(call, 1), self._rates
            if draw < rates["crash"] * (6 if call == "delete" else 1) / (3 if isinstance(actor, Agent) else 1):
                self.note(f"crash {moment} {call}", actor.uid)
                raise Crash
            if 0 <= draw - rates["crash"] < rates["error"]:
                self.note("lost reply" if moment == "after" else "failed call", actor.uid, call)
                raise DatabaseError("timed out")
            if 0 <= draw - rates["crash"] - rates["error"] < rates["pause"] and self._pausing < 2:
                self._pause(actor, call)
        if not actor.alive:  # it was killed while it was paused
            raise Crash
        if self.now < self._outage_until:
            raise DatabaseError("the database is away")

    def _pause(self, actor, call):
        """Let the others go on while this one stands still in the middle of its turn."""
        self.note(f"paused {type(actor).__name__}", actor.uid, call)
        actor.disturb()
        if isinstance(actor, Service) and self.chance(0.7):
            Service(self)
        self._pausing += 1
        self._pass(self.random.choice([1, 6, 1.5 * LEASE]))
        self._pausing -= 1

    def _pass(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._round()

    def _until(self, condition, complaint):
        deadline = self.now + START_GRACE + 300
        while not condition():
            if self.now > deadline or len(self.oracle.entries) > 1000:
                live = [pilot for pilot in self.oracle.pilots.values() if pilot.live]
                raise Violation(complaint, self._stall(), self._unfinished()[:3], live)
            self._round()

    def _round(self):
        self.now += self.random.choice([0.002, 0.01, 0.1, 0.4, 0.9])
        self.actors = [actor for actor in self.actors if actor.alive]
        present = {type(actor) for actor in self.actors}
        for kind in (Service, Client, Follower):
            if kind not in present and self.random.random() < 0.3:
                kind(self)
        if self.stormy:
            self._mischief()
        for actor in self.random.sample(self.actors, len(self.actors)):
            if actor.alive and not actor.busy and actor.paused_until <= self.now:
                actor.act()

    def _mischief(self):
        draw, agents = self.random.random(), [actor for actor in self.actors if isinstance(actor, Agent)]
        if draw < 0.01:
            self.note("second service", Service(self).uid)
        elif draw < 0.013:
            self._outage_until = self.now + self.random.choice([2, 1.5 * LEASE])
            self.note("outage", self._outage_until)
        elif draw < 0.02 and agents:
            agent = self.random.choice(agents)
            self.note("pre-empted", agent.uid)
            agent.machine.leave("its agent got SIGTERM", self.now)
        elif draw < 0.024 and agents:
            agent = self.random.choice(agents)
            self.note("cut off", agent.uid)  # from the store and from its launcher, until its pilot is written off
            agent.disturb()
            agent.paused_until = self.unreachable[agent.machine.pilot] = self.now + LEASE + KILL_GRACE + 5

    def _unfinished(self):
        return [unit for unit in self.oracle.units.values() if unit.state not in FINAL and not unit.needs.is_replica]

    def _stall(self):
        oracle = self.oracle
        return why_stalled(self._unfinished(), oracle.managers, oracle.pilots, oracle.units.get, self.now)

    def _check_stall(self):
        """Without the user's help a wait must end or raise, and it may raise only if it really cannot end."""
        managers = self.oracle.managers
        if any(each.paused for each in managers.values()):
            return  # A wait goes on through a pause.
        self._until(lambda: not any(each.problem for each in managers.values()), "a scheduler is not tried again")
        self._until(
            lambda: not self._unfinished() or (self._stall() and not self._loses_a_replica()), "units hang in silence"
        )
        if stuck := self._unfinished():
            self.note("stalled", why := self._stall())
            self._pass(5)
            # They may be bound to a new pilot whose size is not yet known, but they neither start nor end.
            before, after = ({unit.uid: unit.tries for unit in units} for units in (stuck, self._unfinished()))
            require(before == after, "a wait was given up too soon", why)

    def _loses_a_replica(self):
        """The units that it has submitted are then about to be cancelled, although they could never have run."""
        for unit in self.oracle.units.values():
            if unit.needs.is_replica and unit.assignment is not None:
                pilot = self.oracle.pilots[unit.pilot]
                if not pilot.live or pilot.nodes[unit.assignment.places[0].node].ending:
                    return True
        return False

    def _answered(self):
        alive = {actor.uid for actor in self.actors if actor.alive}
        waiting = [writer for writer, _ in self.oracle.requests if writer in alive]
        return not self.user.agenda and not waiting and not self.backend.inbox(SESSION, ())

    def _at_rest(self):
        agents = [actor for actor in self.actors if isinstance(actor, Agent) and actor.alive]
        return self._answered() and all(pilot.state in FINAL for pilot in self.oracle.pilots.values()) and not agents

    def _check_store(self):
        self._crash_at = None
        successor, oracle, records = Service(self), self.oracle, self._store.records
        require(successor.engine.step(self.now, tick=True) is None, "a new service finds something to do")
        successor.engine.tidy(thorough=True)
        require(
            {unit.uid: unit for unit in records.units()} == oracle.units, "the units' records are not the journal's"
        )
        require({each.uid: each for each in records.pilots()} == oracle.pilots, "the pilots' records differ")
        require({each.uid: each for each in records.managers()} == oracle.managers, "the managers' records differ")
        require(len(self.backend.journal(SESSION, 0, 10)) == 1, "the journal is not trimmed")
