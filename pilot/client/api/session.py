"""The Session and its managers, and the Sessions that are open in this process.

These classes name one another, so they stand in one module. The managers' methods are in their own files.
"""

# A uid is a `str`, and so an `Iterable[str]` too. The first overload that matches is the right one.
# mypy: disable-error-code="overload-overlap"
import contextlib
import copyreg
import os
import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, overload

from msgspec.msgpack import decode

from pilot.client.connection.addresses import candidate_stores, find_session, resolve_address, warn_of_namesake
from pilot.client.connection.connection import OUTAGE_TIMEOUT, connection_of
from pilot.client.describe.arguments import like, uids_of
from pilot.client.describe.hints import Uid, Uids
from pilot.client.describe.resources import Context
from pilot.client.views.notebook import session_html
from pilot.client.views.status import status_of
from pilot.launchers.base import AgentTicket
from pilot.model import messages
from pilot.model.errors import BadParameter, DatabaseError, DoesNotExist, IncorrectState, PilotException
from pilot.model.records import ActorPart, Manager
from pilot.model.scheduler import Scheduler
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.records import all_sessions, session_of_manager
from pilot.system import forks
from pilot.system.uids import new_uid
from pilot.values import pickling, worker_state
from pilot.values.scope import scope

from . import closing, prompts, restarting, sharing
from .actor_handle import ActorHandle, reduce_actor
from .base_manager import BaseManager, create_manager
from .echo import echo_of
from .handles import ComputeUnit
from .pilot_manager import BasePilotManager
from .session_state import SessionState
from .unit_manager import BaseUnitManager, unit_manager_record

M = TypeVar("M", bound="PilotManager | UnitManager")
_MOST_NAME_LENGTH = 200
open_sessions: list["Session"] = []  # The innermost is last.
_worker_session: "Session | None" = None
_opening = forks.ForkSafeLock()


class PilotManager(BasePilotManager):
    """Starts and stops the pilots of a Session."""

    def __init__(self, session: "Session") -> None:
        """Make a manager in `session`. With `resume=True`, take up the earlier run's next one instead."""
        state = state_of(session)
        self.session = session
        """The Session that it belongs to."""
        uid = state.earlier.manager(of_units=False) or f"pmgr.{new_uid()}"
        super().__init__(state, create_manager(state, Manager(uid)))


class UnitManager(BaseUnitManager):
    """Takes units, and has its scheduler place them on the pilots that were added to it."""

    def __init__(
        self,
        session: "Session",
        scheduler: str | type[Scheduler] | None = None,
        input_transfer_workers: int = 2,
        output_transfer_workers: int = 2,
        raise_insufficient: bool = True,
    ) -> None:
        """Make a manager in `session`. With `resume=True`, take up the earlier run's next one instead.

        `scheduler` is a name such as SCHED_ROUND_ROBIN, "module:Class", or a subclass of Scheduler. The default is
        backfilling. The two counts of workers limit how many transfers of files run at once. Without
        `raise_insufficient`, a unit that is too large for all its pilots waits, and is not refused.
        """
        state = state_of(session)
        self.session = session
        """The Session that it belongs to."""
        workers = input_transfer_workers, output_transfer_workers
        record, blobs = unit_manager_record(scheduler, *workers, raise_insufficient)
        record.uid = state.earlier.manager(of_units=True) or record.uid
        super().__init__(state, create_manager(state, record, blobs))

    @classmethod
    def reconnect(cls, uid: Uid, database_url: str | None = None, database_name: str | None = None) -> Self:
        """Return the manager with this uid, with its scheduler, pilots and units, from any process.

        This opens its Session, which is `manager.session`. Raises DoesNotExist if the store has no such manager.
        """
        uid = uids_of([uid], "UnitManager")[0]
        address, found = _find_manager(database_url, database_name, uid)
        # Looking at earlier work must not draw tasks away from the Session of an open `with` block.
        session = Session._at(address, found, outermost=True)
        if uid not in session.list_unit_managers():
            session.detach()
            raise DoesNotExist(f"{uid} is not a UnitManager.")
        return _existing_manager(cls, session, uid)

    def __enter__(self) -> Self:
        """A `with` block on a manager, as `start` returns it, is one on its Session."""
        self.session.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.session.__exit__(kind, error, trace)


