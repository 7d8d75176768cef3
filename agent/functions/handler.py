"""Runs a unit that is a Python function, and the further calls of its batch."""

import os
import pickle
import sys
import time
from collections import deque
from functools import lru_cache

from msgspec.structs import replace

from pilot.model.messages import Run
from pilot.model.records import INLINE_BYTES, Blob, Outcome
from pilot.model.work import TAIL_BYTES
from pilot.store.blobs import inline_or_blob
from pilot.system import linux
from pilot.values.packed import read_packed
from pilot.values.worker_state import Lineage

from ..commands.command_line import own_environment
from ..commands.diagnosis import folder_fault
from ..context import AgentContext
from ..core import events as e
from ..core.batching import next_batch_limit
from ..core.execution import Execution, Result
from ..handler import Handler
from ..operations import Failure
from ..processes import ProcessTree
from ..sandbox import Sandbox, last_words
from .pool import WorkerKind, WorkerPool, WorkerProcess
from .protocol import Answer, Call, Lend, Reply, Resume, Skipped
from .surroundings import surroundings_of

_MAX_UNWRITTEN = 16  # With this many pieces of output waiting for their files, no more are read.
_NO_OUTPUT = (b"", 0), (b"", 0), False


class CallHandler(Handler):
    """A call that prints nothing and runs in the submitter's folder needs no sandbox."""

    _worker: WorkerProcess
    _call: Call
    _has_worker = _streams_open = False
    _ending: tuple[Reply, int | None] | None = None  # The reply and exit code wait here until the files are closed.
    _write_error: Failure = None
    _output: tuple[tuple[bytes, int], tuple[bytes, int], bool] = _NO_OUTPUT  # The tails, and whether the sandbox stays.
    _quotes_stderr = False
    _held_reply: Reply | None = None  # A reply that the core may not be told of yet.

    def __init__(self, context: AgentContext, execution: Execution, pool: WorkerPool) -> None:
        super().__init__(context, execution)
        self._pool = pool
        self._unwritten: deque[tuple[int, bytes]] = deque()

    def start(self) -> None:
        self.run_operation(self._prepare, self._on_prepared)

    def _prepare(self) -> None:
        execution = self.execution
        settings, profile, order, payload = execution.settings, execution.profile, execution.order, execution.payload
        assert payload is not None and payload.function is not None and isinstance(payload.work.function, Blob)
        self.in_use = settings.folder
        stages = profile.stages_in or profile.stages_out or settings.scratch
        in_submitters_folder = not stages and os.path.isdir(settings.folder)
        self._folder = settings.cwd or (settings.folder if in_submitters_folder else self.own_folder)
        # Its standard input, or a handler for its checkpoint signal, must not pass to another call.
        self._own_worker = bool(settings.isolate or settings.stdin or profile.checkpoint_signal)
        self._kind, self._function = self._worker_kind(payload.function), payload.function
        self._snapshot, self._initializer = payload.snapshot, payload.initializer
        inputs = self._with_command_outputs(payload.inputs) if order.printed else payload.inputs
        folder, key = os.fsencode(self._folder), payload.work.function.key
        self._call = Call(order.uid, order.number, folder, key, payload.function, False, payload.work.call, inputs)
        self._call.files = self.context.link.files
        self.in_use = settings.cwd
        if settings.cwd is not None and (fault := folder_fault(settings.cwd)):
            raise ValueError(fault)
        self.in_use = None
        if not in_submitters_folder or order.number > 1 or settings.stdin or settings.stdout or settings.stderr:
            self._open_sandbox()

    def _on_prepared(self, error: Failure) -> None:
        if error is None:
            self._find_worker()
        else:
            self._fail_to_start(error)

    def on_given_up(self) -> None:
        if self._has_worker:
            self._worker.resume_output()
        else:
            self._finish(*self._ending or (Reply(None), None))

    def discard_process(self, tree: ProcessTree) -> None:
        self._worker.follow()
        self.context.processes.end(tree, 0)

    def send_call(self, batch: list[tuple[str, bytes]], start_by: float) -> None:
        call, worker = self._call, self._worker
        call.function, call.forget, call.batch, call.start_by = self._function, False, batch, start_by
        call.snapshot, call.initializer = (None, None) if self._reused else (self._snapshot, self._initializer)
        orders = self.execution.order, *self.execution.batch
        call.attempts = {order.uid: order.attempt for order in orders if order.attempt != 1}
        if not worker.call(call):
            self._close_batch()
            if self._reused:  # A worker that died while it was idle is not this unit's failure.
                worker.listener, self._has_worker, self.tree = None, False, None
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
            self._worker.resume_output()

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

    def takes_output(self) -> bool:
        """Output that is left unread ends a batch, so only the batch's last call can have files to close."""
        self.read_progress()
        return self.given_up or not (self.execution.batch or len(self._unwritten) >= _MAX_UNWRITTEN)

    def on_output(self, stream: int, data: bytes) -> None:
        if not self.given_up and self._write_error is None:
            self._unwritten.append((stream, data))
            self._use_files()

    def _use_files(self) -> None:
        """Start the next operation: write the output, and then, if the call is over, close the files."""
        if self.has_operation:
            return
        if self._unwritten:
            self.run_operation(self._write_output, self._on_written)
        elif self._ending is not None:
            self.run_operation(self._close_sandbox, self._on_closed)

    def _write_output(self) -> None:
        sandbox = self._open_sandbox()
        for _ in range(len(self._unwritten)):
            sandbox.write(*self._unwritten[0])
            self._unwritten.popleft()

    def _on_written(self, error: Failure) -> None:
        if error is not None:
            self._write_error = error
            self._unwritten.clear()
            self.context.tell(e.OutputFailed(self.execution, str(error)))
        if self._has_worker:
            self._worker.resume_output()
        self._use_files()

    def on_exit(self, tree: ProcessTree) -> None:
        assert tree.code is not None
        self._close_batch()
        if self._held_reply is not None:
            self._conclude(self._held_reply, int(self._held_reply.failure is not None))
            return
        self._quotes_stderr = True
        failure = f"its worker {linux.describe_exit(tree.code)} before the function returned"
        self._conclude(Reply(None, failure), tree.code)

    def _find_worker(self) -> None:
        cores = self.execution.booking.place.cores
        if not self._own_worker and (idle := self._pool.take(self._kind, cores)) is not None:
            self._worker, self._reused = idle, True
            self._use_worker()
        else:
            self._worker, self._reused = self._pool.add(self._kind, cores), False
            self.spawning, self.in_use = self._worker.tree, sys.executable
            self.run_operation(self._spawn_worker, self._on_worker_spawned)

    def _spawn_worker(self) -> None:
        sandbox = self.sandbox if self.execution.settings.stdin else None
        self._worker.spawn(None if sandbox is None else sandbox.descriptors[0])
        if sandbox is not None:
            sandbox.close_input()

    def _on_worker_spawned(self, error: Failure) -> None:
        self.spawning = self.in_use = None
        if error is None:
            self._worker.follow()
            self._use_worker()
        else:
            self._fail_to_start(error)

    def _use_worker(self) -> None:
        worker = self._worker
        self._has_worker, self.tree, worker.listener, worker.tree.grace = True, worker.tree, self, self.execution.grace
        # The further calls of a batch could not share this call's sandbox. A new worker's limit is 0.
        self.context.tell(e.WorkerReady(self.execution, worker.batch_limit if self.sandbox is None else 0))

    def _fail_to_start(self, error: Exception) -> None:
        self.in_use = None
        self._conclude(Reply(None, f"it cannot be started: {error}"), None)

    def _close_batch(self) -> None:
        self.read_progress()
        if self.execution.batch:
            self.context.tell(e.BatchEnded(self.execution))
            self._worker.resume_output()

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
        around = surroundings_of(settings, context) if settings.pre_exec or settings.container else None
        return WorkerKind(
            lineage.script, lineage.optimize, threads, devices, tuple(own.items()), settings.memory_limit, around
        )

    def _with_command_outputs(self, inputs: tuple[bytes | None, ...]) -> tuple[bytes | None, ...]:
        """Pickle the inputs that are a command's stdout. The worker fetches one that is longer than the stored tail."""
        found = list(inputs)
        for position, printed in self.execution.order.printed.items():
            text = (inputs[position] or b"").decode(errors="replace")
            found[position] = pickle.dumps(text) if printed.size <= TAIL_BYTES else None
        return tuple(found)

    def _open_sandbox(self) -> Sandbox:
        order = self.execution.order
        self.sandbox = sandbox = self.sandbox or Sandbox(self.sandbox_path)
        if not self._streams_open:
            sandbox.abandoned |= self.given_up
            sandbox.make()
            sandbox.open_streams(self.execution.settings, self._folder, order.number, order.resumed)
            sandbox.park_named_outputs(pipes_too=False)
            self._streams_open = True
        return sandbox

    def _close_sandbox(self) -> None:
        if (sandbox := self.sandbox) is not None:
            self._output = sandbox.tail(1), sandbox.tail(2), sandbox.close()

    def _conclude(self, reply: Reply, code: int | None) -> None:
        """The call is over, and its worker has ended or may be running another."""
        self._has_worker, self.tree = False, None
        if self.given_up or not (self.sandbox or self.has_operation):
            self._finish(reply, code)
        else:
            self._ending = reply, code
            self.on_main_exit()
            self._use_files()

    def _on_closed(self, error: Failure) -> None:
        assert self._ending is not None
        self._finish(*self._ending)

    def _finish(self, reply: Reply, code: int | None) -> None:
        if self._quotes_stderr and (said := last_words(self._output[1][0])):
            reply.failure = f"{reply.failure}: {said}"
        if self._write_error is not None and reply.failure is None:
            reply.value, reply.failure = None, f"its output cannot be written: {self._write_error}"
        self.finish(self._result(self.execution.order, reply, code))

    def _result(self, order: Run, reply: Reply, code: int | None) -> Result:
        """Turn the reply to `order` into its result."""
        stopped, peak = self.execution.stopped_for is not None, max(reply.peak_memory, self.execution.peak_memory)
        if self.sandbox is None and not stopped and code == 0 and len(reply.value or b"") <= INLINE_BYTES:
            return Result(Outcome(code, reply.cpu_time, peak, reply.value, result_file=reply.file), reply.failure)
        (stdout, stdout_size), (stderr, stderr_size), has_sandbox = self._output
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
            result_file=reply.file,
        )
        return Result(outcome, reply.failure, has_sandbox, blobs)


@lru_cache(maxsize=4)
def _lineage_of(function: bytes) -> Lineage:
    packed = read_packed(function)
    assert packed.lineage is not None
    if packed.dedication is None:
        return packed.lineage
    return replace(packed.lineage, script=f"{packed.lineage.script} {packed.dedication}")
