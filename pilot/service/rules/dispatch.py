"""The way of a unit from its binding to a pilot until an agent has the order, and back."""

from collections import Counter, OrderedDict, defaultdict
from urllib.parse import urlsplit

from msgspec.structs import replace

from pilot.model.messages import Cancel, Order, Printed, Run
from pilot.model.records import Assignment, Need, Pilot, Place, Unit, Value
from pilot.model.scheduler import LOOK_AHEAD, looked_enough
from pilot.model.states import FINAL, State

from .events import Transfer
from .ledger import Ledger
from .pilot_load import PilotLoad
from .queue import UnitQueue

STAGING_IN = (State.PENDING_INPUT_STAGING, State.STAGING_INPUT)
STAGING_OUT = (State.PENDING_OUTPUT_STAGING, State.STAGING_OUTPUT)


class Dispatch:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.sites = {
            uid: PilotLoad(pilot, ledger.now) for uid, pilot in ledger.pilots.items() if pilot.state not in FINAL
        }
        self.ready: defaultdict[str, UnitQueue] = defaultdict(UnitQueue)  # by manager: unbound, dependencies met
        # By manager and inbound. A plain dict gets slower with each item taken from its front.
        self._to_transfer: defaultdict[tuple[str, bool], OrderedDict[str, Unit]] = defaultdict(OrderedDict)
        self.transferring: dict[tuple[str, int], tuple[str, bool]] = {}  # by uid and attempt

    def restore(self, unit: Unit) -> None:
        """Take up a bound unit where an earlier service left it."""
        if unit.state in STAGING_OUT:
            self._to_transfer[unit.manager, False][unit.uid] = unit
            return
        site = self.sites[unit.pilot or ""]
        site.bound[unit.uid] = unit
        if unit.assignment is not None:
            site.book(unit, unit.assignment, self._ledger.now)
            self._ledger.managers[unit.manager].lending += unit.assignment.lending
        elif unit.state in STAGING_IN:
            self._stage_in(unit, site)
        else:
            site.queue.add(unit)
            if unit.needs.stages_in:
                site.inbound.add(unit.uid)

    def bind(self, unit: Unit, site: PilotLoad) -> None:
        self._ledger.set_pilot(unit, site.pilot.uid)
        site.bound[unit.uid] = unit
        if unit.needs.stages_in and not self._resumes(unit, site):
            self._ledger.advance(unit, State.PENDING_INPUT_STAGING)
            self._stage_in(unit, site)
        else:
            self._ledger.advance(unit, State.PENDING_EXECUTION)
            if not (site.rooms and self._try_order(unit, site)):
                site.queue.add(unit)

    def unbind(self, unit: Unit, visibly: bool = True) -> None:
        """Offer a bound unit to the scheduler again. Unless `visibly`, its state stays: nothing has happened to it."""
        self.withdraw(unit)
        self._ledger.set_pilot(unit, None)
        if visibly:
            self._ledger.move(unit, State.SCHEDULING)
        self.ready[unit.manager].add(unit)

    def withdraw(self, unit: Unit) -> None:
        """Take an unfinished unit out of every queue and booking."""
        if unit.pilot is None:
            self.ready[unit.manager].remove(unit)
            return
        if unit.state in STAGING_IN or unit.state in STAGING_OUT:
            self._to_transfer[unit.manager, unit.state in STAGING_IN].pop(unit.uid, None)
            unit.attempt += 1  # a transfer under way no longer counts
        site = self.sites.get(unit.pilot)
        if site is not None and site.bound.pop(unit.uid, None) is not None:
            site.busy_at = self._ledger.now
            if unit.assignment is not None:
                self.revoke(unit, site)
            else:
                site.queue.remove(unit)
                site.inbound.discard(unit.uid)

    def revoke(self, unit: Unit, site: PilotLoad) -> None:
        """End an order that runs nothing (any more)."""
        assignment, unit.assignment = unit.assignment, None
        assert assignment is not None
        site.unbook(unit, assignment)
        if assignment.lending:
            self._ledger.managers[unit.manager].lending -= 1
        if len(assignment.places) > 1:
            for place in assignment.places:
                self._ledger.send(site.pilot.nodes[place.node].agent, Cancel(unit.uid, unit.attempt))
        self._ledger.touch_unit(unit)

    def tell(self, unit: Unit, order: Order) -> None:
        """Send an order to the agent that runs the unit's command."""
        assert unit.assignment is not None
        self._ledger.send(self._ledger.pilots[unit.pilot or ""].nodes[unit.assignment.places[0].node].agent, order)

    def serve_queues(self) -> None:
        """Drop the last round's holds, then order what waits for a particular pilot, as backfilling would."""
        now = self._ledger.now
        for site in self.sites.values():
            for room in site.rooms:
                room.held = None
            holding, blocked = False, set()
            for unit in site.queue.walk() if site.rooms and site.queue else ():
                if not site.fits(unit, now):
                    self.unbind(unit)
                elif self._try_order(unit, site):
                    site.queue.remove(unit)
                else:
                    holding = holding or self.hold(unit, site)
                    blocked.add(unit.profile)
                    if looked_enough(len(blocked), site.has_free_cores):
                        break
                    site.queue.skip_like(unit, LOOK_AHEAD if unit.estimate and site.has_free_cores() else 0)

    def hold(self, unit: Unit, site: PilotLoad) -> bool:
        if possible := site.can_hold(unit, self._ledger.now):
            for room, demand in site.soonest(unit):
                room.hold(demand)
        return possible

    def _try_order(self, unit: Unit, site: PilotLoad) -> bool:
        now = self._ledger.now
        free = site.free_places(unit, now)
        places = free or site.queue_place(unit, now)
        if places is None:
            return False
        unit.attempt += 1
        unit.assignment = Assignment(places, queued=free is None)
        site.book(unit, unit.assignment, now)
        site.inbound.discard(unit.uid)
        self._ledger.touch_unit(unit)
        if len(places) == 1:
            self._ledger.send(site.pilot.nodes[places[0].node].agent, self.run_order(unit, site))
        else:  # every node books first; the command is ordered once all have
            unit.assignment.unbooked = tuple(place.node for place in places)
            for place in places:
                booking = replace(self.run_order(unit, site), work=None, ranks=place.ranks)
                self._ledger.send(site.pilot.nodes[place.node].agent, booking)
        return True

    def run_order(self, unit: Unit, site: PilotLoad, places: tuple[Place, ...] = ()) -> Run:
        key = (-unit.priority, unit.rank, -unit.depth)
        order = Run(unit.uid, unit.attempt, unit.tries + 1, unit.order, key, unit.profile, unit.work)
        if unit.needs.held_by is not None:
            order.work = None
        if unit.parents:
            self._add_inputs(order, self._parents(unit, Need.RESULT))
            order.sources = {parent.uid: self._ledger.sandbox(parent) for parent in self._parents(unit, Need.FILE)}
        if places:
            order.places, order.ranks = places, places[0].ranks
            nodes = site.pilot.nodes
            order.devices = tuple(tuple(nodes[place.node].gpus[each] for each in place.devices) for place in places)
        order.resumed = unit.resumes is not None and self._resumes(unit, site)
        return order

    def _add_inputs(self, order: Run, parents: list[Unit]) -> None:
        inputs: list[Value | None] = []
        for parent in parents:
            if (outcome := parent.outcome) is None or outcome.dropped:
                inputs.append(None)
            elif outcome.result is not None:
                inputs.append(outcome.result)
            else:
                order.printed[len(inputs)] = Printed(outcome.stdout_size, self._ledger.sandbox(parent), parent.work)
                inputs.append(outcome.stdout)
        order.inputs = tuple(inputs)

    def _parents(self, unit: Unit, wanted: Need) -> list[Unit]:
        return [self._ledger.units[uid] for uid, need in unit.parents if need is wanted]

    def _resumes(self, unit: Unit, site: PilotLoad) -> bool:
        """Whether the sandbox in which the unit checkpointed is the one that it has here."""
        if unit.resumes is None:
            return False
        earlier, pilot = self._ledger.pilots[unit.resumes], site.pilot
        return _host(earlier) == _host(pilot) and earlier.spec.sandbox == pilot.spec.sandbox

    def _stage_in(self, unit: Unit, site: PilotLoad) -> None:
        site.inbound.add(unit.uid)
        if site.pilot.root is not None:
            self._to_transfer[unit.manager, True][unit.uid] = unit

    def site_located(self, site: PilotLoad) -> None:
        """The pilot's sandboxes have a place now, so transfers can begin."""
        for unit in site.bound.values():
            if unit.state in STAGING_IN:
                self._stage_in(unit, site)

    def stage_out(self, unit: Unit) -> None:
        self._ledger.move(unit, State.PENDING_OUTPUT_STAGING)
        self._to_transfer[unit.manager, False][unit.uid] = unit

    def start_transfers(self) -> None:
        if not self._to_transfer:
            return
        ledger, busy = self._ledger, Counter(self.transferring.values())
        for lane, waiting in self._to_transfer.items():
            manager, inbound = ledger.managers[lane[0]], lane[1]
            workers = manager.input_transfer_workers if inbound else manager.output_transfer_workers
            for _ in range(min(len(waiting), workers - busy[lane])):
                unit = waiting.popitem(last=False)[1]
                unit.attempt += 1
                ledger.touch_unit(unit)
                ledger.advance(unit, State.STAGING_INPUT if inbound else State.STAGING_OUTPUT)
                self.transferring[unit.uid, unit.attempt] = lane
                sources = {
                    parent.uid: (ledger.pilots.get(parent.pilot or ""), ledger.sandbox(parent))
                    for parent in self._parents(unit, Need.FILE)
                }
                pilot = ledger.pilots[unit.pilot or ""]
                ledger.step.transfers.append(Transfer(replace(unit), inbound, pilot, ledger.sandbox(unit), sources))


def _host(pilot: Pilot) -> str | None:
    return urlsplit(pilot.spec.resource).hostname
