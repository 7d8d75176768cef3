"""Which cores and GPU slots each unit gets."""

from functools import lru_cache

from msgspec import Struct

from pilot.model.booking import PARTS, Demand, FreeResources, demand_of
from pilot.model.messages import Run
from pilot.model.records import Node, Place, TakenGpu, profile_of

from .neighbours import Neighbours


class Booking(Struct, frozen=True, gc=False):
    demand: Demand
    place: Place


@lru_cache(maxsize=1024)
def _needs(encoded: bytes, slots_per_gpu: int, ranks: int) -> tuple[Demand, bool, bool]:
    """A profile's demand, whether it can do without its GPUs, and whether its GPU slots fit on one device."""
    profile = profile_of(encoded)
    return demand_of(profile, slots_per_gpu, ranks), profile.gpu_optional, profile.gpu_slots <= slots_per_gpu


class Slots:
    def __init__(self, node: Node, neighbours: Neighbours, slots_per_gpu: int) -> None:
        self._index, self._slots_per_gpu = node.index, slots_per_gpu
        self._free = FreeResources.empty(node)
        self._neighbours, self._most_cores = neighbours, node.cores if neighbours.cores else 0
        self._load: dict[int, int] = {}  # The parts that are booked on each core that this pilot has claimed.
        self._seen: tuple[TakenGpu, ...] = ()
        self._awaited: tuple[TakenGpu, ...] = ()
        self._refused: Run | None = None  # Only other pilots have kept this order from its GPUs.

    def book(self, order: Run) -> Booking | None:
        demand, optional, possible = _needs(order.profile, self._slots_per_gpu, order.ranks)
        devices = self._free.find(demand) if possible else None
        if devices and (devices := self._neighbours.book_gpus(demand, self._free)) is None and not optional:
            self._refused = order
        if devices is None and optional:
            devices = self._free.find(demand := demand.without_gpu())
        if devices is None:
            return None
        self._free.take(demand, devices)
        return Booking(demand, Place(self._index, self._pin(demand.cores), devices, order.ranks))

    def release(self, booking: Booking) -> None:
        if booking.place.devices:
            self._neighbours.release_gpus(booking.demand, booking.place.devices)
        self._give(booking)

    def _give(self, booking: Booking) -> None:
        self._free.give(booking.demand, booking.place.devices)
        cores = booking.place.cores
        for core in cores:
            self._load[core] -= booking.demand.cores // len(cores)

    def rebook(self, booking: Booking, cores: int) -> Booking | None:
        """Change a booking's core parts and keep its memory and GPUs. Return None if the cores are not free."""
        if cores - booking.demand.cores > max(self._free.cores, 0):
            return None
        self._give(booking)
        demand, place = booking.demand._replace(cores=cores), booking.place
        self._free.take(demand, place.devices)
        return Booking(demand, Place(place.node, self._pin(cores), place.devices, place.ranks))

    def lacks_only_gpus(self, order: Run) -> bool:
        if order is self._refused:
            return True
        demand = _needs(order.profile, self._slots_per_gpu, order.ranks)[0]
        return bool(demand.devices) and self._free.find(demand._replace(cores=0, memory=0)) is None

    def release_idle_cores(self) -> None:
        """Claims are kept until this is called, so that brief units need no system call for theirs."""
        for core in [core for core, parts in self._load.items() if not parts]:
            del self._load[core]
            self._neighbours.release_core(core)

    def review_neighbours(self) -> tuple[tuple[int, ...], tuple[TakenGpu, ...]]:
        """Return the devices that other pilots have newly booked, and those of their bookings that units wait for.

        After any change the latter are empty, so that the service orders its waiting units again, if it has any.
        """
        self._neighbours.look()
        taken, refused, self._refused = self._neighbours.taken, self._refused, None
        new, self._seen = tuple(each.device for each in taken if each not in self._seen), taken
        if (awaited := taken if refused is not None or taken == self._awaited else ()) != self._awaited:
            self._neighbours.wait_for(awaited)
            self._awaited = awaited
        return new, awaited

    def _claim_cores(self, parts: int) -> bool:
        """Claim the cores that a unit needs. Return False if other pilots hold them, so that it must run unpinned."""
        load, room = self._load, PARTS - min(parts, PARTS)
        missing = -(-parts // PARTS) - sum(booked <= room for booked in load.values())
        for _ in range(min(missing, self._most_cores - len(load))):
            if (core := self._neighbours.claim_core(load)) is None:
                return False
            load[core] = 0
        return True

    def _pin(self, parts: int) -> tuple[int, ...]:
        load = self._load
        if not parts or not self._most_cores:
            return ()
        if parts == PARTS and load and not load[core := min(load, key=load.__getitem__)]:
            load[core] = parts
            return (core,)
        if not self._claim_cores(parts):
            return ()
        if parts < PARTS:  # Fractions fill one core before they start on the next, to keep the others whole.
            cores = [min(load, key=lambda core: -load[core] if load[core] + parts <= PARTS else load[core])]
        else:
            cores = sorted(sorted(load, key=load.__getitem__)[: -(-parts // PARTS)])
        for core in cores:
            load[core] += parts // len(cores)
        return tuple(cores)
