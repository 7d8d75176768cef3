"""The agent's warm worker processes: starting them, talking to them, and letting them go."""

import os
import select
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from pilot.system import linux

from ..job import Host, encoded
from ..processes import Tree
from .protocol import SOCKET_DESCRIPTOR, PROGRESS_DESCRIPTOR, Answer, Call, Reply, Resume, answers_in, frame

_IDLE_LIFE = 60.0
_EXIT_TIMEOUT = 1.0  # for a worker's exit handlers
_MOST_FUNCTIONS, _MOST_FUNCTION_BYTES = 256, 128 << 20
_CHUNK = 1 << 16


class Kind(NamedTuple):
    """Calls share a worker only if all this is equal: libraries read their variables once, as they load."""

    script: str
    threads: int
    devices: tuple[int, ...]
    environment: tuple[tuple[str, str], ...]
    memory_limit: int | None


class Caller(Protocol):
    def on_answer(self, answer: Answer) -> None: ...
    def read_trail(self) -> None: ...
    def on_output(self, stream: int, data: bytes) -> None: ...
    def on_exit(self, tree: Tree) -> None: ...


class WorkerProcess:
    """Its output comes through pipes, so that a call which prints nothing touches no file."""

    def __init__(
        self,
        host: Host,
        kind: Kind,
        cores: tuple[int, ...],
        stdin: int | None,
        on_end: Callable[["WorkerProcess"], None],
    ) -> None:
        self._host, self.kind, self.cores, self._on_end = host, kind, cores, on_end
        self.caller: Caller | None = None
        self.idle_since = 0.0
        self.stride = 0  # how many followers its next call may have
        self._functions: set[str] = set()
        self._function_bytes = 0
        self._received, self._unsent = bytearray(), memoryview(b"")
        self._pipes: dict[int, int] = {}  # our end to its stream
        self._output = select.poll()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        given = {SOCKET_DESCRIPTOR: theirs.detach()}
        self._trail = -1
        try:
            self._trail, given[PROGRESS_DESCRIPTOR] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            given[0] = os.open(os.devnull, os.O_RDONLY) if stdin is None else os.dup(stdin)
            for stream in (1, 2):
                ours, given[stream] = os.pipe()
                self._pipes[ours] = stream
            variables = host.slot_variables(kind.threads, kind.devices) | dict(kind.environment)
            start = f"from {__package__}.worker import main; main()"
            argv = [sys.executable, "-P", "-c", start, host.ticket_path, *variables]
            environment = host.encoded_environment | encoded(variables)
            self.tree = host.processes.spawn(argv, environment, dict(sorted(given.items())), "/", cores, self._ended)
        except BaseException:
            self._close()
            raise
        finally:
            for descriptor in given.values():
                os.close(descriptor)
        host.reactor.watch(self._socket.fileno(), self._receive)
        for pipe in self._pipes:
            self._output.register(pipe, select.POLLIN)
            host.reactor.watch(pipe, self.pass_output)

    def call(self, call: Call) -> bool:
        """Say whether the worker was there to take it."""
        if call.key in self._functions:
            call.function = None
        else:
            if len(self._functions) >= _MOST_FUNCTIONS or self._function_bytes > _MOST_FUNCTION_BYTES:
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
            self._host.reactor.watch(self._socket.fileno(), self._send_more, writing=True)
        return True

    def trail(self) -> list[Reply]:
        """The replies that it has gone on from, since the last look."""
        try:
            data = os.read(self._trail, 16 * _CHUNK)
        except BlockingIOError:
            return []
        return cast(list[Reply], list(answers_in(bytearray(data))))

    def pin(self, cores: tuple[int, ...]) -> None:
        if cores != self.cores:
            self.cores = cores
            linux.pin_process(cores or linux.affinity(), self.tree.pid)

    def pass_output(self, rounds: int = 1) -> None:
        for _ in range(rounds):
            if not (ready := self._output.poll(0)):
                return
            if self.caller is not None:  # it does not go on while its output is unread, so this finds whose that is
                self.caller.read_trail()
            for pipe, _ in ready:
                if not (data := os.read(pipe, _CHUNK)):
                    self._output.unregister(pipe)
                    self._host.reactor.unwatch(pipe)
                elif self.caller is not None:
                    self.caller.on_output(self._pipes[pipe], data)

    def retire(self, timeout: float = _EXIT_TIMEOUT) -> None:
        """It exits when it finds its socket closed."""
        self._hang_up()
        self._host.reactor.later(timeout, lambda: self._host.processes.end(self.tree) if self._pipes else None)

    def _send_more(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._unsent = memoryview(b"")
            self._host.reactor.watch(self._socket.fileno(), self._receive)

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
            if self.caller is not None:
                self.caller.on_answer(answer)

    def _ended(self, tree: Tree) -> None:
        # Its exit may be seen before its last answer. With all its processes gone, the socket runs dry.
        for _ in range(64):
            if self._socket.fileno() >= 0:
                self._receive()
        self.pass_output(rounds=32)
        self._on_end(self)
        if self.caller is not None:
            self.caller.on_exit(tree)
        self._close()

    def _hang_up(self) -> None:
        self._host.reactor.unwatch(self._socket.fileno())
        self._socket.close()

    def _close(self) -> None:
        self._hang_up()
        if self._trail >= 0:
            os.close(self._trail)
        while self._pipes:
            self._host.reactor.unwatch(pipe := self._pipes.popitem()[0])
            os.close(pipe)


class WorkerPool:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._idle: list[WorkerProcess] = []  # longest idle first
        self._closed = self._sweeping = False

    def take(self, kind: Kind, cores: tuple[int, ...]) -> WorkerProcess | None:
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

    def start(self, kind: Kind, cores: tuple[int, ...], stdin: int | None) -> WorkerProcess:
        self.vacate(kind.devices)
        if len(self._idle) > self._host.machine.node.cores + 2:
            self._idle.pop(0).retire()
        return WorkerProcess(self._host, kind, cores, stdin, self._forget)

    def give_back(self, worker: WorkerProcess) -> None:
        worker.caller, worker.idle_since = None, linux.steady_time()
        if self._closed:
            worker.retire()
            return
        self._idle.append(worker)
        if not self._sweeping:
            self._sweep()

    def vacate(self, devices: tuple[int, ...]) -> None:
        """End the idle workers that may hold memory on these GPUs."""
        self._retire(lambda worker: not set(devices).isdisjoint(worker.kind.devices), 0)

    def close(self) -> None:
        """End the idle workers, and the others as they become idle."""
        self._closed = True
        self._retire(lambda worker: True)

    def _sweep(self) -> None:
        now = linux.steady_time()
        self._retire(lambda worker: now - worker.idle_since > _IDLE_LIFE)
        self._sweeping = bool(self._idle)
        if self._sweeping:
            self._host.reactor.later(_IDLE_LIFE / 4, self._sweep)

    def _retire(self, chosen: Callable[[WorkerProcess], bool], timeout: float = _EXIT_TIMEOUT) -> None:
        for worker in list(filter(chosen, self._idle)):
            self._idle.remove(worker)
            worker.retire(timeout)

    def _forget(self, worker: WorkerProcess) -> None:
        if worker in self._idle:
            self._idle.remove(worker)
