"""Runs the user's callbacks, in order, on one thread of their own."""

import inspect
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from pilot.model.errors import BadParameter

from .health import Health

log = logging.getLogger("pilot")
NO_DATA: Any = type("NoData", (), {"__repr__": lambda self: "..."})()


class Callback:
    """A user's function, checked to take `(object, value)`, and the data that it gets as a third argument."""

    def __init__(self, function: Callable[..., Any], data: Any = NO_DATA) -> None:
        if not callable(function):
            raise BadParameter(f"callback_function must be callable, not {function!r}.")
        if inspect.iscoroutinefunction(function):
            raise BadParameter(f"The callback {function!r} is async, and callbacks run on a thread. Use a plain def.")
        self.function, self.active = function, True
        self.extra: tuple[Any, ...] = () if data is NO_DATA or data is ... else (data,)
        if not _accepts(function, 2 + len(self.extra)):
            # Without data, a function of three arguments gets None. With data=None, one of two gets nothing.
            self.extra = () if self.extra else (None,)
            if (data is not None and not self.extra) or not _accepts(function, 2 + len(self.extra)):
                shape = "(object, value)" if data is NO_DATA else "(object, value, data)"
                raise BadParameter(f"The callback {function!r} must take the arguments {shape}.")


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True


class CallbackThread:
    """Counts the calls that are `posted` and `finished`, so that a wait can let the earlier ones run first."""

    def __init__(
        self, health: Health, on_progress: Callable[[], None], before_call: Callable[[Any, Any], None]
    ) -> None:
        self._health, self._stopped = health, False
        self._subjects: deque[Any] = deque()  # Those of the calls that have not finished.
        self._calls: queue.SimpleQueue[tuple[Callback, Any, Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._on_progress, self._before_call = on_progress, before_call
        self.posted = self.finished = 0
        self.awaited: set[int] = set()  # values of `finished` that someone waits for
        self.exit: SystemExit | None = None  # A callback raised this. The main thread's next wait raises it again.

    def post(self, callback: Callback, subject: Any, value: Any) -> None:
        """Queue a call. The caller must hold the mirror's lock."""
        if self._stopped:
            return
        if self._thread is None:
            self._thread = self._health.start_thread("pilot-callbacks", self._run)
        self._subjects.append(subject)
        self.posted += 1
        self._calls.put((callback, subject, value))

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def awaitable_subjects(self) -> tuple[Any, ...]:
        """The subjects of the unfinished calls, if the current thread can wait for those."""
        return () if self._stopped or self.is_current else tuple(self._subjects)

    def stop(self) -> None:
        self._stopped = True
        self._calls.put(None)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            self._call(*call)
            del call
            self._subjects.popleft()
            self.finished += 1
            if self.finished in self.awaited or self.exit is not None:
                self._on_progress()

    def _call(self, callback: Callback, subject: Any, value: Any) -> None:
        try:
            if callback.active:
                self._before_call(subject, value)
                callback.function(subject, value, *callback.extra)
        except SystemExit as request:
            self.exit = request
        except BaseException:
            log.exception("The callback %r failed on %s, %s", callback.function, subject.uid, value)
