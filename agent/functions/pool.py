"""Starts worker processes, talks to them, and keeps the idle ones for later calls."""

import os
import select
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from pilot.system import linux

from ..context import AgentContext, encoded
from ..processes import ProcessTree
from .protocol import PROGRESS_DESCRIPTOR, SOCKET_DESCRIPTOR, Answer, Call, Reply, Resume, answers_in, frame
from .surroundings import Surroundings, worker_command

_IDLE_TIMEOUT = 60.0
_EXIT_TIMEOUT = 1.0  # A worker has this long to run its exit handlers.
_MAX_FUNCTIONS, _MAX_FUNCTION_BYTES = 256, 128 << 20
_CHUNK = 1 << 16


class WorkerKind(NamedTuple):
    """Calls share a worker only if all this is equal: libraries read their variables once, as they load."""

    script: str  # This names the script's process, its snapshot, and any Executor to which the worker is dedicated.
    optimize: int
    threads: int
    devices: tuple[int, ...]
    environment: tuple[tuple[str, str], ...]
    memory_limit: int | None
    surroundings: Surroundings | None = None  # This is None without `pre_exec` and `container`.


class WorkerListener(Protocol):
    """The handler whose call a worker runs."""

    def on_answer(self, answer: Answer) -> None: ...
    def read_progress(self) -> None: ...
    def takes_output(self) -> bool: ...
    def on_output(self, stream: int, data: bytes) -> None: ...
    def on_main_exit(self) -> None: ...
    def on_exit(self, tree: ProcessTree) -> None: ...


