"""Runs a unit that is a Python function."""

import os
import pickle
from abc import abstractmethod
from functools import lru_cache

from pilot.model.messages import Cause, Run
from pilot.model.records import INLINE_BYTES, Blob, Outcome
from pilot.model.work import TAIL_BYTES
from pilot.store.blobs import inline_or_blob
from pilot.system import linux
from pilot.values.pickling import read_packed

from ..commands.command_line import own_environment
from ..commands.sandbox import Sandbox, last_line
from ..core.slots import Booking
from ..job import Host, Job
from ..link.link import Payload
from ..processes import Tree
from .pool import Kind, WorkerPool, WorkerProcess
from .protocol import Answer, Call, Lend, Reply, Resume


class FunctionJob(Job):
    _worker: WorkerProcess
    _sandbox: Sandbox | None = None  # only once something is written
    _reply: Reply | None = None

    def __init__(self, host: Host, order: Run, booking: Booking, payload: Payload, pool: WorkerPool) -> None:
        super().__init__(host, order, booking, payload)
        self._pool = pool

    def start(self) -> None:
        settings, order, payload, cores = self.settings, self.order, self.payload, self.booking.place.cores
        assert payload is not None and payload.function is not None and isinstance(payload.work.function, Blob)
        staged = self.profile.stages_in or self.profile.stages_out
        at_home = not staged and os.path.isdir(settings.folder)
        self._folder = settings.cwd or (settings.folder if at_home else self.sandbox_path)
        # Its standard input, or a handler for its checkpoint signal, must not pass to another call.
        self._alone = bool(settings.isolate or settings.stdin or self.profile.checkpoint_signal)
        kind, key = self._kind(payload.function), payload.work.function.key
        inputs = self._with_texts(payload.inputs) if order.printed else payload.inputs
        try:
            if settings.cwd is not None:
                os.stat(self._folder)
            if not at_home or order.number > 1 or settings.stdin or settings.stdout or settings.stderr:
                self._open_sandbox()
            while True:
                warm = None if self._alone else self._pool.take(kind, cores)
                stdin = self._open_sandbox().descriptors[0] if settings.stdin else None
                worker = warm or self._pool.start(kind, cores, stdin)
                folder, arguments = os.fsencode(self._folder), payload.work.call
                call = Call(order.uid, order.number, folder, key, payload.function, False, arguments, inputs)
                if self._send(worker, call) or warm is None:  # one that died while idle is not this unit's failure
                    break
        except OSError as error:
            self._conclude(Reply(None, f"it cannot be started: {error}"), None)
            return
        self._worker, self.tree, worker.caller = worker, worker.tree, self

    @abstractmethod
    def read_trail(self) -> None: ...

    @abstractmethod
    def _send(self, worker: WorkerProcess, call: Call) -> bool:
        """Say whether the worker was there to take it."""

    def on_answer(self, answer: Answer) -> None:
        worker = self._worker
        if isinstance(answer, Reply):
            worker.pass_output(rounds=32)
            if answer.last or self._alone or self.verdict is not None or worker.tree.code is not None:
                self._reply = answer  # the slots stay booked until its processes are gone
                worker.retire()
            else:
                self._pool.give_back(worker)
                self._conclude(answer, int(answer.failure is not None))
        elif isinstance(answer, Lend):
            self.host.lend(self)
        else:
            self.host.reclaim(self, self._resume)

    def on_output(self, stream: int, data: bytes) -> None:
        try:
            descriptor = self._open_sandbox().descriptors[stream]
            while data:
                data = data[os.write(descriptor, data) :]
        except (OSError, KeyError) as error:
            self.stop(Cause.FAILED, f"its output cannot be written: {error}")

    def on_exit(self, tree: Tree) -> None:
        assert tree.code is not None
        if self._reply is not None:
            self._conclude(self._reply, int(self._reply.failure is not None))
            return
        said = last_line(self._sandbox.tail(2)[0]) if self._sandbox is not None else ""
        failure = f"its worker {linux.describe_exit(tree.code)} before the function returned"
        self._conclude(Reply(None, failure + (f": {said}" if said else "")), tree.code)

    def _kind(self, function: bytes) -> Kind:
        host, settings, devices = self.host, self.settings, self.booking.place.devices
        threads, own = max(1, int(self.profile.cores)), settings.environment
        if own and settings.expand:
            marks = {"PILOT_UNIT_ID": self.order.uid, "PILOT_ATTEMPT": str(self.order.number), "PWD": self._folder}
            own = own_environment(settings, host.environment | host.slot_variables(threads, devices) | marks)
        return Kind(_script_of(function), threads, devices, tuple(own.items()), settings.memory_limit)

    def _with_texts(self, inputs: tuple[bytes | None, ...]) -> tuple[bytes | None, ...]:
        """A command's result is its output. The worker fetches one that is longer than the tail."""
        found = list(inputs)
        for position, printed in self.order.printed.items():
            text = (inputs[position] or b"").decode(errors="replace")
            found[position] = pickle.dumps(text) if printed.size <= TAIL_BYTES else None
        return tuple(found)

    def _resume(self) -> None:
        self._worker.pin(self.booking.place.cores)
        self._worker.send(Resume())

    def _open_sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = Sandbox(self.sandbox_path)
            self._sandbox.make()
            self._sandbox.open_streams(self.settings, self._folder, self.order.number, self.order.resumed)
        return self._sandbox

    def _conclude(self, reply: Reply, code: int | None) -> None:
        self.finish(self._outcome(reply, code), reply.failure)

    def _outcome(self, reply: Reply, code: int | None) -> Outcome:
        if self._sandbox is None and self.verdict is None and code == 0 and len(reply.value or b"") <= INLINE_BYTES:
            return Outcome(code, reply.cpu_time, max(reply.peak_memory, self.peak_memory), reply.value)
        stdout, stdout_size, stderr, stderr_size = b"", 0, b"", 0
        if (sandbox := self._sandbox) is not None:
            (stdout, stdout_size), (stderr, stderr_size) = sandbox.tail(1), sandbox.tail(2)
            self.left_sandbox, self._sandbox = sandbox.close(), None
        value, failed = None, reply.failure is not None
        if reply.value is not None and self.verdict is None:
            # A key of its own, so that it can be deleted without a look at who else has the same bytes.
            value = inline_or_blob(
                reply.value, self.blobs, f"{self.host.link.uid}.{self.order.order}.{self.order.attempt}"
            )
            if not failed and isinstance(value, Blob):
                self.host.link.recent.put(value, reply.value)
        return Outcome(
            code,
            reply.cpu_time,
            max(reply.peak_memory, self.peak_memory),
            None if failed else value,
            inline_or_blob(stdout, self.blobs),
            inline_or_blob(stderr, self.blobs),
            stdout_size,
            stderr_size,
            value if failed else None,
        )


@lru_cache(maxsize=4)
def _script_of(function: bytes) -> str:
    lineage = read_packed(function).lineage
    assert lineage is not None
    return lineage.script
