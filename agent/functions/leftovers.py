"""Deals with the timers and threads that a call leaves behind in its worker."""

import signal
import sys
import threading
import time

_TIMERS = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
_THREAD_TIMEOUT = 60.0


class Leftovers:
    def __init__(self) -> None:
        self._given_up: set[threading.Thread] = set()

    def settle(self) -> None:
        """Disarm timers, which would fail the next call, and wait for threads, which may still be saving results."""
        for timer in _TIMERS:
            signal.setitimer(timer, 0)
        if threading.active_count() > 1:
            self._join_threads()

    def ignore_present_threads(self) -> None:
        """An initializer's threads serve all of the worker's calls, so no call waits for them."""
        self._given_up.update(threading.enumerate())

    def _join_threads(self) -> None:
        deadline = time.monotonic() + _THREAD_TIMEOUT
        while thread := next(filter(self._is_at_work, threading.enumerate()), None):
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._given_up.add(thread)
                print(
                    f"pilot: The thread {thread.name!r} still runs {_THREAD_TIMEOUT:g} s after the call returned, and "
                    "will be ended with its worker. Join it in the call, or make it a daemon.",
                    file=sys.stderr,
                )

    def _is_at_work(self, thread: threading.Thread) -> bool:
        """A pool's threads never end by themselves, so they are not waited for."""
        if thread.daemon or thread is threading.main_thread() or thread in self._given_up or not thread.is_alive():
            return False
        code = getattr(thread, "_target", None) or type(thread)
        return not str(getattr(code, "__module__", "")).startswith(("concurrent.futures", "joblib.", "loky", "pilot."))
