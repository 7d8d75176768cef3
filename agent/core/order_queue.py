"""The orders that wait for slots, and which goes next. No I/O."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import takewhile

from pilot.model.messages import Run
from pilot.model.records import profile_of

from ..link.link import Payload
from .slots import Booking, Slots

Key = tuple[str, int]  # uid and attempt
_Heap = list[tuple[tuple[int, int, int], int, Key, Run]]


@lru_cache(maxsize=1024)
def _needs_gpu(encoded: bytes) -> bool:
    profile = profile_of(encoded)
    return bool(profile.gpus or profile.gpu_slots or profile.gpu_memory) and not profile.gpu_optional


class OrderQueue:
    """Strictly by priority and age, except that a wait for GPUs holds up no CPU work.

    It is short, and an order does not stay long: the service does the backfilling.
    """

    def __init__(self) -> None:
        self._waiting: dict[Key, tuple[float, Payload | str | None]] = {}  # oldest first, with the time of arrival
        self._heaps: tuple[_Heap, _Heap] = ([], [])  # without, with GPUs

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, order: Run, payload: Payload | str | None, now: float) -> None:
        self._waiting[order.uid, order.attempt] = now, payload
        self._push(order)

    def remove(self, key: Key) -> bool:
        return self._waiting.pop(key, None) is not None

    def older_than(self, time: float) -> list[Key]:
        return [key for key, _ in takewhile(lambda each: each[1][0] < time, self._waiting.items())]

    def startable(self, slots: Slots) -> Iterator[tuple[Run, Booking, Payload | str | None]]:
        (plain, with_gpus), gpus_free = self._heaps, True
        while True:
            self._prune(heap := plain)
            if with_gpus and gpus_free and self._prune(with_gpus) and (not plain or with_gpus[0] < plain[0]):
                heap = with_gpus
            if not heap:
                return
            _, _, key, order = heap[0]
            if (booking := slots.book(order)) is not None:
                heapq.heappop(heap)
                yield order, booking, self._waiting.pop(key)[1]
            elif heap is with_gpus and slots.lacks_only_gpus(order):
                gpus_free = False
            else:
                return

    def take_like(self, first: Run, most: int, fits: Callable[[Run, Payload], bool]) -> Iterator[tuple[Run, Payload]]:
        """The next orders, while they have the profile of `first` and fit. They wait on until removed or put back."""
        heap = self._heaps[_needs_gpu(first.profile)]
        while most and self._prune(heap):
            _, _, key, order = heap[0]
            payload, most = self._waiting[key][1], most - 1
            if order.profile != first.profile or not isinstance(payload, Payload) or not fits(order, payload):
                return
            heapq.heappop(heap)
            yield order, payload

    def put_back(self, orders: deque[Run]) -> None:
        while orders:
            self._push(orders.pop())

    def _push(self, order: Run) -> None:
        heap = self._heaps[_needs_gpu(order.profile)]
        heapq.heappush(heap, (order.key, order.order, (order.uid, order.attempt), order))

    def _prune(self, heap: _Heap) -> bool:
        while heap and heap[0][2] not in self._waiting:
            heapq.heappop(heap)
        return bool(heap)
