"""Each actor's replicas and unfinished calls. All of it follows from the records, so none of it is stored."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from pilot.model.reasons import may_overtake
from pilot.model.records import ActorPart, Unit
from pilot.model.states import FINAL

_AHEAD_SECONDS, _MOST_AHEAD, _MOST_BYTES_AHEAD = 0.3, 4000, 64 << 20


class Sent:
    """The calls that have been ordered for one try of a replica, and on which its agent has yet to report."""

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        self.sizes: dict[str, int] = {}  # the bytes that the agent fetches for each call, by uid
        self.size = 0
        self.may_repeat = False  # The latest call has a retry left, which must come before the next call.


class Actor:
    def __init__(self, part: ActorPart, manager: str) -> None:
        self.part, self.manager = part, manager
        self.replicas: dict[str, Unit] = {}  # the unfinished ones
        self.sent: dict[str, Sent] = {}  # by replica, while it has any calls
        self.stopped_at = 0
        self.too_late: list[Unit] = []  # calls that were submitted after it was told to stop
        self._waiting: dict[int, Unit] = {}  # Unbound calls, by `order`. One that has ended is dropped when it is met.
        self._heap: list[int] = []
        self._nested: dict[int, Unit] = {}  # those of them that a unit has submitted
        self._seconds: float | None = None  # a moving average of the calls' durations

    def add_waiting(self, call: Unit) -> None:
        self._waiting[call.order] = call
        heappush(self._heap, call.order)
        if call.spawners:
            self._nested[call.order] = call

    def first_waiting(self) -> Unit | None:
        heap, waiting = self._heap, self._waiting
        while heap:
            if (call := waiting.get(heap[0])) is not None and call.state not in FINAL:
                return call
            waiting.pop(order := heappop(heap), None)
            self._nested.pop(order, None)
        return None

    def in_turn(self, is_blocked: Callable[[Unit], bool]) -> Iterator[Unit]:
        """The calls that may be ordered now. The caller orders each before it asks for the next."""
        while (first := self.first_waiting()) is not None and not is_blocked(first):
            yield first
        if first is None or not self._nested:
            return
        held: set[tuple[str, ...]] = set()  # submitters with a call that must wait
        for _, call in sorted(self._nested.items()):
            if call.state not in FINAL:
                if call.spawners in held or is_blocked(call) or not may_overtake(call, first):
                    held.add(call.spawners)
                else:
                    yield call

    def has_room(self, replica: Unit) -> bool:
        """Whether a replica that is ready may be sent another call."""
        if (sent := self.sent.get(replica.uid)) is None:
            return True
        # Calls that went to an earlier try are on their way back, and must go first.
        if sent.attempt != replica.attempt or sent.may_repeat or self.part.replicas > 1 or self._seconds is None:
            return False
        count = len(sent.sizes)
        return count < _MOST_AHEAD and count * self._seconds < _AHEAD_SECONDS and sent.size < _MOST_BYTES_AHEAD

    def note_sent(self, call: Unit, replica: tuple[str, int], size: int) -> None:
        self._waiting.pop(call.order, None)
        self._nested.pop(call.order, None)
        sent = self.sent.get(replica[0]) or self.sent.setdefault(replica[0], Sent(replica[1]))
        sent.sizes[call.uid] = size
        sent.size += size
        sent.may_repeat |= call.failures < call.needs.retries

    def note_returned(self, call: Unit, replica: str) -> None:
        """The call has ended, or has come back."""
        sent = self.sent[replica]
        sent.size -= sent.sizes.pop(call.uid)
        if not sent.sizes:
            del self.sent[replica]

    def observe(self, seconds: float) -> None:
        self._seconds = seconds if self._seconds is None else 0.9 * self._seconds + 0.1 * seconds

    @property
    def has_calls(self) -> bool:
        return bool(self.sent) or self.first_waiting() is not None


class ActorTable(dict[str, Actor]):
    """The actors that have an unfinished replica or call, by uid."""

    def of(self, unit: Unit) -> Actor:
        part = unit.needs.actor
        assert part is not None
        return self.get(part.uid) or self.setdefault(part.uid, Actor(part, unit.manager))

    def restarts_unasked(self, unit: Unit) -> bool:
        """Whether the unit is a replica that has lost its pilot and has no call. No job is launched for such a one."""
        return unit.tries > 0 and unit.needs.is_replica and not self.of(unit).has_calls
