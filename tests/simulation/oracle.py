"""Holds the journal and the records to the guarantees, and to what really ran."""

from collections import Counter, defaultdict
from itertools import pairwise

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from pilot.model import history
from pilot.model import messages as m
from pilot.model.booking import DEVICE, PARTS
from pilot.model.records import Need
from pilot.model.states import FINAL, POSITION, State
from pilot.service.rules.bad_nodes import MAX_EXTRA_TRIES

from .machine import result_of

_entry, _orders = Decoder(m.Entry).decode, Decoder(list[m.Order]).decode
_NEEDED = {Need.DONE: [State.DONE], Need.RESULT: [State.DONE], Need.FILE: [State.DONE], Need.FAILED: [State.FAILED]}


class Violation(BaseException):
    """Not an Exception, which the service would take for a bad request or a failing scheduler."""


def require(condition, guarantee, *details):
    if not condition:
        raise Violation(guarantee, *details)


def states(unit):
    return [state for state, _, _ in history.steps(unit.history)]


def _steered(unit):
    return unit.priority, unit.needs.cores, unit.needs.gpus, unit.needs.gpu_slots


def _asked(unit):
    return replace(unit.needs, avoid=())


def recount(manager, units):
    mine = [unit for unit in units if unit.manager == manager.uid]
    counts = Counter(unit.state for unit in mine)
    replicas = {unit.uid for unit in mine if unit.needs.is_replica and unit.state not in FINAL}
    require(replicas == manager.replicas.keys(), "a manager's list of replicas is wrong", manager, replicas)
    mine = [unit for unit in mine if unit.uid not in replicas]
    waiting = sum(unit.pilot is None and unit.state not in FINAL for unit in mine)
    lending = sum(unit.assignment is not None and unit.assignment.lending for unit in mine)
    found = (manager.counts, manager.waiting, manager.lending)
    require(found == (counts, waiting, lending), "a manager's counts are wrong", manager, counts, waiting, lending)


