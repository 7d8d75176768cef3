"""Sends brief calls to a worker many at a time, since waking agent and worker for each costs more than the call.

The orders that follow a job inherit its worker and slots, one after another. The worker starts a follower only
within a short lease, and only after it has put the last call's reply on its trail. So once the lease is over, the
trail tells which call may be running, and the rest can be had back even from a worker that hangs.
"""

import time
from collections import deque

from pilot.model.messages import Cause, Run
from pilot.system.linux import steady_time

from ..core.order_queue import OrderQueue
from ..core.slots import Booking
from ..job import Host
from ..link.link import Payload
from ..processes import Tree
from .job import FunctionJob
from .pool import WorkerPool, WorkerProcess
from .protocol import Answer, Call, Reply, Skipped

LEASE = 0.02
_MOST_FOLLOWERS = 200


class Convoy(FunctionJob):
    _call: Call
    _passed = 0  # calls that have made way for a follower

    def __init__(
        self, host: Host, order: Run, booking: Booking, payload: Payload, pool: WorkerPool, queue: OrderQueue
    ) -> None:
        super().__init__(host, order, booking, payload, pool)
        self._queue, self._began = queue, self.started
        self._followers: deque[Run] = deque()

    @property
    def moving(self) -> bool:
        return bool(self._followers)

    def halt(self) -> None:
        if self._followers:
            time.sleep(max(0.0, self._call.start_by - steady_time()))
            self._disband()

    def read_trail(self) -> None:
        host, before = self.host, self.order
        for reply in self._worker.trail() if self._call.start_by else ():
            if not self._followers:  # they were taken back, and the worker is about to find that out
                self._reply = reply
                break
            cause, reason = self.verdict or (Cause.SUCCEEDED, None)  # one whose output could not be written
            host.ended(self, cause, self._outcome(reply, 0), reason, reply.ended)
            self.verdict = self.verdict and (Cause.INTERRUPTED, "its worker was stopped for another unit")
            self.order = order = self._followers.popleft()
            self.key, self.started, self._passed = (order.uid, order.attempt), reply.ended, self._passed + 1
            self.blobs, self.left_sandbox = {}, False
            self._queue.remove(self.key)
        if self.order is not before:
            host.began(self)

    def on_answer(self, answer: Answer) -> None:
        self._disband()
        if isinstance(answer, Skipped):
            if self._reply is None:
                self._send_again()
                return
            answer, self._reply = self._reply, None
        if isinstance(answer, Reply):
            fitting = LEASE / 2 * (self._passed + 1) / max(answer.ended - self._began, 1e-6)
            # It grows by doubling, so that calls which cannot pass, as they print, do not drag many along.
            self._worker.stride = min(int(fitting), 2 * self._passed + 1, _MOST_FOLLOWERS)
        super().on_answer(answer)

    def on_exit(self, tree: Tree) -> None:
        self._disband()
        super().on_exit(tree)

    def _send(self, worker: WorkerProcess, call: Call) -> bool:
        self._call, queue = call, self._queue
        if (most := min(worker.stride, len(queue) // self.host.machine.node.cores)) and self._can_lead():
            for order, payload in queue.take_like(self.order, most, self._can_follow):
                self._followers.append(order)
                call.batch.append((order.uid, payload.work.call))
            call.start_by = steady_time() + LEASE
            self.host.reactor.later(LEASE, self.halt)
        if not (sent := worker.call(call)):
            queue.put_back(self._followers)
        return sent

    def _send_again(self) -> None:
        """The lease ran out just before the present call, which has the slots all the same."""
        call = self._call
        if self.verdict is None:
            call.uid, call.arguments = call.batch[self._passed - 1]
            call.batch, call.forget = [], False
            self._worker.call(call)

    def _disband(self) -> None:
        self.read_trail()
        self._queue.put_back(self._followers)

    def _can_lead(self) -> bool:
        plain = self._sandbox is None and not self._alone and not self.order.inputs
        # Memory is not sampled while it moves, and a halt may count a call as started that was not.
        return plain and self.settings.memory_limit is None and self.profile.restartable

    def _can_follow(self, order: Run, payload: Payload) -> bool:
        assert self.payload is not None
        work, own = payload.work, self.payload.work
        small = isinstance(order.work, bytes) and not order.inputs
        return small and order.number == 1 and work.settings == own.settings and work.function == own.function
