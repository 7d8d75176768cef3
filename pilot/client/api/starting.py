"""`start`: a Session, a UnitManager and its pilots in one call."""

import atexit
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Unpack, cast

from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.mirror import record_of
from pilot.client.describe.hints import PilotFields, PilotOptions
from pilot.client.describe.resources import Resources
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec
from pilot.model.scheduler import Scheduler
from pilot.model.states import State
from pilot.store.address import SQLITE_PREFIX, Address

from . import closing, prompts
from .echo import echo_of
from .pilot_manager import PilotDescription
from .session import Session, UnitManager, manager_types, open_sessions, state_of

_started: weakref.WeakKeyDictionary[Session, str | None] = weakref.WeakKeyDictionary()  # The value is the given name.
_lock = threading.RLock()


def start(
    name: str | None = None,
    *,
    database_url: str | None = None,
    scheduler: str | type[Scheduler] | None = None,
    max_pilots: int | None = None,
    echo: bool = False,
    **pilot_fields: Unpack[PilotOptions],
) -> UnitManager:
    """Open a Session, and return a UnitManager with a pilot of these ComputePilotDescription fields. Tasks go to it.

    A Session called `name` is made, or else resumed with the pilots that it still has. The store is the default one
    for a pilot on this host, and "managed" for any other unless `$PILOT_DB_URL` names a MongoDB. With `max_pilots`,
    up to that many pilots are started while units wait. With `echo`, what units print appears here.

    A `with` block on the manager ends as a Session's does. Otherwise the Session stays open until
    `manager.session.close()`, and its work goes on when this process ends.
    """
    return start_with(Session, name, database_url, scheduler, max_pilots, echo, cast(PilotFields, pilot_fields))


def start_with(
    session_type: type[Session],
    name: str | None,
    database_url: str | None,
    scheduler: str | type[Scheduler] | None,
    max_pilots: int | None,
    echo: bool,
    description: PilotDescription,
) -> UnitManager:
    """Do as `start` does, with another class of Session."""
    # The description is checked before a store is chosen, so that a bad one starts no MongoDB.
    with warnings.catch_warnings(action="ignore"):
        spec = Resources().spec(description, Address("mongodb://"))
    has_mongodb = not (os.environ.get("PILOT_DB_URL") or SQLITE_PREFIX).startswith(SQLITE_PREFIX)
    url = "managed" if database_url is None and not spec.local and not has_mongodb else database_url
    with _lock:
        session, undo = _open(session_type, name, url)
        try:
            manager = manager_types(session)[0](session, scheduler)
            provide_pilots(manager, description, spec, max_pilots)
            connection = state_of(session).connection
            if echo:
                echo_of(connection).follow_all()
            elif connection.mirror.observer is not None:
                echo_of(connection).stop()
        except BaseException:
            with contextlib.suppress(PilotException):
                undo()
            raise
        # Tasks go to the last open Session.
        open_sessions.remove(session)
        open_sessions.append(session)
        _started[session] = name
        atexit.unregister(_at_exit)  # The latest handler runs first, and this one needs the connections still open.
        atexit.register(_at_exit, os.getpid())
    return manager


def _open(session_type: type[Session], name: str | None, url: str | None) -> tuple[Session, Callable[[], None]]:
    """Return the Session, and a function that leaves it as it was found."""
    if (session := _still_open(session_type, name, url)) is not None:
        state_of(session).recall_earlier_run()
        return session, lambda: None
    opened = session_type(url, name=name, resume=name is not None)
    state = state_of(opened)

    def undo() -> None:
        state.connection.refresh()
        busy = state.count_unfinished() or any(pilot.live for pilot in state.connection.mirror.pilot_records())
        opened.close(cleanup=state.is_new, terminate=state.is_new or not busy)

    return opened, undo


def _still_open(session_type: type[Session], name: str | None, url: str | None) -> Session | None:
    """Find the Session of an earlier call like this one, as when a cell is run again."""
    if name is None and not prompts.is_interactive():
        return None
    for session in reversed(open_sessions):
        state = state_of(session)
        alike = type(session) is session_type and session in _started and _started[session] == name
        # A `with` block closes its Session, so neither that block nor another thread may share it.
        available = not state.in_block and state.opener is threading.current_thread()
        if alike and available and state.connection.address.is_same_store(resolve_address(url, session=name)):
            with contextlib.suppress(PilotException):
                state.connection.require_open()
                state.connection.refresh()
                if not session.closed:
                    return session
            session.detach()
    return None


def provide_pilots(manager: UnitManager, description: PilotDescription, spec: PilotSpec, most: int | None) -> None:
    """Start the pilot or set the rule, in place of those that an earlier call made on that resource."""
    state = state_of(manager.session)
    earlier = [pilot for pilot in manager.get_pilots() if record_of(pilot).live]
    rules = state.connection.mirror.managers[manager.uid].rules
    if spec.description == b"{}" and most is None and (earlier or any(rule.can_launch for rule in rules)):
        return  # A call that describes no pilot takes the Session as it is.

    def is_replaced(other: PilotSpec, autoscaled: bool) -> bool:
        differs = other.description != spec.description or autoscaled != (most is not None)
        return differs and other.resource == spec.resource

    pilot_manager = manager_types(manager.session)[1](manager.session)
    if most is None:
        manager.add_pilots(pilot_manager.submit_pilots(description))
    else:
        manager.autoscale(description, most)
    if any(is_replaced(rule.spec, True) for rule in rules):
        manager.autoscale(None)
        if most is not None:
            manager.autoscale(description, most)
    own = [pilot for pilot in earlier if record_of(pilot).manager in (None, pilot_manager.uid)]
    if replaced := [each for each in own if is_replaced(record_of(each).spec, record_of(each).manager is None)]:
        manager.remove_pilots(replaced)
        bound = (State.PENDING_EXECUTION, State.ALLOCATING, State.EXECUTING, State.PENDING_OUTPUT_STAGING)
        busy = {unit.pilot_id for unit in manager.get_units(state=(*bound, State.STAGING_OUTPUT))}
        for pilot in replaced:
            if pilot.uid not in busy and not record_of(pilot).serves:
                pilot.cancel()


def _at_exit(pid: int) -> None:
    for session in list(_started) if os.getpid() == pid else ():
        if not (connection := state_of(session).connection).closed:
            with contextlib.suppress(PilotException):
                connection.settle()
                closing.print_unfinished(connection, in_python=False)
