"""Runs the steps that may block, such as opening a user's file, so that they cannot hold up the loop.

Nearly all such jobs take microseconds, and passing each to another thread would cost more than the job. So the loop's
thread runs them itself, between two turns, and the main thread watches. If a job takes long, its thread is left to
finish it, and a new thread takes over the loop.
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

log = logging.getLogger(__name__)
_WATCH_INTERVAL = 0.1
_STUCK_AFTER = 1.0
_DETACH_FOR = 1.0  # After a slow job, more are likely. For this long, each job gets a thread of its own at once.
_INTERRUPT = signal.SIGURG
_INTERRUPTIONS = 5  # A signal is missed if it comes just before the system call, so it is repeated.

Failure = OSError | ValueError | None


class Job:
    __slots__ = ("done", "error", "on_stuck", "then", "thread", "work")

    def __init__(
        self, work: Callable[[], object], then: Callable[[Failure], None] | None, on_stuck: Callable[[], None] | None
    ) -> None:
        self.work, self.then, self.on_stuck = work, then, on_stuck
        self.thread: threading.Thread | None = None  # It is set while the job runs.
        self.error: Failure = None
        self.done = False


class _LoopTakenOver(Exception):
    pass


class Jobs:
    def __init__(self, reactor: Reactor) -> None:
        self.waiting: deque[Job] = deque()
        self._reactor = reactor
        self._on_loop: list[Job] = []  # Whoever removes the running job from here decides which thread has the loop.
        self._count, self._detach_until = 0, 0.0
        self._watcher_asleep = False
        self._news: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # An exit code, or None to wake the watcher.
        self._thread_lock = threading.Lock()
        signal.signal(_INTERRUPT, lambda *_: None)

    def submit(
        self,
        work: Callable[[], object],
        then: Callable[[Failure], None] | None = None,
        on_stuck: Callable[[], None] | None = None,
    ) -> Job:
        """Have `work` run. It may be on any thread, so it must leave the loop's state alone.

        The loop calls `then` with the error that `work` raised, if any, and before that `on_stuck` if it takes long.
        """
        self.waiting.append(job := Job(work, then, on_stuck))
        return job

    def submit_slow(self, work: Callable[[], object]) -> None:
        """Have `work` run on a thread of its own."""
        self._detach(Job(work, None, None))

    def interrupt(self, job: Job, times: int = _INTERRUPTIONS) -> None:
        """Signal the job's thread, which ends a wait in `libc.open_once`."""
        with self._thread_lock:
            if job.thread is not None and job.thread.ident is not None:
                signal.pthread_kill(job.thread.ident, _INTERRUPT)
        if times and not job.done:
            self._reactor.later(_WATCH_INTERVAL, partial(self.interrupt, job, times - 1))

    def run_waiting(self) -> None:
        """Only the top of the loop may call this, since the thread may not come back."""
        while self.waiting:
            job = self.waiting.popleft()
            if self._detach_until:
                if time.monotonic() < self._detach_until:
                    self._watch_for_stuck(job)
                    self._detach(job)
                    continue
                self._detach_until = 0.0
            self._count += 1
            self._on_loop.append(job)
            if self._watcher_asleep:
                self._watcher_asleep = False
                self._news.put(None)
            self._run(job)
            if not self._claim(job):
                self._reactor.post(partial(self._conclude, job))
                raise _LoopTakenOver
            self._conclude(job)

    def run_loop(self, loop: Callable[[], None]) -> int:
        """Run `loop` on one thread after another until it returns, and return the exit code for the process."""
        threading.excepthook = self._on_thread_death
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
                if seen != self._count:  # A job has begun meanwhile, and may not have seen the flag.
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

        while not _start_thread(run, "loop"):
            time.sleep(_WATCH_INTERVAL)

    def _claim(self, job: Job) -> bool:
        try:
            self._on_loop.remove(job)
        except ValueError:
            return False
        return True

    def _detach(self, job: Job) -> None:
        def run() -> None:
            self._run(job)
            self._reactor.post(partial(self._conclude, job))

        if not _start_thread(run, "job"):
            self._reactor.later(_WATCH_INTERVAL, partial(self._detach, job))

    def _run(self, job: Job) -> None:
        job.thread = threading.current_thread()
        try:
            job.work()
        except (OSError, ValueError) as error:
            job.error = error
        with self._thread_lock:
            job.thread = None

    def _conclude(self, job: Job) -> None:
        job.done = True
        if job.then is not None:
            job.then(job.error)

    def _watch_for_stuck(self, job: Job) -> None:
        if (on_stuck := job.on_stuck) is not None:
            self._reactor.later(_STUCK_AFTER, lambda: None if job.done else on_stuck())

    def _on_thread_death(self, death: threading.ExceptHookArgs) -> None:
        try:
            name = death.thread.name if death.thread is not None else "unnamed"
            log.error("A thread has died", exc_info=death.exc_value)
            log.error("The agent cannot go on: its %s thread raised %r", name, death.exc_value)
        finally:
            self._news.put(1)


def _start_thread(target: Callable[[], None], name: str) -> bool:
    """Return False if the system has no thread to spare."""
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True
