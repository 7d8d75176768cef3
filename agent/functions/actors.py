"""Runs an actor's replica, which keeps its worker once the constructor has returned, and the calls that use it."""

from msgspec.structs import replace

from pilot.model.messages import Run
from pilot.system import linux

from ..context import AgentContext
from ..core import events as e
from ..core.batching import next_batch_limit
from ..core.execution import Execution, Result
from ..processes import ProcessTree
from .handler import CallHandler
from .pool import WorkerPool, WorkerProcess
from .protocol import CONSTRUCTOR, Reply


class _ActorHandler(CallHandler):
    _crashed = False

    def on_exit(self, tree: ProcessTree) -> None:
        assert tree.code is not None
        self._close_batch()
        if self._held_reply is not None:
            super().on_exit(tree)
            return
        self._crashed = self._quotes_stderr = True
        self._conclude(Reply(None, f"the actor's process {linux.describe_exit(tree.code)}"), tree.code)

    def _result(self, order: Run, reply: Reply, code: int | None) -> Result:
        result = super()._result(order, reply, code)
        return replace(result, crashed=True) if self._crashed else result


class ReplicaHandler(_ActorHandler):
    """It listens to the worker between calls, so it gets what the actor's threads print then."""

    _constructed: Reply | None = None
    _has_snapshot = False

    def retire(self) -> None:
        """Have the process exit in good order, with the time that its `grace` allows."""
        if self._has_worker:
            self._held_reply = self._constructed
            self._worker.retire(self.execution.grace)

    def lend_worker(self, snapshot: bytes | None) -> tuple[WorkerProcess, bytes | None] | None:
        """The worker, unless it has ended, and a call's snapshot if that is the first that the worker would get."""
        if not self._has_worker or self._worker.tree.code is not None:
            return None
        had, self._has_snapshot = self._has_snapshot, self._has_snapshot or snapshot is not None
        return self._worker, None if had else snapshot

    def take_worker_back(self) -> None:
        self._worker.listener = self
        self._worker.resume_output()

    def _find_worker(self) -> None:
        self._own_worker, self._call.method, self._has_snapshot = True, CONSTRUCTOR, self._snapshot is not None
        super()._find_worker()

    def _on_reply(self, reply: Reply) -> None:
        if reply.failure is not None or self.execution.stopped_for is not None:
            super()._on_reply(reply)
        else:
            self._constructed = reply
            self._worker.forward_output(rounds=32)
            self.context.tell(e.Constructed(self.execution))


class MethodHandler(_ActorHandler):
    def __init__(
        self, context: AgentContext, execution: Execution, pool: WorkerPool, replica: ReplicaHandler | None
    ) -> None:
        super().__init__(context, execution, pool)
        self._replica = replica

    def on_exit(self, tree: ProcessTree) -> None:
        assert self._replica is not None
        self._close_batch()
        self._replica.on_exit(tree)  # The core must know of this before it would start the next call.
        super().on_exit(tree)

    def _find_worker(self) -> None:
        part = self.execution.profile.actor
        assert part is not None
        if self.execution.stopped_for is not None:  # Stopping it once it has the worker would end the actor's process.
            self._conclude(Reply(None), None)
        elif self._replica is None or (lent := self._replica.lend_worker(self._snapshot)) is None:
            self._crashed = True
            self._conclude(Reply(None, "the actor's process had ended"), None)
        else:
            (self._worker, self._snapshot), self._reused, self._call.method = lent, False, part.method
            self._use_worker()

    def _on_reply(self, reply: Reply) -> None:
        assert self._replica is not None
        worker = self._worker
        if reply.last or self.execution.stopped_for is not None or worker.tree.code is not None:
            super()._on_reply(reply)
            return
        worker.batch_limit = next_batch_limit(self.execution, reply.ended)
        worker.forward_output(rounds=32)
        self._replica.take_worker_back()
        self._conclude(reply, int(reply.failure is not None))
