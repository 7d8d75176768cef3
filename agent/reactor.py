"""Waits for descriptors, timers, signals and other threads, and runs their callbacks on the loop's thread."""

import contextlib
import heapq
import itertools
import math
import os
import select
import signal
from collections import deque
from collections.abc import Callable

from pilot.system import libc
from pilot.system.linux import steady_time

Callback = Callable[[], None]


class Reactor:
    def __init__(self) -> None:
        self.turns = 0
        self._poll = select.poll()
        self._handlers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._serial = itertools.count()
        self._posted: deque[Callback] = deque()
        self._signals: dict[int, Callback] = {}
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self.watch(self._woken, self._on_wake)

    def watch(self, descriptor: int, callback: Callback, writing: bool = False) -> None:
        """Call `callback` whenever the descriptor can be read, or with `writing` also when it can be written."""
        self._handlers[descriptor] = callback
        self._poll.register(descriptor, select.POLLIN | (select.POLLOUT if writing else 0))

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None) is not None:
            self._poll.unregister(descriptor)

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (steady_time() + seconds, next(self._serial), callback))

    def on_signal(self, number: int, callback: Callback) -> None:
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)  # The signal's number arrives through the wake-up pipe.

    def on_child_exit(self, callback: Callback) -> None:
        """Every thread must have SIGCHLD blocked. Otherwise it could go to one that is stuck in a system call."""
        descriptor = libc.signal_descriptor(signal.SIGCHLD)

        def handle() -> None:
            try:  # noqa: SIM105 (suppress() is slow for a call that is made for every unit)
                os.read(descriptor, 4096)
            except BlockingIOError:
                pass
            callback()

        # The wake-up pipe is polled first, so a SIGTERM for a whole batch job is seen before the exits that it caused.
        self.watch(descriptor, handle)

    def post(self, callback: Callback) -> None:
        """Run `callback` on the loop's thread. This is the only method that other threads may call."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def turn(self) -> None:
        """Wait for something, and handle all that is due."""
        timers = self._timers
        self.turns += 1
        # The wait is capped, since poll's clock stands still while the machine sleeps.
        wait = min(5000, max(0, math.ceil(1000 * (timers[0][0] - steady_time())))) if timers else None
        for descriptor, _ in self._poll.poll(wait):
            if (callback := self._handlers.get(descriptor)) is not None:
                callback()
        if timers:
            now = steady_time()
            while timers and timers[0][0] <= now:
                heapq.heappop(timers)[2]()

    def _on_wake(self) -> None:
        for number in set(os.read(self._woken, 65536)):
            if number in self._signals:
                self._signals[number]()
        while self._posted:
            self._posted.popleft()()
