"""A process's connections to one SQLite file. None of them is carried across a fork.

SQLite notes in the process's memory which file locks it holds. A child inherits the notes but not the locks, so even
its new connections would write without them, or wait for ever. The notes go when the last connection is closed.
"""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from weakref import WeakSet

import apsw

from pilot.model.errors import DatabaseError

_FORK_WAIT = 20.0  # How long a fork waits for running statements. A statement waits less for the write lock.

_opening = threading.RLock()  # It is held while a connection opens or closes, and during a fork.
_pools: "WeakSet[Pool]" = WeakSet()
_in_use_at_fork: set[Path] = set()


class Pool:
    """A thread takes a connection from `idle`, or from `open` if there is none, and puts it back into `idle`."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self.idle: list[apsw.Connection] = []
        self.set_aside: list[apsw.Connection] = []

    def open(self, connect: Callable[[], apsw.Connection]) -> apsw.Connection:
        if self.path in _in_use_at_fork:
            failure = DatabaseError(
                f"The store {self.path} was in use when this process was forked, and cannot be used safely here. "
                "Start the process with multiprocessing's 'spawn' method."
            )
            failure.lasting = True
            raise failure
        with _opening:
            _pools.add(self)
            db = connect()
            self.size += 1
            return db

    def close(self, then: Callable[[], None]) -> None:
        """Close the idle connections, and call `then` unless a thread is still using another."""
        with _opening:
            for db in self.take_idle():
                db.close()
                self.size -= 1
            if not self.size:
                then()

    def take_idle(self) -> list[apsw.Connection]:
        taken = []
        try:
            while True:
                taken.append(self.idle.pop())
        except IndexError:
            return taken


def _before_fork() -> None:
    _opening.acquire()
    deadline = time.monotonic() + _FORK_WAIT
    for pool in _pools:
        while True:
            pool.set_aside += pool.take_idle()
            if len(pool.set_aside) >= pool.size or time.monotonic() > deadline:
                break
            time.sleep(0.001)


def _in_parent() -> None:
    for pool in _pools:
        pool.idle.extend(pool.set_aside)
        pool.set_aside = []
    _opening.release()


def _in_child() -> None:
    _in_use_at_fork.update(pool.path for pool in _pools if len(pool.set_aside) < pool.size)
    for pool in _pools:
        pool.idle.clear()
        for db in pool.set_aside if pool.path not in _in_use_at_fork else ():
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # The child holds no lock, so it must write nothing.
            db.close()
            pool.size -= 1
        if not pool.size:
            pool.set_aside = []
    _opening.release()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
