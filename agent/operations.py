"""Runs the operations that may block, such as opening a user's file, so that they cannot hold up the loop.

Nearly all take microseconds, and passing each to another thread would cost more than the operation. So the loop's
thread runs them itself, between two turns, and the main thread watches. If one takes long, its thread is left to
finish it, and another thread takes over the loop.

Starting a command takes far longer, and most of that is a wait. So while many commands start and end at once, their
operations overlap on other threads.
"""

import contextlib
import logging
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from .reactor import Reactor
from .threads import Threads

log = logging.getLogger(__name__)
_WATCH_INTERVAL = 0.1
_STUCK_AFTER = 1.0
_DETACH_FOR = 1.0  # After a slow operation, more are likely. For this long, each gets a thread of its own at once.
_MANY_IN_A_TURN = 4  # Two commands that end and two that start are quicker on the loop's thread.
_OVERLAP_FOR, _MOST_OVERLAPPING = 0.1, 16
_INTERRUPT = signal.SIGURG
_INTERRUPTIONS = 5  # A signal is missed if it comes just before the system call, so it is repeated.

Failure = OSError | ValueError | None


class Operation:
    __slots__ = ("done", "error", "may_overlap", "on_stuck", "then", "thread", "work")

    def __init__(
        self,
        work: Callable[[], object],
        then: Callable[[Failure], None] | None,
        on_stuck: Callable[[], None] | None,
        may_overlap: bool = False,
    ) -> None:
        self.work, self.then, self.on_stuck, self.may_overlap = work, then, on_stuck, may_overlap
        self.thread: int | None = None  # It is set while the operation runs.
        self.error: Failure = None
        self.done = False


class _LoopTakenOver(Exception):
    pass


class Operations:
    def __init__(self, reactor: Reactor) -> None:
        self.waiting: deque[Operation] = deque()
        self._reactor, self._threads = reactor, Threads()
        # Whoever removes the running operation from here decides which thread has the loop.
        self._on_loop: list[Operation] = []
        self._count, self._detach_until = 0, 0.0
        self._overlapping: set[Operation] = set()
        self._turn, self._in_turn, self._overlap_until = 0, 0, 0.0
        self._watcher_asleep = False
        self._news: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # An exit code, or None to wake the watcher.
        self._thread_lock = threading.Lock()
        signal.signal(_INTERRUPT, lambda *_: None)
        threading.excepthook = self._on_thread_death  # The link's threads start before the loop does.

    def submit(
        self,
        work: Callable[[], object],
        then: Callable[[Failure], None] | None = None,
        on_stuck: Callable[[], None] | None = None,
        may_overlap: bool = False,
    ) -> Operation:
        """Have `work` run. It may be on any thread, so it must leave the loop's state alone.

        The loop calls `then` with the error that `work` raised, if any, and before that `on_stuck` if it takes long.
        """
        self.waiting.append(operation := Operation(work, then, on_stuck, may_overlap))
        return operation

    def submit_slow(self, work: Callable[[], object], on_stuck: Callable[[], None]) -> None:
        """Have `work` run on a thread of its own. The loop calls `on_stuck` if it takes long."""
        self._detach(Operation(work, None, on_stuck))

    def interrupt(self, operation: Operation, times: int = _INTERRUPTIONS) -> None:
        """Signal the operation's thread, which ends a wait in `libc.open_once`."""
        with self._thread_lock:
            if operation.thread is not None:
                signal.pthread_kill(operation.thread, _INTERRUPT)
        if times and not operation.done:
            self._reactor.later(_WATCH_INTERVAL, partial(self.interrupt, operation, times - 1))

    def run_waiting(self) -> None:
        """Only the top of the loop may call this, since the thread may not come back."""
        while self.waiting:
            operation = self.waiting.popleft()
            if self._detach_until and time.monotonic() >= self._detach_until:
                self._detach_until = 0.0
            if self._detach_until or (operation.may_overlap and self._overlaps(operation)):
                self._detach(operation)
                continue
            self._count += 1
            self._on_loop.append(operation)
            if self._watcher_asleep:
                self._watcher_asleep = False
                self._news.put(None)
            self._run(operation)
            if not self._claim(operation):
                self._reactor.post(partial(self._conclude, operation))
                raise _LoopTakenOver
            self._conclude(operation)

    def _overlaps(self, operation: Operation) -> bool:
        """Decide whether the operation goes to another thread, and count it if so."""
        if self._turn != self._reactor.turns:
            self._turn, self._in_turn = self._reactor.turns, 0
        self._in_turn += 1
        now = time.monotonic()
        if self._in_turn > _MANY_IN_A_TURN or len(self._overlapping) > _MANY_IN_A_TURN // 2:
            self._overlap_until = now + _OVERLAP_FOR
        if overlaps := now < self._overlap_until and len(self._overlapping) < _MOST_OVERLAPPING:
            self._overlapping.add(operation)
        return overlaps

    def run_loop(self, loop: Callable[[], None]) -> int:
        """Run `loop` on one thread after another until it returns, and return the exit code for the process."""
        self._start_loop(loop)
        seen = -1
        while True:
            with contextlib.suppress(queue.Empty):
                if (code := self._news.get(timeout=None if self._watcher_asleep else _WATCH_INTERVAL)) is not None:
                    return code
            running = self._on_loop[:]
            if seen != self._count:
                seen = self._count
            elif not running:
                self._watcher_asleep = True
                if seen != self._count:  # An operation has begun meanwhile, and may not have seen the flag.
                    self._watcher_asleep = False
            elif self._claim(running[0]):
                self._detach_until = time.monotonic() + _DETACH_FOR
                self._watch_for_stuck(running[0])
                self._start_loop(loop)

    def _start_loop(self, loop: Callable[[], None]) -> None:
        def run() -> None:
            with contextlib.suppress(_LoopTakenOver):
                loop()
                self._news.put(0)

        while not self._threads.start(run, "loop"):
            time.sleep(_WATCH_INTERVAL)

    def _claim(self, operation: Operation) -> bool:
        try:
            self._on_loop.remove(operation)
        except ValueError:
            return False
        return True

    def _detach(self, operation: Operation) -> None:
        def run() -> None:
            self._run(operation)
            self._overlapping.discard(operation)
            self._reactor.post(partial(self._conclude, operation))

        self._watch_for_stuck(operation)
        self._hand_over(run)

    def _hand_over(self, run: Callable[[], None]) -> None:
        if not self._threads.start(run, "operation"):
            self._reactor.later(_WATCH_INTERVAL, partial(self._hand_over, run))

    def _run(self, operation: Operation) -> None:
        operation.thread = threading.get_ident()
        try:
            operation.work()
        except (OSError, ValueError) as error:
            operation.error = error
        with self._thread_lock:
            operation.thread = None

    def _conclude(self, operation: Operation) -> None:
        operation.done = True
        if operation.then is not None:
            operation.then(operation.error)

    def _watch_for_stuck(self, operation: Operation) -> None:
        if (on_stuck := operation.on_stuck) is not None:
            self._reactor.later(_STUCK_AFTER, lambda: None if operation.done else on_stuck())

    def _on_thread_death(self, death: threading.ExceptHookArgs) -> None:
        try:
            name = death.thread.name if death.thread is not None else "unnamed"
            log.error("A thread has died", exc_info=death.exc_value)
            log.error("The agent cannot go on: its %s thread raised %r", name, death.exc_value)
        finally:
            self._news.put(1)
