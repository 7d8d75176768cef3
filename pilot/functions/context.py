"""Chooses the manager that function calls go to, and collects calls in `batch` and `finish` blocks."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Unpack

from msgspec.structs import replace

from pilot.client.api import futures, unit_waits
from pilot.client.api.handles import ComputeUnit, SessionConnection
from pilot.client.api.sending import current_batch, finish_blocks
from pilot.client.api.session import (
    Session,
    UnitManager,
    manager_types,
    open_sessions,
    session_named,
    state_of,
    worker_session,
)
from pilot.client.connection import stalls, waits
from pilot.client.connection.connection import connection_of
from pilot.client.connection.mirror import record_of
from pilot.client.connection.outbox import Drafts
from pilot.client.describe import lazy
from pilot.client.describe.hints import PilotFields
from pilot.model.errors import BadParameter
from pilot.model.states import FINAL, State
from pilot.system import forks
from pilot.values import worker_state

Target = tuple[SessionConnection, str]  # The text is a UnitManager's uid.

_targets: weakref.WeakKeyDictionary[Session, Target] = weakref.WeakKeyDictionary()
_targets_lock = forks.ForkSafeLock()


def set_nesting_limit(levels: int) -> None:
    """Set how many levels deep units may submit further units. The default is 32, and 0 forbids it.

    The limit applies to calls that are submitted from now on. A submission beyond it raises RecursionError.
    """
    if isinstance(levels, bool) or not isinstance(levels, int) or not 0 <= levels <= 10**9:
        raise BadParameter(f"The nesting limit must be a whole number of at least 0, not {levels!r}.")
    worker_state.lineage = replace(worker_state.lineage, nesting_limit=levels)


def innermost_session() -> Session | None:
    """The newest open Session that takes calls, preferring one that this thread opened."""
    found, thread = None, threading.current_thread()
    for session in reversed(open_sessions):
        if (state := state_of(session)).takes_calls:
            if state.opener is thread:
                return session
            found = found or session
    return found


def default_target(pilot_fields: PilotFields | None = None) -> Target:
    """Where calls go. Inside a unit that is its own manager. A Session, manager and pilot are made if needed."""
    if worker_state.ticket_path is not None:
        return state_of(worker_session()).connection, worker_state.lineage.manager
    if (session := innermost_session()) is not None and (target := _targets.get(session)) is not None:
        return target
    with _targets_lock:
        if (session := innermost_session()) is None:
            session = Session()
            end_with_interpreter(session)
        if session not in _targets:
            _targets[session] = state_of(session).connection, _first_manager(session, pilot_fields or {}).uid
        return _targets[session]


def default_manager(**pilot_fields: Unpack[PilotFields]) -> UnitManager:
    """Return the UnitManager that tasks submit to.

    If there is none yet, this makes it as the first task would. Only then do `pilot_fields` describe its pilot.
    """
    if pilot_fields:
        lazy.checked_pilot(pilot_fields)  # A bad field must not leave a manager without a pilot.
    connection, uid = default_target(pilot_fields)
    session = session_named(connection.store.uid)
    known = state_of(session).managers.get(uid)  # Asking the Session would wait for all calls that are on their way.
    return known if isinstance(known, UnitManager) else session.get_unit_managers(uid)


def end_with_interpreter(session: Session) -> None:
    """End the Session when the interpreter exits, as if the rest of the script were its `with` block."""
    pid, reference = os.getpid(), weakref.ref(session)

    @atexit.register
    def end() -> None:
        # At an interactive prompt, the last exception did not end the interpreter, so ignore it.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if os.getpid() == pid and (still_open := reference()) is not None:
            with state_of(still_open).connection.exiting():
                still_open.__exit__(None if error is None else type(error), error, None)

    if forks.is_multiprocessing_child():  # It runs multiprocessing's exit handlers, and may skip the interpreter's.
        from multiprocessing.util import Finalize

        Finalize(None, end, exitpriority=100)


def _first_manager(session: Session, pilot_fields: PilotFields) -> UnitManager:
    state, (unit_manager, pilot_manager) = state_of(session), manager_types(session)
    if not (uids := session.list_unit_managers()):
        manager = unit_manager(session)
    else:
        manager = session.get_unit_managers(uids[0])
        # The script gives its own managers their pilots. Only one left over from an earlier run may need a new pilot.
        if not state.earlier.take_manager(manager.uid):
            return manager
        if (
            any(record_of(pilot).live for pilot in manager.get_pilots())
            or state.connection.mirror.managers[manager.uid].rules
        ):
            return manager
    manager.add_pilots(pilot_manager(session).submit_pilots(pilot_fields))
    return manager


class _Batch:
    """The calls that an open `batch` block has collected."""

    def __init__(self) -> None:
        self.connection: SessionConnection | None = None
        self.drafts = Drafts()
        self.units: list[ComputeUnit] = []
        self.ended = False  # An asyncio task that began inside the block may outlive it.
        forks.reset_in_child(self, _Batch.end)  # A child's calls would be collected in a copy that nobody submits.

    def end(self) -> None:
        self.ended = True

    def add(self, connection: SessionConnection, drafts: Drafts) -> list[ComputeUnit]:
        if self.connection not in (None, connection):
            raise BadParameter("The calls in one batch() must go to one Session.")
        self.connection = connection
        self.drafts.extend(drafts)
        self.units += (units := connection.mirror.adopt(drafts.units))
        return units

    def submit(self, connection: SessionConnection) -> None:
        units = self.drafts.units
        parents = {uid for unit in units for uid, _ in unit.parents} - {unit.uid for unit in units}
        if len(connection.units(parents)) < len(parents):  # Some dependencies have not been spawned yet.
            connection.submit_later(self.drafts)
            connection.settle()
            return
        connection.refresh()
        unit_waits.wait_for_pilot_sizes(connection, units[0].manager, units)
        connection.submit(self.drafts)

    def abandon(self, connection: SessionConnection, error: BaseException) -> None:
        reason = f"its batch was not submitted, because of {type(error).__name__}: {error}"
        connection.mirror.withdraw(self.units, reason)


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Collect the `distribute`, `map` and `spawn` calls in a `with` block, and submit them together when it ends.

    If the block raises or one call is refused, none is submitted. A nested block joins the outer one.
    """
    if (outer := current_batch.get()) is not None and not outer.ended:
        yield
        return
    token = current_batch.set(open_batch := _Batch())
    try:
        try:
            yield
        finally:
            current_batch.reset(token)
            open_batch.end()
        if open_batch.connection is not None:
            open_batch.connection.require_open()  # The Session may have been closed inside the block.
    except BaseException as error:
        if open_batch.connection is not None:
            open_batch.abandon(open_batch.connection, error)
        raise
    if open_batch.connection is not None and open_batch.units:
        try:
            open_batch.submit(open_batch.connection)
        except BadParameter as error:
            open_batch.abandon(open_batch.connection, error)
            raise


class finish:
    """A `with` or `async with` block that ends by waiting for the units spawned or distributed inside it.

    It then raises the first failure. `as` gives the list of those units.
    """

    def __enter__(self) -> list[ComputeUnit]:
        self._units: list[ComputeUnit] = []
        self._token = finish_blocks.set((*finish_blocks.get(), self._units))
        return self._units

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        finish_blocks.reset(self._token)
        if error is None:
            wait_for_all(self._units)

    async def __aenter__(self) -> list[ComputeUnit]:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        import asyncio

        finish_blocks.reset(self._token)
        if error is None:
            await asyncio.gather(*(asyncio.wrap_future(futures.when_final(unit)) for unit in self._units))
            wait_for_all(self._units)


def wait_for_all(units: list[ComputeUnit]) -> None:
    """Wait, then raise the first failure. A failure comes before a cancellation, which it may have caused."""
    for connection in dict.fromkeys(connection_of(unit) for unit in units):
        own = [unit for unit in units if connection_of(unit) is connection]
        waits.wait_for_each(
            connection, own, lambda record: record.state in FINAL, None, partial(stalls.stalled_units, connection)
        )
    for state in (State.FAILED, State.CANCELED):
        for unit in units:
            if unit.state is state:
                unit.result()
