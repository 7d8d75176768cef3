"""Loads a manager's scheduler, and interrupts one that hangs."""

import signal
from collections.abc import Iterator
from typing import Any

from pilot.model.records import Manager
from pilot.model.scheduler import Scheduler
from pilot.store.session_store import SessionStore
from pilot.system import plugins
from pilot.values.pickling import unpack

_SCHEDULER_TIMEOUT = 10.0


def load_scheduler(store: SessionStore, manager: Manager) -> Scheduler:
    """Make the manager's scheduler from the user's stored code, or else from the plug-in of that name."""
    code = manager.code
    make = plugins.load("scheduler", manager.scheduler or "") if code is None else unpack(store.blobs.read(code))
    scheduler: Scheduler = make()
    return scheduler


def with_timeout(proposals: Iterator[Any]) -> Iterator[Any]:
    """Yield a scheduler's proposals, and raise TimeoutError inside the scheduler if it takes too long over one.

    This uses SIGALRM, so it must run on the main thread.
    """
    progress, seen, in_scheduler = 0, 0, True

    def interrupt(*_: object) -> None:
        nonlocal seen
        if in_scheduler and progress == seen:
            raise TimeoutError(f"it proposed nothing for {_SCHEDULER_TIMEOUT:.0f} s")
        seen = progress

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _SCHEDULER_TIMEOUT, _SCHEDULER_TIMEOUT)
    try:
        for proposal in proposals:
            progress, in_scheduler = progress + 1, False
            yield proposal
            in_scheduler = True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
