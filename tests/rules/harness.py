"""The rules without a store: events go in, and the step that they cause comes out."""

import heapq
from collections import Counter
from itertools import count

from msgspec.msgpack import decode, encode

from pilot.model import messages as m
from pilot.model.records import Manager, Outcome, Pilot, PilotSpec, Session
from pilot.model.states import FINAL
from pilot.service.rules.core import Rules
from pilot.service.rules.events import JobGone, Launched
from pilot.service.rules.working_set import WorkingSet
from pilot.system.plugins import load
from tests.simulation.machine import Machine, new_unit, nodes_for
from tests.simulation.oracle import recount, states

MANAGER = "manager"


class Harness:
    """Drives the rules. The test plays the agents and the launcher."""

    def __init__(self, scheduler="backfilling", **settings):
        name = getattr(scheduler, "__name__", scheduler)
        own = {} if isinstance(scheduler, str) else {name: scheduler}
        self._make = lambda manager: (own.get(manager.scheduler) or load("scheduler", manager.scheduler))()
        self.working_set = WorkingSet("service", 0, 0.0, Session("session", 0.0, "host", "/home"))
        self.rules = Rules(self.working_set, (), self._make)
        self._numbers = Counter()
        self.request(m.PutManager(Manager(MANAGER, name, **settings)))

    @property
    def manager(self):
        return self.working_set.managers[MANAGER]

    def __getitem__(self, uid):
        return self.working_set.units.get(uid) or self.working_set.pilots[uid]

    def states(self, *uids):
        return [self[uid].state for uid in uids]

    def history(self, uid):
        return states(self[uid])

    def apply(self, writer, messages):
        self._numbers[writer] += 1
        self.rules.apply(m.Batch(writer, self._numbers[writer], messages))

    def decide(self):
        """The orders of the next step, whichever agents they are for."""
        self.step = self.rules.decide()
        for manager in self.working_set.managers.values():
            recount(manager, self.working_set.units.values())
        return [order for orders in self.step.orders.values() for order in orders] if self.step else []

    def request(self, request):
        orders = self.try_request(request)
        assert self.refusal is None
        return orders

    def try_request(self, request):
        self.apply("client", [request])
        refusals = self.working_set.writers["client"].refusals
        self.refusal = refusals[-1] if refusals and refusals[-1].batch == self._numbers["client"] else None
        return self.decide()

    def submit(self, *uids, **fields):
        return self.request(m.SubmitUnits([new_unit(uid, MANAGER, **fields) for uid in uids]))

    def cancel(self, *uids):
        return self.request(m.CancelUnits(MANAGER, list(uids)))

    def handle_event(self, event):
        self.rules.handle_event(event)
        return self.decide()

    def wait(self, seconds, silent=(), clients=(), attached=False):
        self.working_set.now += seconds
        self.rules.tick(silent, clients, attached)
        return self.decide()

    def add_pilot(self, uid, cores=1, active=True, hosts=None, **spec):
        """With `hosts` it is a batch job on these."""
        if hosts is not None:
            spec |= {"nodes": len(hosts), "local": False, "resource": "slurm"}
        self.request(m.SubmitPilots([Pilot(uid, None, PilotSpec(cores=cores, **spec))]))
        orders = self.request(m.AddPilots(MANAGER, [uid]))
        return self.activate(uid, hosts) if active else orders

    def activate(self, uid, hosts=None):
        """Its agents are called `<uid>/<node>`. Their steady clocks read what the service's does."""
        spec, now = self[uid].spec, self.working_set.now
        self.rules.handle_event(Launched(uid, "job", "/sandboxes", batch=hosts is not None))
        for node in nodes_for(spec, hosts):
            ends = now + spec.seconds if spec.seconds else None
            self.apply(f"{uid}/{node.index}", [m.Hello(uid, node, spec.nodes or 1, now, ends)])
        return [order for order in self.decide() if not isinstance(order, m.Grant)]

    def report(self, report, agent="agent"):
        self.apply(agent, [report])
        return self.decide()

    def start(self, uid, part=0):
        unit = self[uid]
        return self.report(m.Started(uid, unit.attempt, self.working_set.now, unit.assignment.places[part]))

    def ending(self, uid, cause=m.Cause.SUCCEEDED, seconds=1.0, **outcome):
        unit, now = self[uid], self.working_set.now
        reason = None if cause is m.Cause.SUCCEEDED else cause.name.lower()
        place = unit.assignment.places[0]
        return m.Ended(uid, unit.attempt, now - seconds, now, place, cause, Outcome(**outcome), reason)

    def end(self, uid, *arguments, **outcome):
        return self.report(self.ending(uid, *arguments, **outcome))

    def hand_back(self, uid):
        return self.report(m.Returned(uid, self[uid].attempt))

    def lose(self, pilot):
        return self.handle_event(JobGone(pilot, "its job ended"))

    def restart(self):
        """Go on with new rules that have only the records."""
        old = self.working_set
        records = (old.managers, old.pilots, old.writers, old.units)
        *kept, units = ([decode(encode(each), type=type(each)) for each in table.values()] for table in records)
        self.working_set = WorkingSet("successor", old.number - 1, old.now, old.session, *kept)
        self.rules = Rules(self.working_set, units, self._make)
        return self.decide()


def ran(orders):
    return [order.uid for order in orders if isinstance(order, m.Run)]


class Cluster(Harness):
    """Simulated agents run the units, and each message takes `latency` on its way to or from them."""

    def __init__(self, scheduler="backfilling", latency=0.005, **settings):
        self._latency, self._agenda, self._serials = latency, [], count()
        self._machines, self._alarms = {}, {}
        self.processes = {}  # by unit: its last try
        super().__init__(scheduler, **settings)

    def activate(self, uid, hosts=None):
        self.rules.handle_event(Launched(uid, "job", "/sandboxes", batch=hosts is not None))
        for node in nodes_for(self[uid].spec, hosts):
            agent = f"{uid}/{node.index}"
            self._machines[agent] = Machine(uid, self[uid].spec, node, self.working_set.now, self._started)
            self.apply(agent, self._machines[agent].collect())
        return self.decide()

    def decide(self):
        if (step := self.rules.decide()) is not None:
            for agent, orders in step.orders.items():
                self.later(self._latency, self._turn, agent, orders)

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.working_set.now + seconds, next(self._serials), action, arguments))

    def run(self):
        """Go on until every unit has ended, and return the time."""
        while self._agenda:
            self.working_set.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        assert all(unit.state in FINAL for unit in self.working_set.units.values())
        return max(process.stopped for process in self.processes.values())

    def _started(self, process):
        self.processes[process.order.uid] = process

    def _turn(self, agent, orders=()):
        machine, now = self._machines[agent], self.working_set.now
        machine.take(orders, now)
        machine.advance(now)
        if reports := machine.collect():
            self.later(self._latency, self._receive, agent, reports)
        if (due := machine.next_change) < float("inf") and due != self._alarms.get(agent):
            self._alarms[agent] = due
            heapq.heappush(self._agenda, (due, next(self._serials), self._turn, (agent,)))

    def _receive(self, agent, reports):
        self.apply(agent, reports)
        self.decide()
