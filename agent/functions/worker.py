"""The worker process: it runs the calls that its agent sends, one at a time. It imports little, to start quickly."""

import contextlib
import ctypes
import io
import os
import pickle
import resource
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from pilot.model.errors import InitializerFailed
from pilot.model.records import LARGE_BYTES
from pilot.system import linux
from pilot.values import large, pickling, worker_state

from .instance import Instance
from .leftovers import Leftovers
from .protocol import (
    HEADER,
    PROGRESS_DESCRIPTOR,
    SOCKET_DESCRIPTOR,
    Answer,
    Call,
    Lend,
    Reclaim,
    Reply,
    Skipped,
    decode_order,
    frame,
)
from .results import WorkerFiles
from .script import Script, StoredFunction

_MOST_CALLS = 200_000  # Each call sets an environment variable, whose text the C library never frees.
_FILE_SYSTEM_CODEC = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_MOST_REASON = 500
_MOST_TRACEBACK = 32 << 10


class Terminated(SystemExit):
    """SIGTERM raises this in a call, so that its `finally` blocks run. `except Exception` does not catch it."""


class Channel:
    """The worker's connection to its agent."""

    def __init__(self) -> None:
        # The unit's child processes do not inherit these copies.
        private, self._progress, *self._outputs = map(os.dup, (SOCKET_DESCRIPTOR, PROGRESS_DESCRIPTOR, 1, 2))
        os.close(SOCKET_DESCRIPTOR)
        os.close(PROGRESS_DESCRIPTOR)
        self._reader = io.BufferedReader(io.FileIO(private, "r"), 1 << 16)
        self._writer = io.BufferedWriter(io.FileIO(private, "w", closefd=False))
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._waiters = 0
        self._calling = self._has_lent = False
        self.terminated = False  # A call that is being stopped must not wait for its cores.

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def lent(self) -> bool:
        return self._waiters > 0

    def next_call(self) -> Call | None:
        call: Call | None = self._receive()
        self._calling, self._has_lent = True, False
        return call

    def record_progress(self, reply: Reply) -> bool:
        """Write a reply to the progress pipe. Return False if the agent must act on it before another call starts."""
        if reply.last or reply.failure is not None or self._has_lent or not all(map(linux.is_drained, self._outputs)):
            return False
        if reply.file or len(reply.value or b"") > select.PIPE_BUF - 100:  # Only a write up to this size is atomic.
            return False
        try:
            os.write(self._progress, frame(reply))
        except BlockingIOError:
            return False
        return True

    def reply(self, reply: Reply | Skipped) -> None:
        with self._lock:
            self._calling = False
            self._send(reply)

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Lend the unit's cores for as long as any of its threads is inside this context."""
        if self.forked or self.terminated or not self._calling:
            yield
            return
        with self._lock:
            self._waiters += 1
            if self._waiters == 1 and self._calling:
                self._has_lent = True
                self._send(Lend())
        try:
            yield
        finally:
            with self._lock:
                if self._waiters == 1 and self._calling and not self.terminated:
                    self._send(Reclaim())
                    self._receive()
                self._waiters -= 1

    def _send(self, message: Answer) -> None:
        self._writer.write(frame(message))
        self._writer.flush()

    def _receive(self) -> Any:
        header = self._reader.read(HEADER.size)
        return decode_order(self._reader.read(HEADER.unpack(header)[0])) if header else None


