"""Binds units to pilots, queues their transfers and sends their orders, and undoes each of these."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.model.messages import Cancel, Order, Printed, Run
from pilot.model.records import Assignment, Need, Pilot, Place, Unit, Value, family_of
from pilot.model.scheduler import LOOK_AHEAD, should_stop_looking
from pilot.model.states import FINAL, State

from .actor_table import ActorTable
from .events import Transfer
from .memory import grow_memory
from .node_load import NodeLoad
from .pilot_load import PilotLoad
from .queue import UnitQueue
from .reuse import usable_candidates
from .working_set import WorkingSet

STAGING_IN = (State.PENDING_INPUT_STAGING, State.STAGING_INPUT)
STAGING_OUT = (State.PENDING_OUTPUT_STAGING, State.STAGING_OUTPUT)
_STAGING = frozenset((*STAGING_IN, *STAGING_OUT))


class Dispatch:
    def __init__(self, working_set: WorkingSet) -> None:
        self._working_set = working_set
        self.pilot_loads = {
            uid: PilotLoad(pilot, working_set.now)
            for uid, pilot in working_set.pilots.items()
            if pilot.state not in FINAL
        }
        # These are each manager's unbound units whose dependencies are met. Scheduling drops empty queues.
        self.ready: defaultdict[str, UnitQueue] = defaultdict(UnitQueue)
        self.paused: defaultdict[str, dict[str, Unit]] = defaultdict(dict)  # likewise, while the manager is paused
        self.link_again: Callable[[Unit], None] = self.offer  # Lifecycle sets this to relink a returned early order.
        self.actors = ActorTable()  # An actor's unbound calls wait here, and not in `ready`.
        # These units wait for a transfer worker. A pool of workers is named by its manager and whether it stages in.
        # A plain dict would get slower with each item that is taken from its front.
        self._to_transfer: defaultdict[tuple[str, bool], OrderedDict[str, Unit]] = defaultdict(OrderedDict)
        self.transferring: dict[tuple[str, int], tuple[str, bool]] = {}  # the pool, by uid and attempt

    def restore(self, unit: Unit) -> None:
        """Put a bound unit that was loaded from the store back into its queue or booking."""
        if unit.state in STAGING_OUT:
            self._to_transfer[unit.manager, False][unit.uid] = unit
            return
        pilot_load = self.pilot_loads[unit.pilot or ""]
        pilot_load.bound[unit.uid] = unit
        if unit.assignment is not None:
            pilot_load.book(unit, unit.assignment, self._working_set.now)
            self._working_set.count_lending(unit, unit.assignment.lending)
            if unit.assignment.replica is not None:
                self.actors.of(unit).note_sent(unit, unit.assignment.replica, _size(unit.work))
        elif unit.state in STAGING_IN:
            self._stage_in(unit, pilot_load)
        else:
            pilot_load.queue.add(unit)
            if unit.needs.stages_in:
                pilot_load.inbound.add(unit.uid)

    def offer(self, unit: Unit) -> None:
        """Show an unbound unit to its scheduler. A pause spares nested units, since running ones wait for them."""
        if self._working_set.managers[unit.manager].paused and not unit.spawners:
            self.paused[unit.manager][unit.uid] = unit
        else:
            self.ready[unit.manager].add(unit)

    def bind(self, unit: Unit, pilot_load: PilotLoad) -> None:
        """Give a unit to a pilot, and then stage its files in, order it, or queue it there."""
        self._give_to(unit, pilot_load)
        if unit.needs.stages_in and not self._resumes(unit, pilot_load):
            self._working_set.advance(unit, State.PENDING_INPUT_STAGING)
            self._stage_in(unit, pilot_load)
        else:
            self._working_set.advance(unit, State.PENDING_EXECUTION)
            if not (pilot_load.node_loads and self._try_order(unit, pilot_load)):
                pilot_load.queue.add(unit)

    def queue_behind(self, first: Unit, pilot_load: PilotLoad, queue: UnitQueue, most: int) -> None:
        """Order up to `most` units that are next in `queue` and like `first` on the agent where that one waits.

        All that decided the place of `first` holds for them too, so only the length of the agent's queue is checked.
        """
        if first.assignment is None or not first.assignment.queued:
            return
        places, now = first.assignment.places, self._working_set.now
        room = pilot_load.node_loads[places[0].node].places_in_line(family_of(first.profile), now)
        for _ in range(min(most, room)):
            unit = queue.next_of_only_kind(first)
            if unit is None or unit.suspect or unit.estimate != first.estimate or unit.depth != first.depth:
                return
            queue.remove(unit)
            self._give_to(unit, pilot_load)
            self._working_set.advance(unit, State.PENDING_EXECUTION)
            self._order(unit, pilot_load, Assignment(places, queued=True))

    def _give_to(self, unit: Unit, pilot_load: PilotLoad) -> None:
        self._working_set.set_pilot(unit, pilot_load.pilot.uid)
        pilot_load.bound[unit.uid] = unit

    def order_call(self, call: Unit, replica: Unit) -> None:
        """Bind an actor's call to the pilot of a replica that is ready, and order it there."""
        assert replica.assignment is not None
        pilot_load, actor = self.pilot_loads[replica.pilot or ""], self.actors.of(call)
        node_load, target = pilot_load.node_loads[replica.assignment.places[0].node], (replica.uid, replica.attempt)
        self._give_to(call, pilot_load)
        self._working_set.advance(call, State.PENDING_EXECUTION)
        call.attempt += 1
        call.assignment = Assignment(node_load.queue_places, queued=replica.uid in actor.sent, replica=target)
        order = self.run_order(call, pilot_load)
        order.key, order.replica = (0, 0, 0), target  # Only the order of submission counts.
        actor.note_sent(call, target, _size(call.work) + sum(map(_size, order.inputs)))
        self._working_set.send(node_load.node.agent, order)

    def order_early(self, unit: Unit, node_load: NodeLoad, pilot_load: PilotLoad, parents: list[Unit]) -> None:
        """Order a unit on the node of its unfinished `parents`."""
        self._give_to(unit, pilot_load)
        awaits = tuple((parent.uid, parent.attempt) for parent in parents)
        self._order(unit, pilot_load, Assignment(node_load.queue_places, queued=True, awaits=awaits))

    def unbind(self, unit: Unit, keep_state: bool = False) -> None:
        """Offer a bound unit to the scheduler again. With `keep_state`, its state and history do not show that."""
        assignment = unit.assignment
        self.withdraw(unit)
        if assignment is not None and assignment.change is not None and unit.is_waiting:
            assignment.change.apply_to(unit)
        self._working_set.set_pilot(unit, None)
        if assignment is not None and assignment.awaits:
            self.link_again(unit)
            return
        if not keep_state:
            self._working_set.move(unit, State.SCHEDULING)
        if unit.attempts:
            grow_memory(unit, self._working_set)
        if unit.needs.is_actor_call:
            self.actors.of(unit).add_waiting(unit)
        else:
            self.offer(unit)

    def withdraw(self, unit: Unit) -> None:
        """Take an unfinished unit out of every queue and booking."""
        if unit.pilot is None:
            if not self.ready[unit.manager].remove(unit) and self.paused:
                self.paused[unit.manager].pop(unit.uid, None)
            return
        if unit.state in _STAGING:
            self._to_transfer[unit.manager, unit.state in STAGING_IN].pop(unit.uid, None)
            unit.attempt += 1  # The result of a transfer that is under way will be ignored.
        pilot_load = self.pilot_loads.get(unit.pilot)
        if pilot_load is not None and pilot_load.bound.pop(unit.uid, None) is not None:
            pilot_load.last_busy_at = self._working_set.now
            if unit.assignment is not None:
                self.revoke(unit, pilot_load)
            else:
                pilot_load.queue.remove(unit)
                pilot_load.inbound.discard(unit.uid)

    def keep_off(self, unit: Unit, hosts: tuple[str, ...]) -> None:
        """Set the hosts that a unit avoids. It must not be ordered or staging."""
        if unit.needs.avoid != hosts:
            if unit.pilot is not None and unit.state not in FINAL:
                self.unbind(unit)
            queued = self.ready[unit.manager].remove(unit)
            unit.profile = encode(replace(unit.needs, avoid=hosts))
            if queued:
                self.ready[unit.manager].add(unit)
            self._working_set.touch_unit(unit)

    def drop_nodes(self, pilot_load: PilotLoad) -> None:
        """Stop using those of a pilot's nodes that are no longer usable."""
        pilot_load.refresh_usable()
        for unit in list(pilot_load.bound.values()):
            if unit.assignment is None and not pilot_load.suits(unit):
                self.unbind(unit)

    def revoke(self, unit: Unit, pilot_load: PilotLoad) -> None:
        """Drop the unit's assignment and free its slots. Its command must not be running."""
        assignment, unit.assignment = unit.assignment, None
        assert assignment is not None
        pilot_load.unbook(unit, assignment)
        if assignment.lending:
            self._working_set.touch(self._working_set.count_lending(unit, -1))
        if assignment.replica is not None:
            self.actors.of(unit).note_returned(unit, assignment.replica[0])
        if len(assignment.places) > 1:
            for place in assignment.places:
                self._working_set.send(pilot_load.pilot.nodes[place.node].agent, Cancel(unit.uid, unit.attempt))
        self._working_set.touch_unit(unit)

    def send_order(self, unit: Unit, order: Order) -> None:
        """Send an order to the agent that runs the unit's command."""
        assert unit.assignment is not None
        self._working_set.send(
            self._working_set.pilots[unit.pilot or ""].nodes[unit.assignment.places[0].node].agent, order
        )

    def serve_queues(self) -> None:
        """Drop the last step's holds, then order the units in each pilot's own queue, with backfilling."""
        now = self._working_set.now
        for pilot_load in self.pilot_loads.values():
            pilot_load.drop_holds()
            if not (pilot_load.queue and pilot_load.node_loads):
                continue
            holding, blocked = False, set()
            for unit in pilot_load.queue.walk():
                if not pilot_load.fits(unit, now):
                    self.unbind(unit)
                elif self._try_order(unit, pilot_load):
                    pilot_load.queue.remove(unit)
                else:
                    holding = holding or self.hold(unit, pilot_load)
                    blocked.add(unit.profile)
                    if should_stop_looking(len(blocked), pilot_load.has_free_cores):
                        break
                    pilot_load.queue.skip_like(unit, LOOK_AHEAD if unit.estimate and pilot_load.has_free_cores() else 0)
                    if holding and pilot_load.queue.has_other_sizes(unit):
                        pilot_load.queue.skip_above(unit, pilot_load.memory_for(unit, now))

    def hold(self, unit: Unit, pilot_load: PilotLoad) -> bool:
        """Hold a place for a unit where it can start soonest on the pilot, and say whether that was possible."""
        if possible := pilot_load.can_hold(unit, self._working_set.now):
            pilot_load.hold(unit)
        return possible

    def _try_order(self, unit: Unit, pilot_load: PilotLoad) -> bool:
        now = self._working_set.now
        free = pilot_load.free_places(unit, now)
        places = free or pilot_load.queue_place(unit, now)
        if places is None:
            return False
        pilot_load.inbound.discard(unit.uid)
        self._working_set.touch_unit(unit)
        self._order(unit, pilot_load, Assignment(places, queued=free is None))
        return True

    def _order(self, unit: Unit, pilot_load: PilotLoad, assignment: Assignment) -> None:
        unit.attempt += 1
        unit.assignment, places = assignment, assignment.places
        pilot_load.book(unit, assignment, self._working_set.now)
        order = self.run_order(unit, pilot_load)
        if len(places) == 1:
            self._working_set.send(pilot_load.pilot.nodes[places[0].node].agent, order)
        else:  # Every node books its slots first, and the command is ordered once all have confirmed.
            assignment.unbooked = tuple(place.node for place in places)
            for place in places:
                booking = replace(order, work=None, ranks=place.ranks)
                self._working_set.send(pilot_load.pilot.nodes[place.node].agent, booking)

    def run_order(self, unit: Unit, pilot_load: PilotLoad, places: tuple[Place, ...] = ()) -> Run:
        key = (-unit.priority, unit.rank, -unit.depth)
        order = Run(unit.uid, unit.attempt, unit.tries + 1, unit.order, key, unit.profile, unit.work)
        if unit.needs.held_by is not None:
            order.work = None
        if unit.parents:
            is_early = unit.assignment is not None and bool(unit.assignment.awaits)
            self._add_inputs(order, self._parents(unit, Need.RESULT), is_early)
            order.sources = {parent.uid: self._working_set.sandbox(parent) for parent in self._parents(unit, Need.FILE)}
        if unit.files is not None:
            candidates = usable_candidates(unit, unit.files, self._working_set.units)
            order.files = replace(unit.files, reads=(), writes=(), delivers=(), candidates=candidates)
        if places:
            order.places, order.ranks = places, places[0].ranks
            nodes = pilot_load.pilot.nodes
            order.devices = tuple(tuple(nodes[place.node].gpus[each] for each in place.devices) for place in places)
        order.resumed = unit.resumes is not None and self._resumes(unit, pilot_load)
        return order

    def _add_inputs(self, order: Run, parents: list[Unit], is_early: bool) -> None:
        inputs: list[Value | None] = []
        for parent in parents:
            if is_early and parent.state is not State.DONE:
                order.awaits += ((len(inputs), parent.uid, parent.attempt),)
                inputs.append(None)
            elif (outcome := parent.outcome) is None or outcome.dropped:
                inputs.append(None)
            elif outcome.result is not None:
                inputs.append(outcome.result)
            else:
                order.printed[len(inputs)] = Printed(
                    outcome.stdout_size, self._working_set.sandbox(parent), parent.work
                )
                inputs.append(outcome.stdout)
        order.inputs = tuple(inputs)

    def _parents(self, unit: Unit, wanted: Need) -> list[Unit]:
        return [self._working_set.units[uid] for uid, need in unit.parents if need is wanted]

    def _resumes(self, unit: Unit, pilot_load: PilotLoad) -> bool:
        """Whether the sandbox in which the unit checkpointed is the one that it has here."""
        if unit.resumes is None:
            return False
        earlier, pilot = self._working_set.pilots[unit.resumes], pilot_load.pilot
        return _host(earlier) == _host(pilot) and earlier.spec.sandbox == pilot.spec.sandbox

    def _stage_in(self, unit: Unit, pilot_load: PilotLoad) -> None:
        pilot_load.inbound.add(unit.uid)
        if pilot_load.pilot.root is not None:
            self._to_transfer[unit.manager, True][unit.uid] = unit

    def start_staging_in(self, pilot_load: PilotLoad) -> None:
        """Queue the transfers that were waiting for the launcher to name the folder of the pilot's sandboxes."""
        for unit in pilot_load.bound.values():
            if unit.state in STAGING_IN:
                self._stage_in(unit, pilot_load)

    def stage_out(self, unit: Unit) -> None:
        self._working_set.move(unit, State.PENDING_OUTPUT_STAGING)
        self._to_transfer[unit.manager, False][unit.uid] = unit

    def start_transfers(self) -> None:
        """Add as many waiting transfers to the step as there are free transfer workers."""
        if not self._to_transfer:
            return
        working_set, busy = self._working_set, Counter(self.transferring.values())
        for pool, waiting in self._to_transfer.items():
            manager, inbound = working_set.managers[pool[0]], pool[1]
            workers = manager.input_transfer_workers if inbound else manager.output_transfer_workers
            for _ in range(min(len(waiting), workers - busy[pool])):
                unit = waiting.popitem(last=False)[1]
                unit.attempt += 1
                working_set.touch_unit(unit)
                working_set.advance(unit, State.STAGING_INPUT if inbound else State.STAGING_OUTPUT)
                self.transferring[unit.uid, unit.attempt] = pool
                sources = {
                    parent.uid: (working_set.pilots.get(parent.pilot or ""), working_set.sandbox(parent))
                    for parent in self._parents(unit, Need.FILE)
                }
                pilot = working_set.pilots[unit.pilot or ""]
                working_set.step.transfers.append(
                    Transfer(replace(unit), inbound, pilot, working_set.sandbox(unit), sources)
                )


def _size(value: Value | None) -> int:
    return 0 if value is None else len(value) if isinstance(value, bytes) else value.size


def _host(pilot: Pilot) -> str | None:
    return urlsplit(pilot.spec.resource).hostname
