"""A condition variable for code that runs once for each unit or journal entry."""

import _thread
import threading
from collections.abc import Callable


class Condition(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock on which threads can wait.

    Unlike `threading.Condition`, it is a single object until a thread waits, and is entered without a Python call,
    in which Ctrl-C could leave it held.
    """

    _waiting: tuple[tuple[threading.Condition, Callable[[], bool] | None], ...] = ()

    def wait(self, timeout: float | None = None, ready: Callable[[], bool] | None = None) -> bool:
        """Wait for a notification. `notify_ready` calls `ready` on its own thread, and passes over a false answer."""
        own = threading.Condition(self)
        try:
            self._waiting += ((own, ready),)
            return own.wait(timeout)
        finally:
            # Ctrl-C may come just as the standard library has let go of the lock.
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            self._waiting = tuple(each for each in self._waiting if each[0] is not own)

    def notify_all(self) -> None:
        for waiter, _ in self._waiting:
            waiter.notify()

    def notify_ready(self) -> bool:
        """Wake the threads that have something to do, and return whether there were any."""
        woken = False
        for waiter, ready in self._waiting:
            try:
                if ready is not None and not ready():
                    continue
            except Exception:  # The waiter runs the same test, and so gets the error on its own thread.
                pass
            waiter.notify()
            woken = True
        return woken