class Worker:
    def __init__(self, fixed: list[str]) -> None:
        """`fixed` names the environment variables by which the agent chooses this worker. No call may change them."""
        self._channel = Channel()
        # This is the dict behind os.environ, whose own look-ups would take a quarter of a brief call.
        self._variables: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # noqa: SLF001
        self._fixed = {name: self._variables[name] for name in map(os.fsencode, fixed) if name in self._variables}
        self._script, self._leftovers = Script(fixed), Leftovers()
        self._files: WorkerFiles | None = None
        self._functions: dict[str, StoredFunction] = {}
        self._streams = sys.stdout, sys.stderr
        self._flush_c_streams = ctypes.CDLL(None).fflush
        self._place = 0, b""
        self._cpu_time, self._peak, self._calls = _usage()[0], 0, 0
        self._max_calls = 0  # A worker whose first call could not set it up serves no other.
        self._folder: str | None = None  # An initializer may choose the folder for all calls.
        worker_state.lender = self._channel.lending
        self._in_call = False
        self._instance: Instance | None = None  # It is set if the worker is an actor's.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._restore_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        if not self._in_call:
            _die_of_sigterm()
        if not self._channel.terminated:  # A second signal must not cut the cleaning up short.
            self._channel.terminated = True
            raise Terminated(128 + signal.SIGTERM)

    def _restore_sigterm(self) -> None:
        """A forked child, as of a multiprocessing pool, is expected to die of SIGTERM at once."""
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def serve(self) -> None:
        while (call := self._channel.next_call()) is not None:
            self._channel.reply(answer := self._run_all(call))
            if isinstance(answer, Reply) and answer.last:
                return
            del call, answer
        if self._instance is not None:
            self._instance.close()

    def _run_all(self, call: Call) -> Reply | Skipped:
        reply = self._run(call)
        call.function, call.forget = None, False
        for further in call.batch:
            if reply.ended >= call.start_by or not self._channel.record_progress(reply):
                break
            # The time is checked again, since the agent may have read the pipe just before that reply was written.
            if linux.steady_time() >= call.start_by:
                return Skipped()
            call.uid, call.arguments = further
            reply = self._run(call)
        return reply

    def _run(self, call: Call) -> Reply:
        reply = self._answer(call)
        if call.method is None:  # An actor's threads and timers last from call to call.
            self._leftovers.settle()
        self._flush()
        if self._channel.forked:  # This is a child that the function forked, and it must not reply.
            os._exit(reply.failure is not None)
        cpu_time, peak = _usage()
        # The kernel's peak is the whole process's, so it is this call's only if it has risen.
        reply.cpu_time, reply.peak_memory = cpu_time - self._cpu_time, peak if peak > self._peak else 0
        self._cpu_time, self._peak, self._calls = cpu_time, peak, self._calls + 1
        reply.last = (self._calls >= self._max_calls or self._must_exit()) if call.method is None else False
        reply.ended = linux.steady_time()
        return reply

    def _answer(self, call: Call) -> Reply:
        context = "it cannot be loaded: "
        try:
            function = self._function(call)
            if call.method is not None:
                self._instance = self._instance or Instance(self._script)
                function = self._instance.callable(call.method, function)
            args, kwargs = _arguments(call)
            context = ""
            try:
                self._in_call = True
                value = function(*args, **kwargs)
                if isinstance(value, CoroutineType):
                    import asyncio

                    value = asyncio.run(value)
            finally:
                self._in_call = False
                if self._channel.terminated:  # Whatever the call has returned or raised since may be half its work.
                    self._flush()
                    _die_of_sigterm()
            context = "its result cannot be sent back: "
            if isinstance(value, (GeneratorType, AsyncGeneratorType)):
                raise TypeError("a generator cannot leave its process. Return a list")
            reply = self._returned(value, call)
        except BaseException as error:
            reply = self._failure(error, context)
        if worker_state.await_submissions is not None and not self._channel.forked:
            worker_state.await_submissions()  # The unit's submissions must be stored before it ends.
        return reply

    def _returned(self, value: object, call: Call) -> Reply:
        if type(value) in pickling.SCALARS and sys.getsizeof(value) < LARGE_BYTES:
            return Reply(pickle.dumps(value, 5))
        if worker_state.settings is not None and self._files is not None and not self._channel.forked:
            stored, file = self._files.pickled_result(value, call.uid, call.attempts.get(call.uid, 1))
            return Reply(stored, file=file)
        if len(stored := pickling.dumps(value, released=worker_state.settings is None)) >= 1 << 32:
            raise ValueError("it takes more than 4 GiB, which the Session's earlier version of Pilot cannot store")
        return Reply(stored)

    def _function(self, call: Call) -> Callable[..., Any]:
        if self._files is None and call.files is not None:
            self._files = self._script.files = WorkerFiles(call.files)
        if call.forget:
            self._functions.clear()
        if call.function is not None:
            self._functions[call.key] = StoredFunction(call.function)
        stored = self._functions[call.key]
        if call.snapshot is not None and worker_state.snapshot is None:
            self._script.use_snapshot(stored, call.snapshot)
        if self._instance is None:  # An actor stays in the folder that its last call has left it in.
            os.chdir(self._folder or call.folder)
        self._variables[b"PILOT_UNIT_ID"] = uid = call.uid.encode(*_FILE_SYSTEM_CODEC)
        os.putenv(b"PILOT_UNIT_ID", uid)
        if self._place != (place := (call.number, call.folder if self._instance is None else self._place[1])):
            self._place = place
            os.environ.update(PILOT_ATTEMPT=str(call.number), PWD=os.fsdecode(place[1]))
        if not self._calls:
            dedication = stored.packed.dedication
            if dedication is not None and dedication.initializer is not None:
                self._initialize(call.initializer)
            self._max_calls = min((dedication and dedication.max_calls) or _MOST_CALLS, _MOST_CALLS)
        return self._script.function(stored)

    def _initialize(self, initializer: bytes | None) -> None:
        try:
            if initializer is None:
                raise RuntimeError("this pilot's agent is of an earlier version of Pilot. Start a new pilot")
            self._folder = self._script.initialize(StoredFunction(initializer))
        except BaseException as error:
            import logging

            # The standard pool logs this, and an initializer may have directed that logger to the script.
            if (logger := logging.getLogger("concurrent.futures")).hasHandlers():
                logger.critical("Exception in initializer:", exc_info=True)
            raise InitializerFailed(f"the initializer raised {type(error).__name__}: {error}") from error
        # What the initializer has changed is meant for every call, so it is no reason to end the worker.
        self._fixed = {name: self._variables[name] for name in self._fixed if name in self._variables}
        self._streams = sys.stdout, sys.stderr
        self._leftovers.ignore_present_threads()

    def _failure(self, error: BaseException, context: str) -> Reply:
        import traceback

        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals.get("__package__") == __package__:
            trace = trace.tb_next
        error = error.with_traceback(trace)
        self._flush()
        text = "".join(_shortened(part, _MOST_TRACEBACK) for part in traceback.format_exception(error))
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
            stderr.write(text.encode(errors="backslashreplace"))
        try:
            said = str(error)[: 2 * _MOST_REASON].strip()
        except Exception:
            said = ""
        summary = f"{type(error).__name__}: {_shortened(said, _MOST_REASON)}".removesuffix(": ")
        # SystemExit and its like would end the script that asks for the result.
        pickled = _pickled_error(error) if isinstance(error, Exception) else None
        # A file name in the text may not be UTF-8, which the reply must be.
        return Reply(pickled, f"{context or 'it raised '}{summary}".encode(errors="backslashreplace").decode())

    def _flush(self) -> None:
        own = self._streams
        for stream in own if sys.stdout is own[0] and sys.stderr is own[1] else (sys.stdout, sys.stderr, *own):
            try:  # noqa: SIM105 (suppress() would take longer than the flush)
                stream.flush()
            except Exception:
                pass
        sys.stdout, sys.stderr = self._streams
        self._flush_c_streams(None)

    def _must_exit(self) -> bool:
        if self._channel.lent or self._channel.terminated or self._streams[0].closed or self._streams[1].closed:
            return True
        if not self._fixed.items() <= self._variables.items():
            return True
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True  # The call has left processes behind, which must end before its slots are free.


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)


