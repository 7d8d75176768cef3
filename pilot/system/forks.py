"""A forked child inherits its parent's objects and locks, but none of the threads that were using them."""

import _thread
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from . import linux

T = TypeVar("T")

_resets: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_has_forked = False


def reset_in_child(subject: T, reset: Callable[[T], None]) -> None:
    """Have `reset(subject)` called in every child that is forked while `subject` exists."""
    _resets[subject] = reset


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that a forked child finds free, whichever thread held it in the parent.

    It is entered and left without a Python call, in which Ctrl-C could leave it held.
    """

    def __init__(self) -> None:
        reset_in_child(self, ForkSafeLock._renew)

    def _renew(self) -> None:
        self._at_fork_reinit()  # type: ignore[attr-defined]


def is_multiprocessing_child() -> bool:
    return (module := sys.modules.get("multiprocessing.process")) is not None and module.parent_process() is not None


def may_skip_exit_handlers() -> bool:
    """Whether this is a child of the kind that usually ends with `os._exit`, or is terminated by its pool."""
    return _has_forked or is_multiprocessing_child() or linux.forked_without_exec()


def _after_fork() -> None:
    global _has_forked
    _has_forked = True
    for subject, reset in list(_resets.items()):
        reset(subject)


os.register_at_fork(after_in_child=_after_fork)
