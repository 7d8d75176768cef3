"""Keeps Ctrl-C out of PyMongo. An exception at the wrong moment leaves one of its locks held, and all calls hang."""

import _thread
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from pilot.store.backends.base import Backend


class _Shielded:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_off_main_thread, getattr(self._backend, name))


def shielded(backend: Backend) -> Backend:
    """Signal handlers run on the main thread, so its calls are made on another. An interrupted call goes on there."""
    return cast(Backend, _Shielded(backend))


def _off_main_thread(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return method(*arguments, **options)
    ended: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def call() -> None:
        try:
            ended.put((method(*arguments, **options), None))
        except BaseException as error:
            ended.put((None, error))

    try:
        _thread.start_new_thread(call, ())  # `Thread.start` takes locks too.
    except RuntimeError:  # No thread can start, as while the interpreter exits.
        return method(*arguments, **options)
    value, error = ended.get()
    if error is not None:
        raise error
    return value
