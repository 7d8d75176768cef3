"""The orders that wait for slots, and which goes next."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import takewhile

from pilot.model.messages import Run
from pilot.model.records import profile_of

from .execution import Fetched, Key, Payload
from .slots import Booking, Slots

_Heap = list[tuple[tuple[int, int, int], int, Key, Run]]


@lru_cache(maxsize=1024)
def _needs_gpu(encoded: bytes) -> bool:
    profile = profile_of(encoded)
    if profile.is_actor_call:  # It books nothing, whatever its fields have been changed to.
        return False
    return profile.uses_gpus and not profile.gpu_optional


class OrderQueue:
    """Orders start strictly by priority and age, except that one which waits for GPUs holds up no CPU work.

    The service does the backfilling, so this queue is short and no order stays in it for long.
    """

    def __init__(self) -> None:
        self._waiting: dict[Key, tuple[float, Fetched]] = {}  # Arrival times and payloads, oldest first.
        self._heaps: tuple[_Heap, _Heap] = ([], [])  # The second holds the orders that need GPUs.

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: Key) -> bool:
        return key in self._waiting

    def add(self, order: Run, payload: Fetched, now: float) -> None:
        self._waiting[order.uid, order.attempt] = now, payload
        self._push(order)

    def remove(self, key: Key) -> bool:
        return self._waiting.pop(key, None) is not None

    def fill(self, key: Key, payload: Fetched) -> None:
        """Give its payload to an order that has kept its place while that was fetched."""
        if key in self._waiting:
            self._waiting[key] = self._waiting[key][0], payload

    def pop_fetched(self) -> tuple[Run, Fetched] | None:
        """Remove the next of orders that book nothing, or return None if it has no payload yet."""
        if not self._prune(heap := self._heaps[0]) or self._waiting[heap[0][2]][1] is None:
            return None
        _, _, key, order = heapq.heappop(heap)
        return order, self._waiting.pop(key)[1]

    def older_than(self, time: float) -> list[Key]:
        return [key for key, _ in takewhile(lambda each: each[1][0] < time, self._waiting.items())]

    def pop_startable(self, slots: Slots) -> tuple[Run, Booking, Fetched] | None:
        """Book slots for the next order and remove it, or return None if it has to wait."""
        (plain, with_gpus), gpus_free = self._heaps, True
        while True:
            self._prune(heap := plain)
            if with_gpus and gpus_free and self._prune(with_gpus) and (not plain or with_gpus[0] < plain[0]):
                heap = with_gpus
            if not heap:
                return None
            _, _, key, order = heap[0]
            if (booking := slots.book(order)) is not None:
                heapq.heappop(heap)
                return order, booking, self._waiting.pop(key)[1]
            if heap is not with_gpus or not slots.lacks_only_gpus(order):
                return None
            gpus_free = False

    def take_like(self, first: Run, limit: int, fits: Callable[[Run, Payload], bool]) -> Iterator[tuple[Run, Payload]]:
        """Yield the next orders, for as long as they have the profile of `first` and fit.

        They still count as queued, but `pop_startable` passes over them until they are put back.
        """
        heap = self._heaps[_needs_gpu(first.profile)]
        while limit and self._prune(heap):
            _, _, key, order = heap[0]
            payload, limit = self._waiting[key][1], limit - 1
            if order.profile != first.profile or not isinstance(payload, Payload) or not fits(order, payload):
                return
            heapq.heappop(heap)
            yield order, payload

    def put_back(self, orders: Iterable[Run]) -> None:
        for order in orders:
            self._push(order)

    def _push(self, order: Run) -> None:
        heap = self._heaps[_needs_gpu(order.profile)]
        heapq.heappush(heap, (order.key, order.order, (order.uid, order.attempt), order))

    def _prune(self, heap: _Heap) -> bool:
        """Drop removed orders from the top of the heap, and return whether any order is left."""
        while heap and heap[0][2] not in self._waiting:
            heapq.heappop(heap)
        return bool(heap)
