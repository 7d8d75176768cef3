"""What the service knows of one pilot that has not ended: its units, and where on its nodes another could go."""

import math
from bisect import bisect_left
from collections.abc import Collection
from operator import attrgetter

from pilot.model.booking import Demand, FreeResources, demand_of
from pilot.model.fit import fits_beside, misfit, nodes_of, spans_nodes, spread, time_needed, working_time
from pilot.model.records import Assignment, Node, Pilot, Place, Unit, family_of, profile_of
from pilot.model.states import State

from .events import AgentEnded
from .node_index import NodeIndex, free_cores
from .node_load import BRIEF, Booking, NodeLoad
from .queue import UnitQueue

_PROFILES_KEPT = 1 << 14
_NOTHING = FreeResources(0, 0, [], [])


class PilotLoad:
    def __init__(self, pilot: Pilot, now: float) -> None:
        self.pilot = pilot
        self.bound: dict[str, Unit] = {}  # staging in, in `queue`, or ordered
        self.queue = UnitQueue()  # bound, and waiting to be ordered
        self.inbound: set[str] = set()  # units that stage files in and are not yet ordered
        self.interrupted: list[Unit] = []  # units that spanned its nodes, and were stopped as it began to end
        self.node_loads: list[NodeLoad] = []
        self._held: list[NodeLoad] = []
        self._replicas: dict[str, Unit] = {}  # actors' replicas that are booked here, and stay until they are stopped
        self.replicas_ended = 0  # Each may let the pilot suit more units.
        self.last_busy_at = now  # when a unit last left it
        self.last_needed_at = now  # when work or an attached script last kept it from idling out
        self.ending_since = now  # when it was told to stop, or later when its job was cancelled
        self.running_since: float | None = None  # when its launcher first saw its job running
        self._reserved: dict[str, int] = {}
        self.refused = False  # Its job was refused for now, and will be submitted again.
        self.resource_worked = False  # An earlier pilot on its resource has run units.
        self.seen_at = -math.inf  # when its launcher last saw its job running
        self.excused_since: float | None = None  # since when its job is suspended or cannot be asked about
        self.suspended = False
        self.silent_since: dict[str, float] = {}  # by agent: when its lease was found to have run out
        self.ending_nodes = {node.index: now for node in pilot.nodes if node.ending and not node.gone}  # since when
        self.failed_agents: dict[str, AgentEnded] = {}  # by supervisor: those that never reported
        self.refresh()

    def refresh(self) -> None:
        """Rebuild the node loads and the caches from the pilot's record. A pilot has node loads once it is Active."""
        self.node_loads = [NodeLoad(node) for node in self.pilot.nodes] if self.pilot.state is State.ACTIVE else []
        self.refresh_usable()
        self.reserve(self._reserved)

    def refresh_usable(self) -> None:
        """Call this when a node can no longer be given units."""
        self.usable = [node_load for node_load in self.node_loads if node_load.node.usable]
        for node_load in self.node_loads:
            node_load.watchers, node_load.may_queue_more = [], {}
        self.index = NodeIndex(self.usable)
        nodes = [node_load.node for node_load in self.usable]
        self.cores, self.memory = sum(node.cores for node in nodes), sum(node.memory for node in nodes)
        self.gpus = sum(len(node.gpus) for node in nodes)
        self._fits: dict[bytes, bool] = {}
        self._demands: dict[bytes, tuple[Demand, ...]] = {}
        self._spans: dict[bytes, list[tuple[NodeLoad, Demand]]] = {}
        self._most_memory: dict[bytes, int] = {}  # by family

    def reserve(self, memory: dict[str, int]) -> None:
        """Book this much memory, by host, for the service and the store."""
        self._reserved = memory
        for node_load in self.node_loads:
            node_load.reserved = memory.get(node_load.node.host, 0)

    @property
    def is_queued(self) -> bool:
        """Whether it is wanted, and its job waits to be accepted or started by a batch system."""
        pilot = self.pilot
        return pilot.live and (self.refused or (pilot.batch and self.running_since is None and not pilot.nodes))

    @property
    def is_held_back(self) -> bool:
        """Whether it may be idle although units wait that it could run."""
        return self.suspended or any(node_load.suspect for node_load in self.usable)

    def set_suspended(self, suspended: bool) -> None:
        self.suspended = suspended
        for node_load in self.node_loads:
            node_load.suspended = suspended

    def units_on(self, node: Node) -> list[Unit]:
        """The units that have been ordered on the node, wholly or in part."""
        ordered = ((unit, unit.assignment) for unit in self.bound.values() if unit.assignment is not None)
        return [unit for unit, assignment in ordered if any(place.node == node.index for place in assignment.places)]

    def fits(self, unit: Unit, now: float) -> bool:
        """Whether the pilot could run the unit if it were idle, and has the time left for it."""
        if not (self._fits.get(unit.profile) or self.suits(unit)):
            return False
        return (not self.pilot.spec.seconds and self.pilot.ends_at is None) or self._has_time(unit, now)

    def fits_without(self, unit: Unit, hosts: Collection[str], now: float) -> bool:
        """Whether the unit would fit if the pilot lacked these hosts. Its own `avoid` plays no part."""
        return self._suits_without(unit, hosts) and self._has_time(unit, now)

    def _has_time(self, unit: Unit, now: float) -> bool:
        seconds, left = self.pilot.spec.seconds, self.time_left(now)
        return left is None or time_needed(unit, working_time(seconds) if seconds else left) <= left

    def suits(self, unit: Unit) -> bool:
        """Whether the pilot could run the unit if it were idle but for its actors, regardless of time."""
        if (fits := self._fits.get(unit.profile)) is None:
            if len(self._fits) > _PROFILES_KEPT:
                self._fits, self._demands, self._spans, self._most_memory = {}, {}, {}, {}
            needs = unit.needs
            if self._replicas or spans_nodes(needs, self.pilot.spec):
                fits = self._suits_without(unit, needs.avoid)
            else:
                fits = needs.memory <= self._most_memory_for(family_of(unit.profile))
            self._fits[unit.profile] = fits
        return fits

    def _most_memory_for(self, family: bytes) -> int:
        """The most memory that a unit of this family could have on one node; -1 if none would fit."""
        if (most := self._most_memory.get(family)) is None:
            needs, spec, most = profile_of(family), self.pilot.spec, -1
            nodes = [node for node in nodes_of(self.pilot) if node.host not in needs.avoid]
            if misfit(needs, self.pilot.uid, spec, nodes) is None:
                demand = demand_of(needs, spec.slots_per_gpu)
                demand = demand.without_gpu() if needs.gpu_optional else demand
                most = max(node.memory for node in nodes if FreeResources.empty(node).find(demand) is not None)
            self._most_memory[family] = most
        return most

    def _suits_without(self, unit: Unit, hosts: Collection[str]) -> bool:
        nodes = [node for node in nodes_of(self.pilot) if node.host not in hosts]
        if misfit(unit.needs, self.pilot.uid, self.pilot.spec, nodes) is not None:
            return False
        return not self._replicas or fits_beside(unit.needs, self.pilot, self._replicas.values())

    def _nodes_for(self, unit: Unit) -> list[NodeLoad]:
        avoid = unit.needs.avoid
        return [each for each in self.usable if each.node.host not in avoid] if avoid else self.usable

    def time_left(self, now: float) -> float | None:
        if self.pilot.ends_at is not None:
            return self.pilot.ends_at - now
        return working_time(self.pilot.spec.seconds) if self.pilot.spec.seconds else None

    @property
    def lacks_gpus(self) -> bool:
        """Whether other pilots hold some of its GPUs, so that units may wait for it although it is idle."""
        return any(node.taken for node in self.pilot.nodes)

    def has_free_cores(self) -> bool:
        return self.index.total(free_cores) > 0

    def free_places(self, unit: Unit, now: float) -> tuple[Place, ...] | None:
        """Where a unit that fits could start now."""
        demands = self._one_node_demands(unit)
        if self.index.total(free_cores) < (demands[0] if demands else self._demand(unit)).cores - len(self.usable):
            return None  # Most calls end here. The margin is for rounding on each node.
        ends = now + unit.estimate if unit.estimate else math.inf
        if not demands:
            free = [each.available(ends) if _is_open(each, unit) else _NOTHING for each in self.node_loads]
            shares = spread(unit.needs, self.pilot.spec.slots_per_gpu, free)
            if shares is None:
                return None
            return tuple(
                Place(node, (), free[node].find(self._demand(unit, ranks)) or (), ranks) for node, ranks in shares
            )
        for demand in demands:
            for node_load in self.index.with_room(demand):
                if (devices := node_load.available(ends).find(demand)) is not None and _is_open(node_load, unit):
                    return (Place(node_load.node.index, (), devices),)
        return None

    def queue_place(self, unit: Unit, now: float) -> tuple[Place, ...] | None:
        """The node on whose agent a unit that fits could wait a moment for a slot."""
        needs = unit.needs
        if unit.suspect or not needs.restartable or (unit.estimate and unit.estimate > 4 * BRIEF):
            return None
        for node_load in self.index.with_place_in_line(family_of(unit.profile), now):
            # The family has run on the node, so only its memory is in doubt. The agent does not know of `reserved`.
            if needs.memory and (node_load.reserved or needs.memory > node_load.node.memory):
                continue
            if node_load.held is None and node_load.admits(unit) and node_load.node.host not in needs.avoid:
                return node_load.queue_places if self._one_node_demands(unit) else None
        return None

    def memory_for(self, unit: Unit, now: float | None) -> float:
        """No unit of this one's family with more memory could start or queue here at `now`, or ever if that is None."""
        if spans_nodes(unit.needs, self.pilot.spec):
            return math.inf
        family = family_of(unit.profile)
        most = self._most_memory_for(family)
        if now is None or most < 0:
            return most
        if not self.node_loads:
            return -1
        if any(node_load.held is None for node_load in self.index.with_place_in_line(family, now)):
            return most
        demand = self._one_node_demands(unit)[-1]._replace(memory=0)
        return self.index.most_memory(demand, -math.inf if unit.needs.estimated else math.inf) if demand.cores else most

    def can_hold(self, unit: Unit, now: float) -> bool:
        """Whether a place that is held for the unit will come free while the pilot still has time for it."""
        if not self.node_loads or not self.fits(unit, now):
            return False
        for node_load, demand in self.soonest(unit):
            when, free = node_load.forecast(demand)
            if (
                not node_load.admits(unit)
                or free.find(demand) is None
                or (now < when < math.inf and not self.fits(unit, when))
            ):
                return False
        return True

    def soonest(self, unit: Unit) -> list[tuple[NodeLoad, Demand]]:
        """The nodes on which a unit that fits will start soonest, with what it needs on each."""
        if demands := self._one_node_demands(unit):
            return [(self.index.soonest(demands[-1], unit.needs.avoid), demands[-1])]
        if (span := self._spans.get(unit.profile)) is None:
            node_loads = self._nodes_for(unit)
            shares = spread(unit.needs, self.pilot.spec.slots_per_gpu, [each.whole for each in node_loads]) or ()
            span = self._spans[unit.profile] = [(node_loads[node], self._demand(unit, ranks)) for node, ranks in shares]
        return span

    def hold(self, unit: Unit) -> None:
        """Hold a place for a unit where it can start soonest."""
        for node_load, demand in self.soonest(unit):
            node_load.hold(demand)
            self._held.append(node_load)

    def drop_holds(self) -> None:
        while self._held:
            self._held.pop().held = None

    def confirm(self, unit: Unit, assignment: Assignment, place: Place, now: float) -> None:
        """Take the place that one of several nodes has booked for a unit, without touching its other bookings."""
        places, unbooked = assignment.places, assignment.unbooked  # Both are sorted by node.
        at = bisect_left(places, place.node, key=attrgetter("node"))
        if at < len(places) and places[at].node == place.node:
            assignment.places = places[:at] + (place,) + places[at + 1 :]  # noqa: RUF005
            self.node_loads[place.node].release(unit.uid)
            self._book_place(unit, assignment, place, now)
        at = bisect_left(unbooked, place.node)
        if unbooked[at : at + 1] == (place.node,):
            assignment.unbooked = unbooked[:at] + unbooked[at + 1 :]

    def book(self, unit: Unit, assignment: Assignment, now: float) -> None:
        if assignment.replica is not None:  # An actor's call uses its replica's slots.
            return
        for place in assignment.places:
            if assignment.queued and assignment.started is None:
                self.node_loads[place.node].queued += 1
            else:
                self._book_place(unit, assignment, place, now)

    def _book_place(self, unit: Unit, assignment: Assignment, place: Place, now: float) -> None:
        demand = self._demand(unit, place.ranks)
        if demand.devices and not place.devices:
            demand = demand.without_gpu()
        if assignment.lending:
            demand = demand._replace(cores=0)
        ends = (assignment.started or now) + unit.estimate if unit.estimate else math.inf
        needs = unit.needs
        indefinite = assignment.lending or needs.held_by is not None or needs.actor is not None
        if needs.actor is not None:
            self._replicas[unit.uid], self._fits = unit, {}
        self.node_loads[place.node].take(unit.uid, Booking(demand, place.devices, ends, indefinite))

    def unbook(self, unit: Unit, assignment: Assignment) -> None:
        if assignment.replica is not None:
            return
        if self._replicas and self._replicas.pop(unit.uid, None) is not None:
            self._fits, self.replicas_ended = {}, self.replicas_ended + 1
        for place in assignment.places:
            if assignment.queued and assignment.started is None:
                self.node_loads[place.node].unqueue()
            else:
                self.node_loads[place.node].release(unit.uid)

    def _demand(self, unit: Unit, ranks: int = 0) -> Demand:
        return demand_of(unit.needs, self.pilot.spec.slots_per_gpu, ranks)

    def _one_node_demands(self, unit: Unit) -> tuple[Demand, ...]:
        """What the unit could take on one node, best first; nothing if it has to span several."""
        if (demands := self._demands.get(unit.profile)) is None:
            profile, demand = unit.needs, self._demand(unit)
            demands = tuple([demand, demand.without_gpu()] if profile.gpu_optional else [demand])
            if profile.gpu_slots > self.pilot.spec.slots_per_gpu:
                demands = demands[1:]
            if spans_nodes(profile, self.pilot.spec) and all(
                node_load.whole.find(demands[-1]) is None for node_load in self._nodes_for(unit)
            ):
                demands = ()
            self._demands[unit.profile] = demands
        return demands


def _is_open(node_load: NodeLoad, unit: Unit) -> bool:
    """Whether the unit may have a free slot of the node."""
    needs, node = unit.needs, node_load.node
    if node_load.queued and (unit.suspect or not needs.restartable):  # Those in the queue would take the slot first.
        return False
    return node.usable and node.host not in needs.avoid and node_load.admits(unit)
