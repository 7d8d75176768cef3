"""Runs a unit that is a Python function, and the further calls of its batch."""

import os
import pickle
import time
from functools import lru_cache

from pilot.model.messages import Run
from pilot.model.records import INLINE_BYTES, Blob, Outcome
from pilot.model.work import TAIL_BYTES
from pilot.store.blobs import inline_or_blob
from pilot.system import linux
from pilot.values.packed import read_packed
from pilot.values.worker_state import Lineage

from ..commands.command_line import own_environment
from ..context import AgentContext
from ..core import events as e
from ..core.batching import next_batch_limit
from ..core.execution import Execution, Result
from ..handler import Handler
from ..processes import ProcessTree
from ..sandbox import Sandbox, last_line
from .pool import WorkerKind, WorkerPool, WorkerProcess
from .protocol import Answer, Call, Lend, Reply, Resume, Skipped


class CallHandler(Handler):
    _worker: WorkerProcess
    _call: Call
    _sandbox: Sandbox | None = None  # A call that prints nothing and runs in the submitter's folder needs none.
    _held_reply: Reply | None = None  # A reply that the core may not be told of yet.

    def __init__(self, context: AgentContext, execution: Execution, pool: WorkerPool) -> None:
        super().__init__(context, execution)
        self._pool = pool

    def start(self) -> None:
        execution = self.execution
        settings, profile, order, payload = execution.settings, execution.profile, execution.order, execution.payload
        assert payload is not None and payload.function is not None and isinstance(payload.work.function, Blob)
        in_submitters_folder = not (profile.stages_in or profile.stages_out) and os.path.isdir(settings.folder)
        self._folder = settings.cwd or (settings.folder if in_submitters_folder else self.sandbox_path)
        # Its standard input, or a handler for its checkpoint signal, must not pass to another call.
        self._own_worker = bool(settings.isolate or settings.stdin or profile.checkpoint_signal)
        self._kind, self._function = self._worker_kind(payload.function), payload.function
        self._snapshot = payload.snapshot
        inputs = self._with_command_outputs(payload.inputs) if order.printed else payload.inputs
        folder, key = os.fsencode(self._folder), payload.work.function.key
        self._call = Call(order.uid, order.number, folder, key, payload.function, False, payload.work.call, inputs)
        try:
            if settings.cwd is not None:
                os.stat(self._folder)
            if not in_submitters_folder or order.number > 1 or settings.stdin or settings.stdout or settings.stderr:
                self._open_sandbox()
        except OSError as error:
            self._fail_to_start(error)
        else:
            self._find_worker()

    def send_call(self, batch: list[tuple[str, bytes]], start_by: float) -> None:
        call, worker = self._call, self._worker
        call.function, call.forget, call.batch, call.start_by = self._function, False, batch, start_by
        call.snapshot = None if self._reused else self._snapshot
        if not worker.call(call):
            self._close_batch()
            if self._reused:  # A worker that died while it was idle is not this unit's failure.
                worker.listener = None
                self._find_worker()
        elif worker.tree.code is not None:
            self.on_main_exit()

    def end_batch(self) -> None:
        """This blocks for at most the batch window."""
        if self.execution.batch:
            time.sleep(max(0.0, self._call.start_by - linux.steady_time()))
            self._close_batch()

    def resume(self) -> None:
        self._worker.pin(self.execution.booking.place.cores)
        self._worker.send(Resume())

    def read_progress(self) -> None:
        """Tell the core which calls of the batch have returned since the last look."""
        if not self._call.start_by or not (replies := self._worker.read_progress()):
            return
        execution = self.execution
        count = len(execution.batch)
        if len(replies) > count:  # The core has taken the next call back, and the worker is about to skip it.
            self._held_reply = replies[count]
        if count:
            pairs = zip(replies[:count], (execution.order, *execution.batch), strict=False)
            returned = [(self._result(order, reply, 0), reply.ended) for reply, order in pairs]
            self.context.tell(e.BatchAdvanced(execution, returned))

    def on_answer(self, answer: Answer) -> None:
        self._close_batch()
        if isinstance(answer, Reply):
            self._on_reply(answer)
        elif isinstance(answer, Skipped):
            reply, self._held_reply = self._held_reply, None
            if reply is not None:
                self._on_reply(reply)
            else:
                self._send_skipped_call()
        elif isinstance(answer, Lend):
            self.context.tell(e.CoresLent(self.execution))
        else:
            self.context.tell(e.CoresReclaimed(self.execution))

    def on_output(self, stream: int, data: bytes) -> None:
        try:
            descriptor = self._open_sandbox().descriptors[stream]
            while data:
                data = data[os.write(descriptor, data) :]
        except (OSError, KeyError) as error:
            self.context.tell(e.OutputFailed(self.execution, str(error)))

    def on_exit(self, tree: ProcessTree) -> None:
        assert tree.code is not None
        self._close_batch()
        if self._held_reply is not None:
            self._conclude(self._held_reply, int(self._held_reply.failure is not None))
            return
        said = last_line(self._sandbox.tail(2)[0]) if self._sandbox is not None else ""
        failure = f"its worker {linux.describe_exit(tree.code)} before the function returned"
        self._conclude(Reply(None, failure + (f": {said}" if said else "")), tree.code)

    def _find_worker(self) -> None:
        cores = self.execution.booking.place.cores
        try:
            idle = None if self._own_worker else self._pool.take(self._kind, cores)
            stdin = self._open_sandbox().descriptors[0] if self.execution.settings.stdin else None
            worker = idle or self._pool.start(self._kind, cores, stdin)
        except (OSError, ValueError) as error:
            self._fail_to_start(error)
            return
        self._worker, self._reused, self.tree, worker.listener = worker, idle is not None, worker.tree, self
        # The further calls of a batch could not share this call's sandbox. A new worker's limit is 0.
        self.context.tell(e.WorkerReady(self.execution, worker.batch_limit if self._sandbox is None else 0))

    def _fail_to_start(self, error: Exception) -> None:
        self._conclude(Reply(None, f"it cannot be started: {error}"), None)

    def _close_batch(self) -> None:
        self.read_progress()
        if self.execution.batch:
            self.context.tell(e.BatchEnded(self.execution))

    def _send_skipped_call(self) -> None:
        """The window ended just before the present call. The core counts it as started, so it is sent on its own."""
        call = self._call
        if self.execution.stopped_for is None:
            call.uid, call.arguments = call.batch[self.execution.calls_done - 1]
            call.batch, call.forget = [], False
            self._worker.call(call)

    def _on_reply(self, reply: Reply) -> None:
        worker, execution = self._worker, self.execution
        worker.batch_limit = next_batch_limit(execution, reply.ended)
        worker.forward_output(rounds=32)
        if reply.last or self._own_worker or execution.stopped_for is not None or worker.tree.code is not None:
            self._held_reply = reply  # The slots stay booked until the worker's processes are gone.
            worker.retire()
        else:
            self._pool.give_back(worker)
            self._conclude(reply, int(reply.failure is not None))

    def _worker_kind(self, function: bytes) -> WorkerKind:
        context, execution = self.context, self.execution
        settings, order, devices = execution.settings, execution.order, execution.booking.place.devices
        threads, own = max(1, int(execution.profile.cores)), settings.environment
        if own and settings.expand:
            identity = {"PILOT_UNIT_ID": order.uid, "PILOT_ATTEMPT": str(order.number), "PWD": self._folder}
            own = own_environment(settings, context.environment | context.slot_variables(threads, devices) | identity)
        lineage = _lineage_of(function)
        return WorkerKind(lineage.script, lineage.optimize, threads, devices, tuple(own.items()), settings.memory_limit)

    def _with_command_outputs(self, inputs: tuple[bytes | None, ...]) -> tuple[bytes | None, ...]:
        """Pickle the inputs that are a command's stdout. The worker fetches one that is longer than the stored tail."""
        found = list(inputs)
        for position, printed in self.execution.order.printed.items():
            text = (inputs[position] or b"").decode(errors="replace")
            found[position] = pickle.dumps(text) if printed.size <= TAIL_BYTES else None
        return tuple(found)

    def _open_sandbox(self) -> Sandbox:
        if self._sandbox is None:
            order = self.execution.order
            self._sandbox = Sandbox(self.sandbox_path)
            self._sandbox.make()
            self._sandbox.open_streams(self.execution.settings, self._folder, order.number, order.resumed)
        return self._sandbox

    def _conclude(self, reply: Reply, code: int | None) -> None:
        self.finish(self._result(self.execution.order, reply, code))

    def _result(self, order: Run, reply: Reply, code: int | None) -> Result:
        """Turn the reply to `order` into its result, and close its sandbox."""
        stopped, peak = self.execution.stopped_for is not None, max(reply.peak_memory, self.execution.peak_memory)
        if self._sandbox is None and not stopped and code == 0 and len(reply.value or b"") <= INLINE_BYTES:
            return Result(Outcome(code, reply.cpu_time, peak, reply.value), reply.failure)
        stdout, stdout_size, stderr, stderr_size, has_sandbox = b"", 0, b"", 0, False
        if (sandbox := self._sandbox) is not None:
            (stdout, stdout_size), (stderr, stderr_size) = sandbox.tail(1), sandbox.tail(2)
            has_sandbox, self._sandbox = sandbox.close(), None
        blobs: dict[Blob, bytes] = {}
        value, failed, link = None, reply.failure is not None, self.context.link
        if reply.value is not None and not stopped:
            # The blob gets a key of its own, so that it can be deleted even if another unit has the same bytes.
            value = inline_or_blob(reply.value, blobs, f"{link.uid}.{order.order}.{order.attempt}")
            if not failed and isinstance(value, Blob):
                link.blob_cache.put(value, reply.value)
        outcome = Outcome(
            code,
            reply.cpu_time,
            peak,
            None if failed else value,
            inline_or_blob(stdout, blobs),
            inline_or_blob(stderr, blobs),
            stdout_size,
            stderr_size,
            value if failed else None,
        )
        return Result(outcome, reply.failure, has_sandbox, blobs)


@lru_cache(maxsize=4)
def _lineage_of(function: bytes) -> Lineage:
    lineage = read_packed(function).lineage
    assert lineage is not None
    return lineage
