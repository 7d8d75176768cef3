"""Orders that were sent ahead of their parents' results, which this agent fills in as those succeed."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from pilot.model.messages import Run

from .execution import Key, Payload

_RESULTS_KEPT = 1024
_LARGEST_KEPT = 16 << 10


class _Waiting(Struct, gc=False):
    order: Run
    payload: Payload
    arrived: float


class EarlyOrders:
    def __init__(self, make_ready: Callable[[Run, Payload], None]) -> None:
        self._make_ready = make_ready
        self._waiting: dict[Key, _Waiting] = {}  # oldest first
        self._children: dict[Key, list[tuple[Key, int]]] = {}  # Each has the position of the result in its inputs.
        self._results: OrderedDict[Key, bytes] = OrderedDict()  # A parent often ends before its child's order arrives.

    def __len__(self) -> int:
        return len(self._waiting)

    def accept(self, order: Run, payload: Payload, now: float, is_unfinished: Callable[[Key], bool]) -> bool:
        """Return False if a parent has gone and left no result here."""
        key, parents = (order.uid, order.attempt), {at: (uid, attempt) for at, uid, attempt in order.awaits}
        if not all(each in self._results or each in self._waiting or is_unfinished(each) for each in parents.values()):
            return False
        self._waiting[key] = _Waiting(order, payload, now)
        for position, parent in parents.items():
            if parent in self._results:
                self._fill(key, position, self._results[parent])
            else:
                self._children.setdefault(parent, []).append((key, position))
        return True

    def succeeded(self, parent: Key, result: bytes) -> bool:
        """Return whether an order was waiting for this result."""
        if len(result) <= _LARGEST_KEPT:
            self._results[parent] = result
            if len(self._results) > _RESULTS_KEPT:
                self._results.popitem(last=False)
        children = self._children.pop(parent, ())
        for child, position in children:
            self._fill(child, position, result)
        return bool(children)

    def remove(self, key: Key) -> bool:
        return self._waiting.pop(key, None) is not None

    def remove_descendants(self, parent: Key) -> Iterator[Key]:
        """Remove and yield the orders that can no longer start, since `parent` leaves no result here."""
        parents = [parent]
        while parents:
            for child, _ in self._children.pop(parents.pop(), ()):
                if self.remove(child):
                    parents.append(child)
                    yield child

    def older_than(self, time: float) -> list[Key]:
        return [key for key, _ in takewhile(lambda each: each[1].arrived < time, self._waiting.items())]

    def _fill(self, key: Key, position: int, result: bytes) -> None:
        if (waiting := self._waiting.get(key)) is not None:
            inputs = (*waiting.payload.inputs[:position], result, *waiting.payload.inputs[position + 1 :])
            waiting.payload = replace(waiting.payload, inputs=inputs)
            if all(inputs[at] is not None for at, _, _ in waiting.order.awaits):
                del self._waiting[key]
                self._make_ready(waiting.order, waiting.payload)