class Oracle:
    def __init__(self):
        self.entries = []
        self.units, self.pilots, self.managers, self.writers = {}, {}, {}, {}
        self.requests = {}  # by writer and batch: what clients have sent, until it is answered
        self.processes = defaultdict(list)  # by unit: every try that really started
        self.ordered = {}  # by unit: its latest Run
        self.disturbed = set()  # pilots with an agent that was paused or killed
        self.seen = Counter()  # what has happened, so that tests can tell that the simulation gets there
        self._orders = defaultdict(dict)  # by agent and entry
        self._folded, self._mark = {}, 0
        self._out_of_turn = set()  # calls that were reopened or that a unit submitted, which may pass others
        self._updated = set()  # the units that an accepted update has named
        self._results = defaultdict(set)  # by unit: each result that it has been Done with
        self._spooled = set()  # the tries whose success is in a spool

    def kept(self, reports):
        ended = (each for each in reports if isinstance(each, m.Ended) and each.cause is m.Cause.SUCCEEDED)
        self._spooled.update((each.uid, each.attempt) for each in ended)

    def written(self, body, orders):
        """Take in the journal's next entry."""
        entry = _entry(body)
        self.entries.append(entry)
        for agent, part in orders.items():
            self._orders[agent][entry.number] = _orders(part)
        self.managers.update((manager.uid, manager) for manager in entry.managers)
        for pilot in entry.pilots:
            self._pilot(pilot)
        reopened = {unit.uid for writer in entry.writers for unit in self._accepted(writer, entry)}
        earlier = {unit.uid: self.units.get(unit.uid) for unit in entry.units}
        self.units.update((unit.uid, unit) for unit in entry.units)
        for unit in entry.units:
            if State.DONE in [state for state, _, _ in history.steps(unit.history, entry.number - 1)]:
                self._results[unit.uid].add(result_of(unit.uid, getattr(self.ordered.get(unit.uid), "attempt", 0)))
        for unit in entry.units:
            self._unit(unit, earlier[unit.uid], entry.number, unit.uid in reopened)
        for order in (order for part in orders.values() for order in _orders(part)):
            if isinstance(order, m.Run):
                self._order(order, earlier.get(order.uid))
        for unit in self.units.values() if entry.units else ():
            if unit.spawners and unit.state not in FINAL:
                self._nested(unit)
        for manager in self.managers.values() if entry.units or entry.managers else ():
            recount(manager, self.units.values())

    def acted(self, entry):
        known = self.entries[entry.number - 1 : entry.number]
        require(known and known[0].author == entry.author, "a service acted on an entry that is not the journal's")

    def delivered(self, agent, after, through, orders):
        """An agent that its Session still counts on gets exactly the journal's orders."""
        nodes = (node for pilot in self.pilots.values() if pilot.state not in FINAL for node in pilot.nodes)
        if orders and any(node.agent == agent and not node.gone for node in nodes):
            parts = (part for number, part in self._orders[agent].items() if after < number <= through)
            require(orders == [order for part in parts for order in part], "an agent missed an order", agent)

    def started(self, process, machine):
        order, unit = process.order, self.units[process.order.uid]
        for other in self.processes[unit.uid]:
            require(other.order.attempt != order.attempt, "an order ran twice", order)
            if other.stopped is None:
                excused = self._unconfirmed(other) or self._unconfirmed(process)
                require(excused, "two tries run at once", order)
                self.seen["a written-off try still runs"] += 1
        if unit.needs.is_actor_call:
            self._call_started(unit, process, machine)
        self.processes[unit.uid].append(process)
        demands = [booking.demand for booking in machine.bookings]
        require(sum(demand.cores for demand in demands) <= machine.node.cores * PARTS, "cores are overbooked", order)
        require(sum(demand.memory for demand in demands) <= machine.node.memory, "memory is overbooked", order)
        for device in process.booking.place.devices:
            sharing = [booking.demand for booking in machine.bookings if device in booking.place.devices]
            require(sum(each.share for each in sharing) <= DEVICE, "a GPU is overbooked", order)
        self.seen["spanning"] += len(order.places) > 1
        self.seen["gpu"] += bool(process.booking.place.devices)
        self.seen["batched"] += order is not process.execution.order
        self.seen["resumed"] += order.resumed

    def _call_started(self, call, process, machine):
        replica = process.execution.replica
        require(machine.processes[replica].constructed, "a call ran before the constructor had returned", call)
        require(sum(each.replica is replica for each in machine.processes) == 1, "a replica runs two calls", call)
        self.seen["actor call"] += 1
        self.seen["batched actor call"] += process.order is not process.execution.order
        self.seen["call on a restarted replica"] += replica.order.number > 1
        for other in self._earlier_calls(call) if call.needs.actor.replicas == 1 else ():
            tries = self.processes[other.uid]
            answered = any(each.stopped is not None and each.cause is m.Cause.SUCCEEDED for each in tries)
            failed = sum(each.cause is m.Cause.FAILED for each in tries) > other.needs.retries
            cancelled = other.assignment is not None and other.assignment.cancel is not None
            zombie = self._unconfirmed(process)
            require(answered or failed or cancelled or zombie, "a call ran before an earlier one", call, other)

    def _earlier_calls(self, call):
        """The unfinished calls that must start before this one."""
        if call.uid in self._out_of_turn:
            return []
        calls = (each for each in self.units.values() if each.needs.actor == call.needs.actor)
        earlier = (each for each in calls if each.order < call.order and each.state not in FINAL)
        return [each for each in earlier if each.uid not in self._out_of_turn]

    def folded(self, mark, versions):
        """`versions` are those of the stored units."""
        for entry in self.entries[self._mark : mark]:
            self._folded.update((unit.uid, entry.number) for unit in entry.units)
        self._mark = max(self._mark, mark)
        for uid, number in self._folded.items():
            require(versions.get(uid, 0) >= number, "a record is older than the mark says", uid)

    def _unconfirmed(self, process):
        pilot = self.pilots[process.pilot]
        node = pilot.nodes[process.booking.place.node]
        reasons = [pilot.state in FINAL and pilot.reason, node.gone and node.ending.reason]
        return any("could not confirm" in reason for reason in filter(None, reasons))

    def _pilot(self, pilot):
        earlier, self.pilots[pilot.uid] = self.pilots.get(pilot.uid), pilot
        require(earlier is None or earlier.state not in FINAL or earlier.state is pilot.state, "a pilot came back")
        for node in pilot.nodes:
            self.seen["set aside"] += node.set_aside is not None
            self.seen["a pilot went on without a node"] += node.gone and pilot.live
            silent = node.ending is not None and "silent" in node.ending.reason
            require(not silent or pilot.uid in self.disturbed, "a healthy node was declared dead")
        if pilot.state in FINAL:
            require("silent" not in pilot.reason or pilot.uid in self.disturbed, "a healthy pilot was declared dead")
            self.seen["wall time"] += "wall time" in pilot.reason
            self.seen["autoscaled"] += pilot.rule is not None

    def _accepted(self, writer, entry):
        """The units of the requests that this entry accepts."""
        before, self.writers[writer.uid] = self.writers.get(writer.uid), writer
        require(before is None or before.cursor < writer.cursor, "a cursor went back", writer)
        changed = {unit.uid for unit in entry.units}
        for number in range(before.cursor + 1 if before else 1, writer.cursor + 1):
            request = self.requests.pop((writer.uid, number), None)
            refusal = next((each for each in writer.refusals if each.batch == number), None)
            require(refusal is None or "cannot read" not in refusal.message, "the rules raised", request)
            if isinstance(request, m.UpdateUnits) and refusal is None:
                self._updated.update(unit.uid for unit in request.units)
            if isinstance(request, m.SubmitUnits | m.RetryUnits):
                uids = {unit.uid for unit in request.units}
                if refusal is None:
                    require(uids <= changed, "a request was accepted in part", request)
                    yield from request.units
                elif isinstance(request, m.SubmitUnits):
                    require(not uids & changed - self.units.keys(), "a refused request left units", request)

    def _unit(self, unit, before, number, reopened):
        require(unit.entry == number, "a record does not carry its entry", unit)
        old = before.history if before else b""
        if unit.spawners or (reopened and before is not None):
            self._out_of_turn.add(unit.uid)
        require(unit.history.startswith(old), "a history was rewritten", before, unit)
        path = states(unit)[max(0, len(list(history.steps(old))) - 1) :]
        require(path[-1] is unit.state, "a history does not end in the state", unit)
        for first, second in pairwise(path):
            forward = first not in FINAL and POSITION[first] < POSITION[second]
            again = second is State.SCHEDULING and (reopened or first not in FINAL)
            require(forward or again, "a unit made an illegal move", first, second, unit)
        if before is not None and before.assignment is not None:
            self._try_goes_on(unit, before, reopened)
        if before is not None and unit.uid in self._updated and _steered(before) != _steered(unit) and not reopened:
            self.seen["updated after a recall" if before.assignment else "updated"] += 1
            stays_ordered = before.assignment and unit.assignment and before.attempt == unit.attempt
            require(not stays_ordered, "a unit was changed under its order", before, unit)
        elif before is not None and _asked(before) != _asked(unit) and not reopened:
            self.seen["grown"] += 1
            grew = before.needs.memory < unit.needs.memory <= before.needs.memory * unit.needs.memory_growth
            require(grew and unit.attempts[-1].out_of_memory, "a unit's needs changed without cause", before, unit)
        if self.managers[unit.manager].paused and unit.assignment is not None and unit.assignment.recalled:
            self.seen["recalled by a pause"] += 1
        if unit.assignment is not None:
            self.seen["queued"] += unit.assignment.queued
            self.seen["lending"] += unit.assignment.lending
            self.seen["evicted"] += unit.assignment.evicted
        if unit.state in FINAL and len(path) > 1:
            self._ended(unit)
        self.seen["reopened"] += before is not None and before.state in FINAL and unit.state not in FINAL
        self.seen["transfer"] += unit.state in (State.STAGING_INPUT, State.STAGING_OUTPUT)

    def _nested(self, unit):
        self.seen["nested"] += 1
        if unit.assignment is not None and unit.assignment.orphaned:
            self.seen["orphan"] += 1
            require(unit.assignment.cancel, "an orphan is not being stopped", unit)
        else:
            wanted = any(self.units[uid].state not in FINAL for uid in unit.spawners)
            require(wanted, "a unit goes on although the unit that submitted it has ended", unit)

    def _try_goes_on(self, unit, before, reopened):
        if unit.assignment is not None and unit.attempt == before.attempt:
            require(unit.attempts == before.attempts, "a try has an outcome and goes on", unit)
            return
        require(len(unit.attempts) <= len(before.attempts) + 1, "a try has two outcomes", unit)
        for process in self.processes[unit.uid]:
            if process.order.attempt == before.attempt:
                require(process.stopped is not None or self._unconfirmed(process), "freed while it runs", unit)
                inputs = [(uid, process.inputs[position]) for position, uid, _ in process.order.awaits]
                is_void = any(value not in self._results[uid] for uid, value in inputs)
                self.seen["a run on a lost result"] += is_void
                if (unit.uid, before.attempt) in self._spooled and not self._unconfirmed(process) and not is_void:
                    require(unit.attempts and unit.attempts[-1].exit_code == 0, "finished work was lost", unit)
                if not reopened and not before.needs.restartable and (process.killed or process.stopped is None):
                    require(unit.state in FINAL, "a unit that is not restartable was requeued", unit)

    def _ended(self, unit):
        self.seen[str(unit.state)] += 1
        if unit.state is State.DONE and unit.cached:
            twins = [each.uid for each in self.units.values() if each.cache_key == unit.cache_key]
            results = [result_of(uid, each.order.attempt) for uid in twins for each in self.processes[uid]]
            require(unit.outcome.dropped or unit.outcome.result in results, "a cached outcome is no twin's", unit)
            self.seen["cached"] += 1
        elif unit.state is State.DONE:
            attempt = self.ordered[unit.uid].attempt
            tries = [each for each in self.processes[unit.uid] if each.order.attempt == attempt]
            ran = tries and tries[0].stopped is not None and tries[0].cause is m.Cause.SUCCEEDED
            require(ran, "Done, though its last order did not succeed", unit)
            require(unit.outcome.dropped or unit.outcome.result == result_of(unit.uid, attempt), "a stale result", unit)
            for position, uid, _ in tries[0].order.awaits:
                recorded = tries[0].inputs[position] in self._results[uid]
                require(recorded, "Done, on a result that its parent does not have", unit, self.units[uid])
                self.seen["Done after an early order"] += 1
        else:
            require(unit.reason, "a unit ended badly and does not say why", unit)
            self.seen["outcome unknown"] += "outcome unknown" in unit.reason
            self.seen["timeout"] += "its timeout" in unit.reason
            self.seen["late submission"] += "a try that is over" in unit.reason
            self.seen["cascade"] += "its dependency" in unit.reason
        if unit.state is State.FAILED and unit.needs.restartable:
            excused = unit.losses > 3 or "whole life" in unit.reason or "no pilot could" in unit.reason
            excused = excused or (unit.needs.is_actor_call and unit.reason.startswith("its actor"))
            self.seen["a call kills its actor"] += unit.needs.is_actor_call and unit.losses > 3
            require(excused or unit.failures > unit.needs.retries, "it failed with retries left", unit)
        extra = MAX_EXTRA_TRIES if unit.needs.restartable and self._has_several_hosts() else 0
        require(unit.failures <= unit.needs.retries + 1 + extra, "it was tried too often", unit)
        require(not unit.needs.avoid, "a unit that has ended still avoids a host", unit)

    def _has_several_hosts(self):
        return len({node.host for pilot in self.pilots.values() for node in pilot.nodes}) > 1

    def _order(self, order, before):
        unit, last = self.units[order.uid], self.ordered.get(order.uid)
        self.ordered[order.uid] = order
        if last is not None and order.attempt == last.attempt and order.ranks:
            return  # another part of a unit that spans nodes
        require(last is None or order.attempt > last.attempt, "an attempt number was used again", order)
        require(not self.managers[unit.manager].paused or unit.spawners, "a paused manager's unit was ordered", unit)
        for each in self.units.values():
            overlaps = each.spawners[:1] == (unit.uid,) and each.assignment is not None and each.assignment.orphaned
            require(not overlaps, "a unit was ordered while its last try's units still run", order, each)
        awaited = {uid: attempt for _, uid, attempt in order.awaits}
        for uid, attempt in awaited.items():
            parent = self.units[uid]
            beside = parent.assignment and parent.assignment.places[0].node == unit.assignment.places[0].node
            require(beside and (parent.pilot, parent.attempt) == (unit.pilot, attempt), "ordered apart", unit, parent)
            self.seen["ordered early"] += 1
        for uid, need in (edge for edge in unit.parents if edge[0] not in awaited):
            parent = self.units.get(uid)
            met = parent and (
                set(states(parent)) & set(_NEEDED.get(need, FINAL)) or (need is Need.STARTED and parent.tries)
            )
            require(met, "a unit was ordered before its parent allowed", unit, parent)
        parents = [uid for uid, need in unit.parents if need is Need.RESULT]
        results = tuple(None if uid in awaited else self.units[uid].outcome.result for uid in parents)
        require(order.inputs == results, "a unit got the wrong inputs", order)
        require(unit.manager in self.pilots[unit.pilot].serves, "a unit went to a pilot that is not its manager's")
        for other in self._earlier_calls(unit) if unit.needs.is_actor_call else ():
            require(other.assignment is not None, "a call was ordered before an earlier one", unit, other)
        require(unit.needs.restartable or not unit.assignment.queued, "a unit that is not restartable was queued")
        for node in (self.pilots[unit.pilot].nodes[place.node] for place in unit.assignment.places):
            usable = node.ending is None if unit.needs.is_actor_call else node.usable  # A call follows its replica.
            require(usable and node.host not in unit.needs.avoid, "ordered on a node that it must keep off", unit)
        self.seen["kept off a host"] += bool(unit.needs.avoid)
        for place in unit.assignment.places if unit.needs.cores and not unit.assignment.queued else ():
            node = self.pilots[unit.pilot].nodes[place.node]
            require(self._booked(unit.pilot, place.node) <= node.cores + 1e-6, "ordered into slots not free", unit)

    def _booked(self, pilot, node):
        cores = 0
        for unit in self.units.values():
            assignment = unit.assignment
            if unit.pilot == pilot and assignment and not assignment.lending:
                places = () if assignment.queued and assignment.started is None else assignment.places
                cores += sum(place.ranks or unit.needs.cores for place in places if place.node == node)
        return cores
