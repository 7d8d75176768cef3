"""Which calls go to a worker as one batch. Waking agent and worker for each brief call costs more than the call.

The calls of a batch use the worker and the slots of the first, one after another, and stay in the queue until they
start. The worker starts one only within a short window, and only after it has written the previous reply to its
progress pipe. Once the window is over, that pipe therefore tells which call may be running. The others can be taken
back, even from a worker that hangs.
"""

from collections import deque
from collections.abc import Callable

from pilot.model.messages import Run

from . import actions as a
from . import events as e
from .execution import Execution, Payload
from .order_queue import OrderQueue

BATCH_WINDOW = 0.02
_MAX_BATCH = 200


class Batches:
    """The open batches, and the steps that wait until none is open."""

    def __init__(self, act: Callable[[a.Action], None]) -> None:
        self.postponed: deque[Callable[[], None]] = deque()
        self._act = act
        self._open: dict[Execution, OrderQueue] = {}  # Each batch has the queue that its orders are in.

    def send(self, first: Execution, queue: OrderQueue, limit: int, now: float) -> None:
        """Send a call to its worker, with up to `limit` further ones from the head of the queue."""
        if self.postponed or not limit or not (batch := _take_batch(first, queue, limit)):
            self._act(a.SendCall(first))
            return
        first.batch, self._open[first] = deque([order for order, _ in batch]), queue
        self._act(a.SendCall(first, [(order.uid, payload.work.call) for order, payload in batch], now + BATCH_WINDOW))
        self._act(a.SetTimer(BATCH_WINDOW, e.BatchWindowOver(first)))

    def advance(self, execution: Execution, time: float) -> None:
        """Pass an execution on to the next call of its batch, which has started at `time`."""
        assert execution.batch
        execution.order = order = execution.batch.popleft()
        execution.key, execution.started = (order.uid, order.attempt), time
        execution.calls_done += 1
        self._open[execution].remove(execution.key)

    def on_window_over(self, event: e.BatchWindowOver) -> None:
        if event.execution.batch:
            self._act(a.EndBatch(event.execution))

    def close(self, execution: Execution) -> None:
        if (queue := self._open.pop(execution, None)) is not None:
            queue.put_back(execution.batch)
            execution.batch = ()
            while self.postponed and not self._open:
                self.postponed.popleft()()

    def after(self, step: Callable[[], None]) -> None:
        """Take `step` once no batch is open. Until then, a worker may start an order that the core sees as queued."""
        if not self._open:
            step()
            return
        if not self.postponed:
            for execution in self._open:
                self._act(a.EndBatch(execution))
        self.postponed.append(step)

    def in_turn(self, step: Callable[[], None]) -> None:
        """Take `step` after the steps that are postponed."""
        if self.postponed:
            self.postponed.append(step)
        else:
            step()


def _take_batch(first: Execution, queue: OrderQueue, limit: int) -> list[tuple[Run, Payload]]:
    """Take up to `limit` orders from the head of the queue, for as long as they can run after `first`."""
    # Memory is not sampled during a batch, and ending a batch may count a call as started that was not.
    if first.order.inputs or first.settings.memory_limit is not None:
        return []
    if not first.profile.restartable and first.replica is None:  # An actor's calls are lost together in any case.
        return []
    if first.order.files is not None:  # Its files are checked before and after it runs.
        return []
    assert first.payload is not None
    settings, function = first.payload.work.settings, first.payload.work.function

    def fits(order: Run, payload: Payload) -> bool:
        small = isinstance(order.work, bytes) and not order.inputs and order.files is None
        return small and order.number == 1 and payload.work.settings == settings and payload.work.function == function

    return list(queue.take_like(first.order, limit, fits))


def next_batch_limit(finished: Execution, now: float) -> int:
    """How many further calls its worker may be given next time: as many as fill half the window at this speed."""
    fitting = BATCH_WINDOW / 2 * (finished.calls_done + 1) / max(now - finished.booked, 1e-6)
    # The limit at most doubles. A call that prints ends its batch, so such calls must not take many others along.
    return min(int(fitting), 2 * finished.calls_done + 1, _MAX_BATCH)