def _arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not call.arguments:
        return (), {}
    if not call.inputs:
        return large.load(call.arguments)  # type: ignore[no-any-return]
    loaded = {}

    def result_of(uid: str, position: int) -> Any:
        if uid not in loaded:
            if (data := call.inputs[position]) is not None:
                loaded[uid] = large.load(data)
            else:  # The input is a long output, which is in a file, or a dropped result, for which this raises.
                from pilot.client.api.session import unit_named

                loaded[uid] = unit_named(os.environ["PILOT_SESSION_ID"], uid).result()
        return loaded[uid]

    return pickling.loads(call.arguments, result_of)  # type: ignore[no-any-return]


def _pickled_error(error: Exception) -> bytes | None:
    if released := worker_state.settings is None:  # The script may run the first release, which loads only this form.
        from tblib import pickling_support

        pickling_support.install(error)
    with contextlib.suppress(Exception):
        return pickling.dumps(error, released=released)
    error.__cause__ = error.__context__ = None  # Only an earlier exception may be at fault, and stderr has its text.
    with contextlib.suppress(Exception):
        return pickling.dumps(error, released=released)
    return None


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} [...]{text[-1] if text[-1].isspace() else ''}"


def _usage() -> tuple[float, int]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime, own.ru_maxrss * 1024


def main() -> None:
    worker_state.ticket_path, *fixed = sys.argv[1:]
    del sys.argv[1:]
    linux.adopt_orphans()  # Processes that a call leaves behind then show as children.
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True)
    Worker(fixed).serve()
