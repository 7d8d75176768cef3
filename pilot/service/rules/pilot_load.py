"""What the service knows of one pilot that has not ended: its units, and where on its nodes another could go."""

import math

from pilot.model.booking import Demand, FreeResources, demand_of
from pilot.model.fit import misfit, nodes_of, spans_nodes, spread, time_needed, working_time
from pilot.model.records import Assignment, Pilot, Place, Unit
from pilot.model.states import State

from .node_load import BRIEF, NodeLoad, Tenant
from .queue import UnitQueue


class PilotLoad:
    def __init__(self, pilot: Pilot, now: float) -> None:
        self.pilot = pilot
        self.bound: dict[str, Unit] = {}  # staging in, in `queue`, or ordered
        self.queue = UnitQueue()  # bound, and waiting to be ordered
        self.inbound: set[str] = set()  # units with files to stage in that are not yet ordered
        self.interrupted: list[Unit] = []  # units that spanned its nodes, and were stopped as it began to end
        self.rooms: list[NodeLoad] = []
        self.busy_at = now  # when a unit last left it
        self.kept_at = now  # when work or an attached script last kept it from idling out
        self.since = now  # when it began to end
        self.running_since: float | None = None  # by its launcher's word
        self.refresh()

    def refresh(self) -> None:
        """Take in the pilot's nodes, once it is Active."""
        self.rooms = [NodeLoad(node) for node in self.pilot.nodes] if self.pilot.state is State.ACTIVE else []
        self._fits: dict[bytes, bool] = {}
        self._demands: dict[bytes, tuple[Demand, ...]] = {}

    def fits(self, unit: Unit, now: float) -> bool:
        if not self.suits(unit):
            return False
        left, seconds = self.time_left(now), self.pilot.spec.seconds
        return left is None or time_needed(unit, working_time(seconds) if seconds else left) <= left

    def suits(self, unit: Unit) -> bool:
        """It could run the unit, time aside."""
        if (fits := self._fits.get(unit.profile)) is None:
            pilot = self.pilot
            fits = self._fits[unit.profile] = misfit(unit.needs, pilot.uid, pilot.spec, nodes_of(pilot)) is None
        return fits

    def time_left(self, now: float) -> float | None:
        if self.pilot.ends_at is not None:
            return self.pilot.ends_at - now
        return working_time(self.pilot.spec.seconds) if self.pilot.spec.seconds else None

    def has_free_cores(self) -> bool:
        return any(room.books.cores > 0 for room in self.rooms)

    def free_places(self, unit: Unit, now: float) -> tuple[Place, ...] | None:
        """Where a unit that fits could start now."""
        ends = now + unit.estimate if unit.estimate else math.inf
        rooms = self.rooms
        if unit.suspect or not unit.needs.restartable:  # units in the agent's queue would take the free slot first
            rooms = [room for room in rooms if not room.queued]
        if not (demands := self._single(unit)):
            free = [room.free(ends) if room in rooms else FreeResources(0, 0, [], []) for room in self.rooms]
            shares = spread(unit.needs, self.pilot.spec.slots_per_gpu, free)
            if shares is None:
                return None
            return tuple(
                Place(node, (), free[node].find(self._demand(unit, ranks)) or (), ranks) for node, ranks in shares
            )
        if len(rooms) > 1:
            rooms = sorted(rooms, key=lambda room: -room.books.cores)
        for demand in demands:
            for room in rooms:
                if (devices := room.free(ends).find(demand)) is not None:
                    return (Place(room.node.index, (), devices),)
        return None

    def queue_place(self, unit: Unit, now: float) -> tuple[Place, ...] | None:
        """The node on whose agent a unit that fits could wait a moment for a slot."""
        if unit.suspect or not unit.needs.restartable or (unit.estimate or 0) > 4 * BRIEF:
            return None
        for room in self.rooms:
            # A kind has a pace only where it has run, so it fits that node.
            if room.can_queue(unit.profile, now) and self._single(unit):
                return (Place(room.node.index),)
        return None

    def can_hold(self, unit: Unit, now: float) -> bool:
        """Whether a place that is kept for the unit will come free while it can still use it."""
        if not self.rooms or not self.fits(unit, now):
            return False
        for room, demand in self.soonest(unit):
            when, books = room.forecast(demand)
            if books.find(demand) is None or (now < when < math.inf and not self.fits(unit, when)):
                return False
        return True

    def soonest(self, unit: Unit) -> list[tuple[NodeLoad, Demand]]:
        """The rooms in which a unit that fits will start soonest, with what it needs in each."""
        if demands := self._single(unit):
            demand = demands[-1]
            rooms = self.rooms
            if len(rooms) > 1:
                rooms = [room for room in rooms if FreeResources.empty(room.node).find(demand) is not None]
                rooms = [room for room in rooms if room.forecast(demand)[1].find(demand) is not None] or rooms
            return [(min(rooms, key=lambda room: room.forecast(demand)[0]), demand)]
        shares = spread(
            unit.needs, self.pilot.spec.slots_per_gpu, [FreeResources.empty(room.node) for room in self.rooms]
        )
        return [(self.rooms[node], self._demand(unit, ranks)) for node, ranks in shares or ()]

    def book(self, unit: Unit, assignment: Assignment, now: float) -> None:
        for place in assignment.places:
            room = self.rooms[place.node]
            if assignment.queued and assignment.started is None:
                room.queued += 1
                continue
            demand = self._demand(unit, place.ranks)
            if not place.devices:
                demand = demand.without_gpu()
            if assignment.lending:
                demand = demand._replace(cores=0)
            ends = (assignment.started or now) + unit.estimate if unit.estimate else math.inf
            stays = assignment.lending or unit.needs.held_by is not None
            room.take(unit.uid, Tenant(demand, place.devices, ends, stays))

    def unbook(self, unit: Unit, assignment: Assignment) -> None:
        for place in assignment.places:
            if assignment.queued and assignment.started is None:
                self.rooms[place.node].queued -= 1
            else:
                self.rooms[place.node].release(unit.uid)

    def _demand(self, unit: Unit, ranks: int = 0) -> Demand:
        return demand_of(unit.needs, self.pilot.spec.slots_per_gpu, ranks)

    def _single(self, unit: Unit) -> tuple[Demand, ...]:
        """What the unit could take on one node, best first; nothing if it has to span several."""
        if (demands := self._demands.get(unit.profile)) is None:
            profile, demand = unit.needs, self._demand(unit)
            demands = tuple([demand, demand.without_gpu()] if profile.gpu_optional else [demand])
            if profile.gpu_slots > self.pilot.spec.slots_per_gpu:
                demands = demands[1:]
            if spans_nodes(profile, self.pilot.spec) and all(
                FreeResources.empty(room.node).find(demands[-1]) is None for room in self.rooms
            ):
                demands = ()
            self._demands[unit.profile] = demands
        return demands
