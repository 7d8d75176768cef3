"""Which cores and GPU slots each unit gets."""

from functools import lru_cache

from msgspec import Struct

from pilot.model.booking import PARTS, Demand, FreeResources, demand_of
from pilot.model.messages import Run
from pilot.model.records import Node, Place, profile_of


class Booking(Struct, frozen=True, gc=False):
    demand: Demand
    place: Place


@lru_cache(maxsize=1024)
def _needs(encoded: bytes, slots_per_gpu: int, ranks: int) -> tuple[Demand, bool, bool]:
    """A profile's demand, whether it can do without its GPUs, and whether its GPU slots fit on one device."""
    profile = profile_of(encoded)
    return demand_of(profile, slots_per_gpu, ranks), profile.gpu_optional, profile.gpu_slots <= slots_per_gpu


class Slots:
    def __init__(self, node: Node, cores: list[int], slots_per_gpu: int) -> None:
        """`cores` are the ids to pin to, if any."""
        self._index, self._slots_per_gpu = node.index, slots_per_gpu
        self._free = FreeResources.empty(node)
        self._load = dict.fromkeys(cores, 0)

    def book(self, order: Run) -> Booking | None:
        demand, optional, possible = _needs(order.profile, self._slots_per_gpu, order.ranks)
        devices = self._free.find(demand) if possible else None
        if devices is None and optional:
            devices = self._free.find(demand := demand.without_gpu())
        if devices is None:
            return None
        self._free.take(demand, devices)
        return Booking(demand, Place(self._index, self._pin(demand.cores), devices, order.ranks))

    def release(self, booking: Booking) -> None:
        self._free.give(booking.demand, booking.place.devices)
        cores = booking.place.cores
        for core in cores:
            self._load[core] -= booking.demand.cores // len(cores)

    def rebook(self, booking: Booking, cores: int) -> Booking | None:
        """Change a booking's core parts and keep its memory and GPUs. Return None if the cores are not free."""
        if cores - booking.demand.cores > max(self._free.cores, 0):
            return None
        self.release(booking)
        demand, place = booking.demand._replace(cores=cores), booking.place
        self._free.take(demand, place.devices)
        return Booking(demand, Place(place.node, self._pin(cores), place.devices, place.ranks))

    def lacks_only_gpus(self, order: Run) -> bool:
        demand = _needs(order.profile, self._slots_per_gpu, order.ranks)[0]
        return bool(demand.devices) and self._free.find(demand._replace(cores=0, memory=0)) is None

    def _pin(self, parts: int) -> tuple[int, ...]:
        load = self._load
        if not parts or not load:
            return ()
        if parts == PARTS:
            load[core := min(load, key=load.__getitem__)] += parts
            return (core,)
        if parts < PARTS:  # Fractions fill one core before they start on the next, to keep the others whole.
            cores = [min(load, key=lambda core: -load[core] if load[core] + parts <= PARTS else load[core])]
        else:
            cores = sorted(sorted(load, key=load.__getitem__)[: -(-parts // PARTS)])
        for core in cores:
            load[core] += parts // len(cores)
        return tuple(cores)
