"""Keeps Ctrl-C out of PyMongo. An exception at the wrong moment leaves one of its locks held, and all calls hang."""

import _thread
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from pilot.store.backends.base import Backend

from .backend_proxy import calling_through


def shielded(backend: Backend) -> Backend:
    """Signal handlers run on the main thread, so its calls are made on another. An interrupted call goes on there."""
    return calling_through(backend, _off_main_thread)


def _off_main_thread(action: Callable[[], Any]) -> Any:
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return action()
    ended: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def call() -> None:
        try:
            ended.put((action(), None))
        except BaseException as error:
            ended.put((None, error))

    try:
        _thread.start_new_thread(call, ())  # `Thread.start` takes locks that Ctrl-C could leave held.
    except RuntimeError:  # No thread can start, as while the interpreter exits.
        return action()
    value, error = ended.get()
    if error is not None:
        raise error
    return value
