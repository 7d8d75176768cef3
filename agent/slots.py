"""Which cores and GPU slots each unit gets, and which queued unit goes next. No I/O."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from pilot.model.books import PARTS, Books, Demand, demand_of
from pilot.model.messages import Run
from pilot.model.records import Node, Place, profile_of


class Booking(NamedTuple):
    demand: Demand
    place: Place


class Slots:
    def __init__(self, node: Node, cores: list[int], slots_per_gpu: int) -> None:
        """`cores` are the ids to pin to, if any."""
        self._index, self._slots_per_gpu = node.index, slots_per_gpu
        self._books = Books.empty(node)
        self._load = dict.fromkeys(cores, 0)

    def book(self, order: Run) -> Booking | None:
        profile = profile_of(order.profile)
        demand = demand_of(profile, self._slots_per_gpu, order.ranks)
        devices = self._books.find(demand) if profile.gpu_slots <= self._slots_per_gpu else None
        if devices is None and profile.gpu_optional:
            devices = self._books.find(demand := demand.without_gpu())
        if devices is None:
            return None
        self._books.take(demand, devices)
        return Booking(demand, Place(self._index, self._pin(demand.cores), devices, order.ranks))

    def release(self, booking: Booking) -> None:
        self._books.give(booking.demand, booking.place.devices)
        cores = booking.place.cores
        for core in cores:
            self._load[core] -= booking.demand.cores // len(cores)

    def rebook(self, booking: Booking, cores: int) -> Booking | None:
        """Keep the memory and GPUs of a booking, with another number of core parts; None if they are not free."""
        if cores - booking.demand.cores > max(self._books.cores, 0):
            return None
        self.release(booking)
        demand, place = booking.demand._replace(cores=cores), booking.place
        self._books.take(demand, place.devices)
        return Booking(demand, Place(place.node, self._pin(cores), place.devices, place.ranks))

    def lacks_only_gpus(self, order: Run) -> bool:
        demand = demand_of(profile_of(order.profile), self._slots_per_gpu, order.ranks)
        return bool(demand.devices) and self._books.find(demand._replace(cores=0, memory=0)) is None

    def _pin(self, parts: int) -> tuple[int, ...]:
        load = self._load
        if not parts or not load:
            return ()
        if parts == PARTS:
            cores = [min(load, key=load.__getitem__)]
        elif parts < PARTS:  # fractions fill one core before they start on the next, to keep the others whole
            cores = [min(load, key=lambda core: -load[core] if load[core] + parts <= PARTS else load[core])]
        else:
            cores = sorted(sorted(load, key=load.__getitem__)[: -(-parts // PARTS)])
        for core in cores:
            load[core] += parts // len(cores)
        return tuple(cores)


class OrderQueue:
    """Orders that wait for slots, strictly by priority and age, except that a wait for GPUs holds up no CPU work.

    It is short, and an order does not stay long: the service does the backfilling.
    """

    def __init__(self) -> None:
        self.arrived: dict[tuple[str, int], float] = {}  # oldest first
        self._heaps: tuple[list[tuple[tuple[int, int, int], int, int, Run]], ...] = ([], [])  # without, with GPUs

    def add(self, order: Run, now: float) -> None:
        profile = profile_of(order.profile)
        needs_gpu = bool(profile.gpus or profile.gpu_slots or profile.gpu_memory) and not profile.gpu_optional
        heapq.heappush(self._heaps[needs_gpu], (order.key, order.order, order.attempt, order))
        self.arrived[order.uid, order.attempt] = now

    def remove(self, key: tuple[str, int]) -> bool:
        return self.arrived.pop(key, None) is not None

    def startable(self, slots: Slots) -> Iterator[tuple[Run, Booking]]:
        heaps = self._heaps
        while heaps := tuple(heap for heap in heaps if self._prune(heap)):
            heap = heaps[0] if len(heaps) == 1 or heaps[0][0] < heaps[1][0] else heaps[1]
            order = heap[0][3]
            if (booking := slots.book(order)) is not None:
                heapq.heappop(heap)
                del self.arrived[order.uid, order.attempt]
                yield order, booking
            elif len(heaps) == 2 and heap is heaps[1] and slots.lacks_only_gpus(order):
                heaps = heaps[:1]
            else:
                return

    def _prune(self, heap: list[tuple[tuple[int, int, int], int, int, Run]]) -> bool:
        while heap and (heap[0][3].uid, heap[0][3].attempt) not in self.arrived:
            heapq.heappop(heap)
        return bool(heap)
