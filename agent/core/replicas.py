"""The actors' replicas on this node: which call each runs next, and how the end of its process is reported.

A replica's execution holds the slots and the process. Each of its calls is an execution too, which books nothing.
"""

from msgspec.structs import replace

from pilot.model.booking import Demand
from pilot.model.messages import Cause, Run

from .batching import BATCH_WINDOW
from .execution import Execution, Fetched, Key, Phase, Result
from .order_queue import OrderQueue
from .slots import Booking

CANCEL_WAIT = 1.0  # A cancelled call has this long to return, since stopping it ends its actor's process.
_NOTHING = Demand(0)


class Replica:
    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.calls = OrderQueue()  # A call has no payload while that is being fetched.
        self.ready = False  # Its constructor has returned.
        self.recalled = False  # It starts no further call.
        self.retired = False  # Its process has been told to exit.
        self.current: Execution | None = None
        self.culprit: Execution | None = None  # The call during which its process ended.
        self.call_ended_at = 0.0

    @property
    def is_free(self) -> bool:
        execution = self.execution
        alive = execution.phase is Phase.RUNNING and execution.stopped_for is None and not self.retired
        return self.ready and alive and self.current is None

    @property
    def call_booking(self) -> Booking:
        return Booking(_NOTHING, self.execution.booking.place)

    def call_ended(self, now: float) -> None:
        if self.execution.phase is not Phase.RUNNING:
            self.culprit = self.current
        self.current, self.call_ended_at = None, now

    def loss(self, result: Result) -> tuple[str, Result] | None:
        """If its process was lost, so that the constructor must run again: the reason, and the result to report."""
        stopped_for, call = self.execution.stopped_for, self.current or self.culprit
        if stopped_for is not None and not (self.ready and stopped_for[0] is Cause.FAILED):
            return None
        if stopped_for is None and not result.crashed:
            return None
        reason = stopped_for[1] if stopped_for is not None else result.failure or ""
        if call is None:
            return reason, replace(result, crashed=True)
        # The loss counts against the call, so that one bad call does not use up the actor's tries.
        if call.stopped_for is not None:
            return f"its process was ended to stop {call.key[0]}: {call.stopped_for[1]}", replace(result, crashed=False)
        return f"{reason}, during {call.key[0]}", replace(result, crashed=False)


def lost_call(call: Execution, result: Result) -> tuple[str, Result] | None:
    """If an actor's call has lost its process, so that it must run again: the reason, and the result to report."""
    assert call.replica is not None
    if call.stopped_for is not None or not result.crashed:
        return None
    if (stopped_for := call.replica.stopped_for) is None:
        return result.failure or "", result
    return f"its actor was stopped: {stopped_for[1]}", replace(result, crashed=stopped_for[0] is Cause.FAILED)


class Replicas(dict[Key, Replica]):
    def accept(self, order: Run, payload: Fetched, now: float) -> bool:
        """Queue a call, unless its replica has ended."""
        if (replica := self.get(order.replica or ("", 0))) is not None:
            replica.calls.add(order, payload, now)
        return replica is not None

    def fetched(self, order: Run, payload: Fetched) -> None:
        if (replica := self.get(order.replica or ("", 0))) is not None:
            replica.calls.fill((order.uid, order.attempt), payload)

    def remove_call(self, key: Key) -> bool:
        return any(replica.calls.remove(key) for replica in self.values())

    def of_call(self, execution: Execution) -> Replica | None:
        return None if execution.replica is None else self.get(execution.replica.key)

    def brief_calls(self, now: float) -> int:
        """How many calls are queued on the replicas whose calls are ending in quick succession."""
        return sum(len(each.calls) for each in self.values() if now - each.call_ended_at < 2 * BATCH_WINDOW)