class WorkerProcess:
    """The agent's end of a worker. Output comes through pipes, so that a call which prints nothing touches no file."""

    def __init__(
        self, context: AgentContext, kind: WorkerKind, cores: tuple[int, ...], on_end: Callable[["WorkerProcess"], None]
    ) -> None:
        self._context, self.kind, self.cores, self._on_end = context, kind, cores, on_end
        self.tree = context.processes.new_tree("/", self._main_exited, self._ended)
        self.listener: WorkerListener | None = None
        self.idle_since = 0.0
        self.batch_limit = 0  # How many further calls may come with its next call.
        self._functions: set[str] = set()
        self._function_bytes = 0
        self._received, self._unsent = bytearray(), memoryview(b"")
        self._pipes: dict[int, int] = {}  # Maps the agent's end of each pipe to the worker's stream, 1 or 2.
        self._output = select.poll()
        self._open_pipes: set[int] = set()
        self._paused = False

    def spawn(self, stdin: int | None) -> None:
        """This blocks, so it is for an operation. If it succeeds, the loop must then call `follow`."""
        context, kind = self._context, self.kind
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        given = {SOCKET_DESCRIPTOR: theirs.detach()}
        self._progress = -1
        try:
            self._progress, given[PROGRESS_DESCRIPTOR] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            given[0] = os.open(os.devnull, os.O_RDONLY) if stdin is None else os.dup(stdin)
            for stream in (1, 2):
                ours, given[stream] = os.pipe()
                self._pipes[ours] = stream
            variables = context.slot_variables(kind.threads, kind.devices) | dict(kind.environment)
            start = "from pilot.agent.worker import main; main()"  # Users find workers by this name, as with `ps`.
            argv = [sys.executable, "-P", *["-O"] * kind.optimize, "-c", start, context.ticket_path, *variables]
            if (around := kind.surroundings) is not None:
                argv, variables = worker_command(around, context, argv, variables, bool(kind.devices))
                self.tree.folder, self.tree.has_container = around.folder, around.image is not None
            environment = context.encoded_environment | encoded(variables)
            context.processes.spawn(self.tree, argv, environment, dict(sorted(given.items())), self.cores)
        except BaseException:
            self._close()
            raise
        finally:
            for descriptor in given.values():
                os.close(descriptor)

    def follow(self) -> None:
        context, self._open_pipes = self._context, set(self._pipes)
        context.processes.follow(self.tree)
        context.reactor.watch(self._socket.fileno(), self._receive)
        for pipe in self._pipes:
            self._output.register(pipe, select.POLLIN)
            context.reactor.watch(pipe, self._on_output)

    def call(self, call: Call) -> bool:
        """Send a call, without its function if the worker has that. Return False if the worker is gone."""
        if call.key in self._functions:
            call.function = None
        else:
            if len(self._functions) >= _MAX_FUNCTIONS or self._function_bytes > _MAX_FUNCTION_BYTES:
                call.forget, self._functions, self._function_bytes = True, set(), 0
            self._functions.add(call.key)
            self._function_bytes += len(call.function or b"")
        return self.send(call)

    def send(self, order: Call | Resume) -> bool:
        data = frame(order)
        try:
            sent = self._socket.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            return False
        if sent < len(data):
            self._unsent = memoryview(data)[sent:]
            self._context.reactor.watch(self._socket.fileno(), self._send_more, writing=True)
        return True

    def read_progress(self) -> list[Reply]:
        """The replies that the worker has written to its progress pipe since the last look."""
        try:
            data = os.read(self._progress, 16 * _CHUNK)
        except BlockingIOError:
            return []
        return cast(list[Reply], list(answers_in(bytearray(data))))

    def pin(self, cores: tuple[int, ...]) -> None:
        if cores != self.cores:
            self.cores = cores
            pids = [self.tree.pid]
            if self.tree.has_container:  # The main process is Apptainer's.
                pids = [each.pid for each in linux.with_descendants(linux.processes(pids), linux.processes())]
            for pid in pids:
                linux.pin_process(cores or linux.affinity(), pid)

    def resume_output(self) -> None:
        if self._paused:
            self._paused = False
            for pipe in self._open_pipes:
                self._context.reactor.watch(pipe, self._on_output)

    def _on_output(self) -> None:
        if self.listener is None or self.listener.takes_output():
            self.forward_output(1)
        else:  # The worker waits once the pipe is full.
            self._paused = True
            for pipe in self._open_pipes:
                self._context.reactor.unwatch(pipe)

    def forward_output(self, rounds: int) -> None:
        for _ in range(rounds):
            if not (ready := self._output.poll(0)):
                return
            # A worker starts no further call while output is unread, so its progress tells which call printed this.
            if self.listener is not None:
                self.listener.read_progress()
            for pipe, _ in ready:
                if not (data := os.read(pipe, _CHUNK)):
                    self._output.unregister(pipe)
                    self._open_pipes.remove(pipe)
                    self._context.reactor.unwatch(pipe)
                elif self.listener is not None:
                    self.listener.on_output(self._pipes[pipe], data)

    def retire(self, timeout: float = _EXIT_TIMEOUT) -> None:
        """Close the worker's socket, which makes it exit. Terminate it if it has not done so after `timeout`."""
        self._close_socket()
        self._context.reactor.later(timeout, lambda: self._context.processes.end(self.tree) if self._pipes else None)

    def _send_more(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._unsent = memoryview(b"")
            self._context.reactor.watch(self._socket.fileno(), self._receive)

    def _receive(self) -> None:
        try:
            data = self._socket.recv(4 * _CHUNK if self._received else _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.retire()
            return
        self._received += data
        for answer in answers_in(self._received):
            if self.listener is not None:
                self.listener.on_answer(answer)

    def _main_exited(self) -> None:
        if self.listener is not None:
            self.listener.on_main_exit()

    def _ended(self, tree: ProcessTree) -> None:
        self._main_exited()
        # The exit may be seen before the last answer is read. No process is left to write, so the data is finite.
        for _ in range(64):
            if self._socket.fileno() >= 0:
                self._receive()
        self.forward_output(rounds=32)
        self._on_end(self)
        if self.listener is not None:
            self.listener.on_exit(tree)
        self._close()

    def _close_socket(self) -> None:
        self._context.reactor.unwatch(self._socket.fileno())
        self._socket.close()

    def _close(self) -> None:
        self._close_socket()
        if self._progress >= 0:
            os.close(self._progress)
        self._open_pipes.clear()
        while self._pipes:
            self._context.reactor.unwatch(pipe := self._pipes.popitem()[0])
            os.close(pipe)


class WorkerPool:
    def __init__(self, context: AgentContext) -> None:
        self._context, context.on_shortage = context, self.end_idle
        self._idle: list[WorkerProcess] = []  # The one that has been idle longest comes first.
        self._closed = self._expiring = False

    def take(self, kind: WorkerKind, cores: tuple[int, ...]) -> WorkerProcess | None:
        """An idle worker, if possible one that is on these cores already."""
        chosen = None
        for worker in reversed(self._idle):
            if worker.kind == kind and (chosen is None or worker.cores == cores):
                chosen = worker
                if worker.cores == cores:
                    break
        if chosen is not None:
            self._idle.remove(chosen)
            chosen.pin(cores)
        return chosen

    def add(self, kind: WorkerKind, cores: tuple[int, ...]) -> WorkerProcess:
        """Make room for a new worker, and return it. It has yet to be spawned."""
        self.free_gpus(kind.devices)
        if len(self._idle) > self._context.machine.node.cores + 2:
            self._idle.pop(0).retire()
        return WorkerProcess(self._context, kind, cores, self._forget)

    def give_back(self, worker: WorkerProcess) -> None:
        worker.listener, worker.idle_since = None, linux.steady_time()
        worker.resume_output()
        if self._closed:
            worker.retire()
            return
        self._idle.append(worker)
        if not self._expiring:
            self._expire_idle()

    def free_gpus(self, devices: tuple[int, ...]) -> None:
        """End the idle workers that may hold memory on these GPUs."""
        self._retire(lambda worker: not set(devices).isdisjoint(worker.kind.devices), 0)

    def close(self) -> None:
        """End the idle workers, and the others as they become idle."""
        self._closed = True
        self.end_idle()

    def end_idle(self) -> None:
        self._retire(lambda worker: True)

    def _expire_idle(self) -> None:
        now = linux.steady_time()
        self._retire(lambda worker: now - worker.idle_since > _IDLE_TIMEOUT)
        self._expiring = bool(self._idle)
        if self._expiring:
            self._context.reactor.later(_IDLE_TIMEOUT / 4, self._expire_idle)

    def _retire(self, chosen: Callable[[WorkerProcess], bool], timeout: float = _EXIT_TIMEOUT) -> None:
        for worker in list(filter(chosen, self._idle)):
            self._idle.remove(worker)
            worker.retire(timeout)

    def _forget(self, worker: WorkerProcess) -> None:
        if worker in self._idle:
            self._idle.remove(worker)
