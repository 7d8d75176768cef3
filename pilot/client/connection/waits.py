"""Every blocking wait: it ends on its condition, its timeout, a callback's `sys.exit()`, or a stall."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pilot.model import history
from pilot.model.errors import BadParameter, DatabaseError, DoesNotExist, Stalled, suggest
from pilot.model.phrases import Phrased
from pilot.model.records import Pilot, Unit
from pilot.model.states import FINAL, PILOT_STATES, POSITION, UNIT_STATES, State
from pilot.values import worker_state

from .connection import Connection
from .mirror import Tracked, record_of

# A stall must be found by two checks in a row, since another thread may be about to add a pilot.
_CHECK_INTERVAL = 1.0
_BUSY_INTERVAL = 10.0  # While the journal moves, a check is put off for at most this long.
_LOG_LINES = 12


class Deadline:
    """The end of a timeout that several waits share. None means that there is no timeout."""

    def __init__(self, seconds: float | None) -> None:
        self._at = None if seconds is None else time.monotonic() + seconds

    @property
    def left(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())


def parse_states(state: object, of_units: bool) -> frozenset[State]:
    known = {each.lower(): each for each in (UNIT_STATES if of_units else PILOT_STATES)}
    given = list(state) if isinstance(state, Iterable) and not isinstance(state, str) else [state]
    # Nothing is ever in RADICAL-Pilot's states New and Canceling, but its scripts list them beside others.
    given = [each for each in given if each not in ("New", "Canceling")] or [
        {"New": next(iter(known)), "Canceling": State.CANCELED}[str(each)] for each in given
    ]
    for each in given or [state]:
        if str(each).lower() not in known:
            kind = "unit" if of_units else "pilot"
            raise BadParameter(f"A {kind} has no state {each!r}. {suggest(str(each), map(str, known.values()))}")
    return frozenset(known[str(each).lower()] for each in given)


def reached(state: object, of_units: bool) -> Callable[[Unit | Pilot], bool]:
    """Return a test of whether a record is in one of these states, has passed one, or is final."""
    states = [State.DONE] if state is None or state is FINAL else parse_states(state, of_units)
    earliest = min(POSITION[each] for each in states)
    if earliest >= POSITION[State.DONE]:
        return lambda record: record.state in FINAL
    return lambda record: (
        record.state in FINAL or any(POSITION[each] >= earliest for each in history.since_reopening(record.history))
    )


def wait_until(
    connection: Connection,
    done: Callable[[], bool],
    timeout: float | None,
    stall: Callable[[], str | None] = lambda: None,
    on_progress: Callable[[], None] | None = None,
) -> bool:
    """Return whether `done` came true in time. It runs under the mirror's lock, also on other threads.

    Without a timeout, `stall` is asked now and then why the wait can never end, and its answer is raised as Stalled.
    """
    mirror = connection.mirror
    with mirror.changed:
        _raise_exit(connection)
        if done():
            return True
    if timeout == 0:
        if not connection.closed:
            connection.health.check()
        return False
    connection.attach()
    now = time.monotonic()
    deadline, check_at, suspected = now + (timeout or float("inf")), now + _CHECK_INTERVAL, False
    position, checked, ready = mirror.position, now, done if on_progress is None else None
    with worker_state.lending():
        while True:
            with mirror.changed:
                if not done():
                    connection.require_open()
                    mirror.changed.wait(max(0.0, min(deadline, check_at) - time.monotonic()), ready)
                _raise_exit(connection)
                if done():
                    return True
            if isinstance(connection.error, DoesNotExist):
                raise connection.error
            if on_progress is not None:
                on_progress()
            if (now := time.monotonic()) >= deadline:
                return False
            if now >= check_at and not suspected and position != mirror.position and now - checked < _BUSY_INTERVAL:
                position, check_at = mirror.position, now + _CHECK_INTERVAL / 2
            elif now >= check_at:
                checked = now
                reason = _check_for_stall(connection, stall) if timeout is None else None
                if reason is not None and suspected:
                    raise Stalled(Phrased("This wait cannot end: ", reason, f".{_last_pilot_log(connection)}"))
                suspected = reason is not None
                # Checking a large graph is costly, so checks get at most a twentieth of the time.
                check_at = time.monotonic() + (
                    0.5 if suspected else max(_CHECK_INTERVAL, 20 * (time.monotonic() - now))
                )


def wait_for_each(
    connection: Connection,
    tracked: Sequence[Tracked[Any]],
    test: Callable[[Any], bool],
    timeout: float | None,
    stall: Callable[[list[Any]], str | None],
    on_progress: Callable[[], None] | None = None,
) -> bool:
    """Wait until every record passes `test` and the callbacks for that have run."""
    pending, mirror, deadline = list(reversed(tracked)), connection.mirror, Deadline(timeout)

    def done() -> bool:
        # A record that was read from the store can be ahead of the journal, and so of its callbacks.
        while (
            pending
            and test(record := record_of(pending[-1]))
            and (record.entry <= mirror.position or connection.closed)
        ):
            pending.pop()
        return not pending

    if not connection.outbox.empty:
        connection.settle()
    while wait_until(connection, done, deadline.left, lambda: stall([*map(record_of, pending[::-1])]), on_progress):
        await_callbacks(connection, deadline.left)
        if not mirror.callbacks.posted:
            return True
        # A callback may have retried one of the units, which may even have ended again, with a callback still to run.
        with mirror.changed:
            pending.extend(each for each in tracked if not test(record_of(each)))
            if not pending and (deadline.left == 0 or not _has_last_callbacks(connection, tracked)):
                return True
    return False


def _has_last_callbacks(connection: Connection, tracked: Sequence[Tracked[Any]]) -> bool:
    """Whether all have ended, and a callback for one of them has yet to finish."""
    subjects = set(map(id, connection.mirror.callbacks.awaitable_subjects()))
    return any(id(each) in subjects for each in tracked) and all(record_of(each).state in FINAL for each in tracked)


def has_callbacks(connection: Connection, manager: str) -> bool:
    """Whether a callback for this manager or one of its units has yet to finish."""
    return any(
        (record_of(subject).manager if isinstance(subject, Tracked) else subject.uid) == manager
        for subject in connection.mirror.callbacks.awaitable_subjects()
    )


def await_callbacks(connection: Connection, timeout: float | None) -> None:
    """Wait until the callbacks posted so far have run. Inside a callback, do not wait."""
    connection.mirror.flush_observer()
    callbacks = connection.mirror.callbacks
    with connection.mirror.changed:  # Without the lock, a change may be visible before its callbacks are posted.
        target = callbacks.posted
    if target > callbacks.finished and not callbacks.is_current and not connection.closed:
        callbacks.awaited.add(target)
        try:
            wait_until(connection, lambda: callbacks.finished >= target, timeout)
        finally:
            if callbacks.finished >= target:
                callbacks.awaited.discard(target)
    _raise_exit(connection)


def _check_for_stall(connection: Connection, stall: Callable[[], str | None]) -> str | None:
    if failure := connection.starter.failure:
        return failure
    mirror = connection.mirror
    # Requests and callbacks that are under way may change everything.
    busy = mirror.callbacks.posted > mirror.callbacks.finished and not mirror.callbacks.is_current
    if connection.error or busy or not connection.outbox.empty or mirror.writer.cursor < connection.outbox.sent:
        return None
    try:
        return stall()
    except DatabaseError:
        return None


def _last_pilot_log(connection: Connection) -> str:
    ended = [pilot for pilot in connection.mirror.pilot_records() if pilot.state in FINAL]
    if not ended:
        return ""
    pilot = max(ended, key=lambda each: each.entry)
    lines = "".join(f"\n  {line}" for line in pilot.log.splitlines()[-_LOG_LINES:])
    return f"\nThe last pilot to end, {pilot.uid}, is {pilot.state}: {pilot.reason}{lines and '. Its log ends:'}{lines}"


def _raise_exit(connection: Connection) -> None:
    callbacks = connection.mirror.callbacks
    if callbacks.exit is not None and threading.current_thread() is threading.main_thread():
        request, callbacks.exit = callbacks.exit, None
        raise request
