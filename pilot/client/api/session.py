"""A Session: the managers, pilots and units that belong together, and how a script's part in them ends."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection import waits
from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.connection import Connection
from pilot.client.describe.arguments import like, uids_of
from pilot.client.describe.resources import Context, Resources
from pilot.client.views.notebook import session_html
from pilot.client.views.status import status_of
from pilot.launchers.environment import SubmitEnvironment
from pilot.model import messages, records
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, PilotException
from pilot.model.records import PilotSpec
from pilot.model.states import State
from pilot.model.work import file_name
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.records import all_sessions, session_of_manager
from pilot.store.session_store import SessionStore
from pilot.system.state_folder import home
from pilot.system.uids import new_uid

from . import closing
from .base_manager import BaseManager
from .pilot_manager import PilotManager
from .resumption import Resumption
from .unit_manager import UnitManager

_MOST_NAME_LENGTH = 200
open_sessions: list["Session"] = []  # innermost last


class Session:
    """`name` makes a new Session with that uid, `uid` reconnects, and `resume` makes or reopens a named one."""

    _unit_manager = UnitManager
    _pilot_manager = PilotManager

    def __init__(
        self,
        database_url: str | None = None,
        database_name: str | None = None,
        uid: Any = None,
        name: str | None = None,
        resume: bool = False,
    ) -> None:
        uid = None if uid is None else uids_of([uid], "Session")[0]
        _check_identity(uid, name, bool(resume))
        self._open(resolve_address(database_url, database_name), uid, name, bool(resume))

    def _open(self, address: Address, uid: str | None, name: str | None, resume: bool, outermost: bool = False) -> None:
        backend = connect(address)
        try:
            store = SessionStore(backend, uid or name or f"session.{datetime.now():%Y%m%d-%H%M%S}.{new_uid()[:6]}")
            is_new = uid is None and _create(store, name)
            if uid is not None and store.records.session() is None:
                raise DoesNotExist(
                    f"The store {address} has no Session {uid!r}. list_sessions() names those that it has."
                )
            if uid is None and not is_new and not resume:
                raise BadParameter(
                    f"A Session named {name!r} exists already. Choose another name, carry on with resume=True, "
                    f"or look at it with Session(uid={name!r})."
                )
            self._connection = connection = Connection(address, store)
        except BaseException:
            backend.close()
            raise
        self._reconnected = uid is not None and not resume
        self._only_read = self._reconnected and self.closed  # it can take no calls
        self._resources, self._lock = Resources(), threading.RLock()
        self._managers: dict[str, BaseManager] = {}
        mirror = connection.mirror
        with mirror.changed:
            self._earlier = Resumption(mirror.manager_records(), mirror.pilots.values()) if resume else Resumption()
        self._opener = None if outermost else threading.current_thread()
        open_sessions.insert(0 if outermost else sys.maxsize, self)
        try:
            if resume and not is_new:
                connection.request(messages.Reopen())
            elif is_new or connection.has_work():
                connection.attach()
        except BaseException:
            self._abandon()
            raise

    @classmethod
    def _at(cls, address: Address, uid: str, outermost: bool = False) -> Self:
        session = cls.__new__(cls)
        session._open(address, uid, None, False, outermost)
        return session

    @classmethod
    def _of_manager(cls, manager: str, database_url: str | None, database_name: str | None) -> Self:
        address = resolve_address(database_url, database_name)
        with contextlib.closing(connect(address)) as backend:
            uid = session_of_manager(backend, manager)
        if uid is None:
            raise DoesNotExist(f"The store {address} has no manager {manager!r}. Check the uid and the database_url.")
        return cls._at(address, uid, outermost=True)  # a look at old work must not take the calls of an open block

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self._counts().items()) or "no units"
        return f"<Session {self.uid!r} on {self._connection.address}: {counts}>"

    def _repr_html_(self) -> str:
        return session_html(self._connection.mirror.session, self._counts(), self._connection.mirror.pilot_records())

    @property
    def uid(self) -> str:
        return self._connection.store.uid

    @property
    def name(self) -> str:
        """The name that it was given, or else its uid."""
        return self.uid

    @property
    def created(self) -> datetime:
        return datetime.fromtimestamp(self._connection.mirror.session.created, UTC)

    @property
    def closed(self) -> bool:
        """Whether `close` has ended its work, in this or another process."""
        return self._connection.mirror.session.closed

    def as_dict(self) -> dict[str, Any]:
        address = self._connection.address
        own = {name: getattr(self, name) for name in ("uid", "name", "created", "closed")}
        return own | {"database_url": str(address), "database_name": address.database}

    def status(self) -> dict[str, Any]:
        """Its service, its units by state and its pilots, as plain JSON values."""
        return status_of(self._connection)

    def list_unit_managers(self) -> list[str]:
        self._connection.require_open()
        self._connection.refresh()
        return [manager.uid for manager in self._manager_records() if manager.scheduler]

    def list_pilot_managers(self) -> list[str]:
        self._connection.require_open()
        self._connection.refresh()
        return [manager.uid for manager in self._manager_records() if not manager.scheduler]

    def get_unit_managers(self, unit_manager_ids: Any = None) -> Any:
        return self._get_managers(self._unit_manager, self.list_unit_managers(), unit_manager_ids)

    def get_pilot_managers(self, pilot_manager_ids: Any = None) -> Any:
        return self._get_managers(self._pilot_manager, self.list_pilot_managers(), pilot_manager_ids)

    def add_resource_config(self, config_or_path: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self._resources.add_config(config_or_path)

    def get_resource_config(self, label: str) -> dict[str, Any]:
        return self._resources.config(label)

    def add_context(self, context: Context) -> None:
        self._resources.add_context(context)

    def list_contexts(self) -> list[Context]:
        return list(self._resources.contexts)

    def detach(self) -> None:
        """Let go of the Session in this process. Its work goes on."""
        try:
            self._connection.settle()
        finally:
            self._let_go()

    def close(self, cleanup: bool = False, terminate: bool = True) -> None:
        """Cancel unfinished units and pilots; `cleanup` deletes the records too. Without `terminate`, only detach."""
        connection = self._connection
        if terminate is not None and not terminate:
            if cleanup:
                raise BadParameter("cleanup=True deletes the Session, so its work cannot go on. Drop terminate=False.")
            self.detach()
        elif not connection.closed:
            try:
                closing.terminate(connection, cleanup)
            except (IncorrectState, DoesNotExist):
                if not connection.closed and connection.store.records.session() is not None:
                    raise  # otherwise another thread or process got there first
            finally:
                self._let_go()
        elif cleanup and self.closed:  # as after a `with` block
            with contextlib.suppress(DoesNotExist), self._at(connection.address, self.uid) as again:
                if again.closed and again.created == self.created:
                    closing.rescue_handles(connection)
                    again.close(cleanup=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._connection.closed:
            return
        if self._reconnected:
            self.detach()
        elif error is not None and not (isinstance(error, SystemExit) and not error.code and not self._unfinished()):
            self._interrupt()
        else:
            try:
                while self._unfinished() or not self._connection.outbox.empty:
                    for manager in self.get_unit_managers():
                        manager._wait_for_all(None)
                closing.sum_up_failures(self._connection)
            except BaseException:
                self._interrupt()
                raise
            self.close()

    def _interrupt(self) -> None:
        try:
            closing.interrupt(self._connection)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        """Let go at once, even of a store that is away."""
        with contextlib.suppress(PilotException), self._connection.hurry(0):
            self._let_go()

    def _let_go(self) -> None:
        with contextlib.suppress(ValueError):
            open_sessions.remove(self)
        self._connection.close()

    def _counts(self) -> Counter[State]:
        return self._connection.mirror.unit_counts()

    def _unfinished(self) -> int:
        """0 only if no callback is left that could submit more."""
        while True:
            seen = self._manager_records()
            waits.await_callbacks(self._connection, None)
            self._connection.refresh()
            managers = self._manager_records()
            if (count := sum(manager.unfinished for manager in managers)) or managers == seen:
                return count

    def _manager_records(self) -> list[records.Manager]:
        return self._connection.mirror.manager_records()

    def _get_managers(self, kind: type[BaseManager], known: list[str], given: Any) -> Any:
        uids = known if given is None else uids_of(given, kind.__name__)
        if missing := [uid for uid in uids if uid not in known]:
            raise DoesNotExist(f"The Session {self.uid!r} has no {kind.__name__} {missing[0]!r}. It has: {known}.")
        with self._lock:
            return like(given, [self._managers.get(uid) or kind._existing(self, uid) for uid in uids])

    def _pilot_specs(self, descriptions: list[Any]) -> list[PilotSpec]:
        specs = [self._resources.spec(description, self._connection.address) for description in descriptions]
        try:
            encode(specs)
        except UnicodeEncodeError as error:
            raise BadParameter(f"A pilot's description must be valid UTF-8, and {error.object!r:.80} is not.") from None
        origin = (
            SubmitEnvironment.capture(self._connection.address).save(self._connection.folder / "origins" / new_uid())
            if specs
            else None
        )
        return [replace(spec, origin=origin) for spec in specs]


def list_sessions(database_url: str | None = None, database_name: str | None = None) -> list[str]:
    """The uids of the Sessions in a store, oldest first."""
    with contextlib.closing(connect(resolve_address(database_url, database_name))) as backend:
        return [session.uid for session in all_sessions(backend)]


def _check_identity(uid: str | None, name: object, resume: bool) -> None:
    if name is not None and not (
        isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _MOST_NAME_LENGTH
    ):
        raise BadParameter(f"A Session's name must be 1 to {_MOST_NAME_LENGTH} printable characters, not {name!r:.80}.")
    if uid is not None and name not in (None, uid):
        raise BadParameter(f"uid={uid!r} reconnects and name={name!r} makes a new Session. Give one of them.")
    if resume and uid is None and name is None:
        raise BadParameter("resume=True needs a name, by which the next run finds the Session.")


def _create(store: SessionStore, name: str | None) -> bool:
    folder = home() / "sessions" / f"{file_name(store.uid)[:100]}.{new_uid()[:6]}"
    return store.records.create(records.Session(store.uid, time.time(), socket.gethostname(), str(folder), name))
