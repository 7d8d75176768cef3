"""Runs work on threads that are used again, and that outlive the processes which they start."""

import contextlib
import queue
import threading
from collections.abc import Callable

from pilot.system import linux

_IDLE_TIMEOUT = 2.0
_Work = tuple[Callable[[], None], str]


class Threads:
    """The kernel takes the end of a thread for the death of its children's parent.

    A program may have asked to be killed at that, as Apptainer does. So a thread stays for as long as it has a child.
    """

    def __init__(self) -> None:
        # Whoever removes an idle thread's queue from here decides whether that thread gets work or ends.
        self._idle: list[queue.SimpleQueue[_Work]] = []

    def start(self, target: Callable[[], None], name: str) -> bool:
        """Return False if the system has no thread to spare."""
        try:
            pending = self._idle.pop()
        except IndexError:
            pending = queue.SimpleQueue()
            try:
                threading.Thread(target=self._serve, args=(pending,), daemon=True).start()
            except RuntimeError:
                return False
        pending.put((target, name))
        return True

    def _serve(self, pending: queue.SimpleQueue[_Work]) -> None:
        while True:
            try:
                target, threading.current_thread().name = pending.get(timeout=_IDLE_TIMEOUT)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # Work is on its way.
                    if not linux.thread_has_children():
                        self._idle.remove(pending)
                        return
            else:
                target()
                del target
                self._idle.append(pending)
