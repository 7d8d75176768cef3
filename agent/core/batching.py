"""Which calls go to a worker as one batch. Waking agent and worker for each brief call costs more than the call.

The calls of a batch use the worker and the slots of the first, one after another, and stay in the queue until they
start. The worker starts one only within a short window, and only after it has written the previous reply to its
progress pipe. Once the window is over, that pipe therefore tells which call may be running. The others can be taken
back, even from a worker that hangs.
"""

from pilot.model.messages import Run

from .execution import Execution, Payload
from .order_queue import OrderQueue

BATCH_WINDOW = 0.02
_MAX_BATCH = 200


def take_batch(first: Execution, queue: OrderQueue, limit: int) -> list[tuple[Run, Payload]]:
    """Take up to `limit` orders from the head of the queue, for as long as they can run after `first`."""
    # Memory is not sampled during a batch, and ending a batch may count a call as started that was not.
    if first.order.inputs or first.settings.memory_limit is not None or not first.profile.restartable:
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