class Session:
    """The managers, pilots and units that belong together. They are kept in a store, and outlive this process.

    A `with` block waits for all units as it ends, and then closes the Session. After an exception it stops the local
    pilots and keeps the units, so that the script can be resumed. A Session that was opened by `uid` only detaches.
    If several scripts have opened it by name, each waits for its own units, and the last one closes it.
    """

    _unit_manager = UnitManager
    _pilot_manager = PilotManager

    def __init__(
        self,
        database_url: str | None = None,
        database_name: str | None = None,
        uid: Uid | None = None,
        name: str | None = None,
        resume: bool = False,
        echo: bool = False,
    ) -> None:
        """Make a new Session, or open an existing one.

        `database_url` is "sqlite:///path", "mongodb://host/database" or "managed". It defaults to `$PILOT_DB_URL`,
        or else to a SQLite file in the state folder. `name` becomes the new Session's uid, and raises BadParameter if
        it is taken, unless `resume` is set to reopen that Session. `uid` reconnects, or raises DoesNotExist.
        With `echo`, what units print appears in this process's terminal or cell.
        """
        uid = None if uid is None else uids_of([uid], "Session")[0]
        _check_identity(uid, name, bool(resume))
        if uid is None:
            address = resolve_address(database_url, database_name, name)
        else:
            address = find_session(database_url, database_name, uid)
        self._open(SessionState(address, uid, name, bool(resume)), bool(resume))
        if name is not None and self._state.is_new:
            warn_of_namesake(database_url, name)
        if echo:
            echo_of(self._connection).follow_all()

    def _open(self, state: SessionState, resume: bool = False, outermost: bool = False) -> None:
        self._state, self._connection, self._lock = state, state.connection, forks.ForkSafeLock()
        state.connection.session = weakref.ref(self)
        if outermost:
            state.opener = None
        prompts.after_each_interrupt(_print_unfinished)
        open_sessions.insert(0 if outermost else sys.maxsize, self)
        try:
            if resume and not state.is_new:
                state.connection.request(messages.Reopen())
                state.recall_earlier_run()  # Another script may have closed the Session meanwhile.
            elif state.is_new or state.connection.has_work():
                state.connection.attach()
            if state.is_new:
                # The first pilot needs this slow import, and there is time for it while the service starts.
                import importlib.metadata  # noqa: F401
        except BaseException:
            self._abandon()
            raise

    @classmethod
    def _at(cls, address: Address, uid: str, outermost: bool = False) -> Self:
        session = cls.__new__(cls)
        session._open(SessionState(address, uid, None, False), outermost=outermost)
        return session

    def __repr__(self) -> str:
        units = self._connection.mirror.unit_counts()
        counts = ", ".join(f"{count} {state}" for state, count in units.items()) or "no units"
        return f"<Session {self.uid!r} on {self._connection.address}: {counts}>"

    def _repr_html_(self) -> str:
        mirror = self._connection.mirror
        return session_html(mirror.session, mirror.unit_counts(), mirror.pilot_records())

    @property
    def uid(self) -> str:
        """Its identifier. `Session(uid=...)` reconnects with it from any process."""
        return self._connection.store.uid

    @property
    def name(self) -> str:
        """The name that it was given, or else its uid."""
        return self.uid

    @property
    def created(self) -> datetime:
        """When it was first made, in UTC."""
        return datetime.fromtimestamp(self._connection.mirror.session.created, UTC)

    @property
    def closed(self) -> bool:
        """Whether `close` has ended its work, in this or another process."""
        return self._connection.mirror.session.closed

    def as_dict(self) -> dict[str, Any]:
        """Return its `uid`, `name`, `created`, `closed`, `database_url` (without password) and `database_name`."""
        address = self._connection.address
        own = {name: getattr(self, name) for name in ("uid", "name", "created", "closed")}
        return own | {"database_url": str(address), "database_name": address.database}

    def status(self) -> dict[str, Any]:
        """Return its `uid`, `closed`, `service`, `units` (counts by state) and `pilots`, as plain JSON values.

        `replicas` says how many of the unfinished units are actors' processes.
        """
        return status_of(self._connection)

    def list_unit_managers(self) -> list[str]:
        """Return the uids of its UnitManagers, oldest first."""
        self._connection.require_open()
        self._connection.refresh()
        return [manager.uid for manager in self._connection.mirror.manager_records() if manager.scheduler]

    def list_pilot_managers(self) -> list[str]:
        """Return the uids of its PilotManagers, oldest first."""
        self._connection.require_open()
        self._connection.refresh()
        return [manager.uid for manager in self._connection.mirror.manager_records() if not manager.scheduler]

    @overload
    def get_unit_managers(self, unit_manager_ids: Uid) -> UnitManager: ...
    @overload
    def get_unit_managers(self, unit_manager_ids: Iterable[Uid] | None = None) -> list[UnitManager]: ...
    def get_unit_managers(self, unit_manager_ids: Uids | None = None) -> object:
        """Return the UnitManager with this uid, or a list for several or by default all. Raises DoesNotExist."""
        return self._get_managers(self._unit_manager, self.list_unit_managers(), unit_manager_ids)

    @overload
    def get_pilot_managers(self, pilot_manager_ids: Uid) -> PilotManager: ...
    @overload
    def get_pilot_managers(self, pilot_manager_ids: Iterable[Uid] | None = None) -> list[PilotManager]: ...
    def get_pilot_managers(self, pilot_manager_ids: Uids | None = None) -> object:
        """Return the PilotManager with this uid, or a list for several or by default all. Raises DoesNotExist."""
        return self._get_managers(self._pilot_manager, self.list_pilot_managers(), pilot_manager_ids)

    def add_resource_config(self, config_or_path: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Add resource configs from a dict or a file. A pilot's `resource` may then be one of their labels."""
        self._state.resources.add_config(config_or_path)

    def get_resource_config(self, label: str) -> dict[str, Any]:
        """Return the resource config with this label as a dict."""
        return self._state.resources.config(label)

    def add_context(self, context: Context) -> None:
        """Add SSH credentials, for the pilots that are submitted from now on."""
        self._state.add_context(context)

    def list_contexts(self) -> list[Context]:
        """Return the contexts that were added. A Session that was opened by `uid` begins with its earlier ones."""
        return list(self._state.resources.contexts)

    def restart_local_pilots(self) -> list[str]:
        """Replace the local pilots that died, as in a reboot, and that units still need. Returns the new ones' uids."""
        self._connection.require_open()
        return restarting.restart_local_pilots(self._connection)

    def detach(self) -> None:
        """Disconnect this process, once all that it has submitted is stored. The Session's work goes on."""
        try:
            self._connection.settle()
            self._connection.await_first_job()
        finally:
            self._disconnect()

    def close(self, cleanup: bool = False, terminate: bool = True) -> None:
        """Cancel the unfinished units and pilots, wait until they have stopped, and disconnect.

        `cleanup` also deletes the Session from the store. With `terminate=False`, this is `detach`.
        Handles stay readable either way.
        """
        connection = self._connection
        if terminate is not None and not terminate:
            if cleanup:
                raise BadParameter("cleanup=True deletes the Session, so its work cannot go on. Drop terminate=False.")
            self.detach()
        elif not connection.closed:
            try:
                closing.terminate(connection, cleanup, self._state.seen_reopening)
            except (IncorrectState, DoesNotExist):
                if not connection.closed and connection.store.records.session() is not None:
                    raise  # Otherwise another thread or process has closed or deleted it first.
            finally:
                self._disconnect()
        elif cleanup and self.closed:  # It was closed earlier, as by a `with` block.
            with contextlib.suppress(DoesNotExist), self._at(connection.address, self.uid) as again:
                if again.closed and again.created == self.created:
                    closing.keep_handles_readable(connection)
                    again.close(cleanup=True)

    def __enter__(self) -> Self:
        self._state.in_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._connection.closed:
            return
        unfinished = self._state.count_unfinished
        if self._state.reconnected:
            self.detach()
        elif error is not None and not (isinstance(error, SystemExit) and not error.code and not unfinished()):
            self._interrupt()
        else:
            try:
                is_last = sharing.wait_at_end(self._state)
                closing.print_failures(self._connection)
            except BaseException:
                self._interrupt()
                raise
            if is_last:
                self.close()
            else:
                self.detach()

    def _interrupt(self) -> None:
        try:
            closing.interrupt(self._connection)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        """Disconnect at once, even if the store is unreachable."""
        with contextlib.suppress(PilotException), self._connection.giving_up_after(0):
            self._disconnect()

    def _disconnect(self) -> None:
        with contextlib.suppress(ValueError):
            open_sessions.remove(self)
        self._connection.close()

    def _get_managers(self, kind: type[M], known: list[str], given: object) -> object:
        uids = known if given is None else uids_of(given, kind.__name__)
        if missing := [uid for uid in uids if uid not in known]:
            raise DoesNotExist(f"The Session {self.uid!r} has no {kind.__name__} {missing[0]!r}. It has: {known}.")
        with self._lock:
            return like(given, [self._state.managers.get(uid) or _existing_manager(kind, self, uid) for uid in uids])


def list_sessions(database_url: str | None = None, database_name: str | None = None) -> list[str]:
    """Return the uids of the Sessions in a store, oldest first. The arguments are those of `Session`."""
    with contextlib.closing(connect(resolve_address(database_url, database_name))) as backend:
        return [session.uid for session in all_sessions(backend)]


def compact_store(database_url: str | None = None, database_name: str | None = None) -> None:
    """Give the space of deleted Sessions back to the file system. A MongoDB that is named by URL is left as it is."""
    with contextlib.closing(connect(resolve_address(database_url, database_name))) as backend:
        backend.compact()


def state_of(session: Session) -> SessionState:
    """Return a Session's private state. Raises BadParameter for anything else."""
    if not isinstance(session, Session):
        raise BadParameter(f"session must be a Session, not {session!r:.80}.")
    return session._state


def reconnect_at(address: Address, uid: str) -> Session:
    """Like `Session(uid=uid)`, for a store whose address has been resolved already."""
    return Session._at(address, uid)


def new_private_session(address: Address) -> Session:
    """Make a Session that tasks never submit to."""
    session, state = Session.__new__(Session), SessionState(address, None, None, False)
    state.takes_calls = False
    session._open(state)
    return session


def manager_types(session: Session) -> tuple[type[UnitManager], type[PilotManager]]:
    """Return the manager classes that go with a Session. `pilot.radical` has its own."""
    return session._unit_manager, session._pilot_manager


def worker_session() -> Session:
    """In a function worker, return the Session of the unit that it runs. It is opened on first use."""
    global _worker_session
    with _opening:
        if _worker_session is None or _worker_session._connection.closed:
            ticket = decode(Path(worker_state.ticket_path or "").read_bytes(), type=AgentTicket)
            _worker_session = _reconnect_through_outage(ticket)
            worker_state.await_submissions = _worker_session._connection.settle
        return _worker_session


def _reconnect_through_outage(ticket: AgentTicket) -> Session:
    """A unit's first use of its Session waits for an absent store, as every later one does."""
    deadline = time.monotonic() + OUTAGE_TIMEOUT
    while True:
        try:
            return Session._at(ticket.address, ticket.session)
        except DatabaseError as error:
            if error.lasting or time.monotonic() > deadline:
                raise
            time.sleep(0.25)


def session_named(uid: str) -> Session:
    """Return the innermost open Session with this uid, or raise IncorrectState."""
    if worker_state.ticket_path is not None:
        worker_session()
    for session in reversed(open_sessions):
        if session.uid == uid:
            return session
    raise IncorrectState(f"This needs the Session {uid!r}, which is not open here. Use Session(uid={uid!r}).")


def unit_named(session: str, uid: str) -> ComputeUnit:
    """Return the handle of a unit of an open Session. A pickled unit is a call of this function."""
    if (unit := session_named(session)._connection.units([uid]).get(uid)) is None:
        raise DoesNotExist(f"The Session {session!r} has no unit {uid!r}.")
    return unit


def _reduce_unit(unit: ComputeUnit) -> tuple[Any, ...]:
    """Among a call's arguments a unit stands for its result. In a closure or a result it stays a unit."""
    if not scope.active:
        raise BadParameter("A unit cannot be pickled. Pass its uid.")
    return pickling.reduce_input(unit) or (unit_named, (connection_of(unit).store.uid, unit.uid))


# This is not `ComputeUnit.__reduce__`, because loading a unit needs the open Sessions, which handles do not know.
copyreg.pickle(ComputeUnit, _reduce_unit)


def actor_named(session: str, manager: str, part: ActorPart, fields: dict[str, Any]) -> ActorHandle:
    """Return the handle of an actor of an open Session. A pickled handle is a call of this function."""
    return ActorHandle(session_named(session)._connection, manager, part, fields)


copyreg.pickle(ActorHandle, partial(reduce_actor, actor_named))


def _find_manager(database_url: str | None, database_name: str | None, uid: str) -> tuple[Address, str]:
    """Return the store that has the manager, and its Session's uid."""
    failure: PilotException | None = None
    for address in candidate_stores(database_url, database_name):
        try:
            with contextlib.closing(connect(address)) as backend:
                if (found := session_of_manager(backend, uid)) is not None:
                    return address, found
        except DatabaseError as error:
            failure = error
        missing = DoesNotExist(f"The store {address} has no manager {uid!r}. Check the uid and the database_url.")
        failure = failure or missing
    assert failure is not None
    raise failure


def _print_unfinished() -> None:
    for session in list(open_sessions):
        closing.print_unfinished(session._connection, in_python=True)


def _existing_manager(kind: type[M], session: Session, uid: str) -> M:
    manager: M = object.__new__(kind)
    manager.session = session
    BaseManager.__init__(manager, session._state, uid)
    return manager


def _check_identity(uid: str | None, name: object, resume: bool) -> None:
    if name is not None and not (
        isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _MOST_NAME_LENGTH
    ):
        raise BadParameter(f"A Session's name must be 1 to {_MOST_NAME_LENGTH} printable characters, not {name!r:.80}.")
    if uid is not None and name not in (None, uid):
        raise BadParameter(f"uid={uid!r} reconnects and name={name!r} makes a new Session. Give one of them.")
    if resume and uid is None and name is None:
        raise BadParameter("resume=True needs a name, by which the next run finds the Session.")
