"""A Session: the managers, pilots and units that belong together, and how a script's part in them ends."""

import contextlib
import os
import shlex
import shutil
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from pilot.home import home
from pilot.launchers.environment import Origin
from pilot.model import messages, records
from pilot.model.errors import BadParameter, DoesNotExist, PilotException
from pilot.model.reasons import label
from pilot.model.records import PilotSpec
from pilot.model.states import FINAL, State
from pilot.model.work import file_name
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.bells import listens, new_uid
from pilot.store.records import all_sessions, session_of_manager
from pilot.store.session_store import SessionStore

from . import waiting
from .arguments import like, uids_of
from .connection import Connection
from .manager import BaseManager
from .pilot_manager import PilotManager
from .resources import Context, Resources
from .unit_manager import UnitManager

_MOST_NAME_LENGTH = 200
_CLOSE_PATIENCE = 60.0
_INTERRUPT_PATIENCE = 5.0
open_sessions: list["Session"] = []  # innermost last


class Session:
    """`name` makes a new Session with that uid, `uid` reconnects, and `resume` makes or reopens a named one."""

    _unit_manager = UnitManager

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
        self._open(Address.resolve(database_url, database_name), uid, name, bool(resume))

    def _open(self, address: Address, uid: str | None, name: str | None, resume: bool) -> None:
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
        self._resources, self._lock = Resources(), threading.RLock()
        self._managers: dict[str, BaseManager] = {}
        # What an earlier run of the script made, for this one to take up in the same order.
        earlier = self._manager_records() if resume else []
        self._earlier_managers = {
            kind: [each.uid for each in earlier if bool(each.scheduler) == kind] for kind in (True, False)
        }
        self._earlier_pilots = [pilot for pilot in connection.mirror.pilot_records() if resume]
        self._earlier_pairs = {(manager, pilot.uid) for pilot in self._earlier_pilots for manager in pilot.serves}
        open_sessions.append(self)
        if resume and not is_new:
            connection.request(messages.Reopen())
        elif is_new or connection.has_work():
            connection.attach()

    @classmethod
    def _at(cls, address: Address, uid: str) -> Self:
        session = cls.__new__(cls)
        session._open(address, uid, None, False)
        return session

    @classmethod
    def _of_manager(cls, manager: str, database_url: str | None, database_name: str | None) -> Self:
        address = Address.resolve(database_url, database_name)
        with contextlib.closing(connect(address)) as backend:
            uid = session_of_manager(backend, manager)
        if uid is None:
            raise DoesNotExist(f"The store {address} has no manager {manager!r}. Check the uid and the database_url.")
        return cls._at(address, uid)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self._counts().items()) or "no units"
        return f"<Session {self.uid!r} on {self._connection.address}: {counts}>"

    def _repr_html_(self) -> str:
        from .notebook import session_html

        return session_html(self)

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
        connection = self._connection
        connection.refresh()
        here = socket.gethostname()
        services = [
            {"host": beat.host, "pid": beat.pid}
            for beat in connection.store.records.beats(role="SERVICE")
            if beat.host != here or listens(beat.uid)
        ]
        pilots = [
            {
                "uid": pilot.uid,
                "name": pilot.name,
                "state": str(pilot.state),
                "resource": pilot.resource,
                "reason": pilot.reason,
            }
            | {name: pilot.resource_detail[name] for name in ("cores", "memory", "gpus", "time_left")}
            | {
                "agents": [
                    {"host": node.host, "pid": node.pid} for node in pilot._record.nodes if pilot.state not in FINAL
                ]
            }
            for pilot in list(connection.mirror.pilots.values())
        ]
        units = {str(state): count for state, count in self._counts().items()}
        service = next(iter(services), None)
        return {"uid": self.uid, "closed": self.closed, "service": service, "units": units, "pilots": pilots}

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
        return self._get_managers(PilotManager, self.list_pilot_managers(), pilot_manager_ids)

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
        """Cancel unfinished units and pilots, and with `cleanup` delete the records. Without `terminate`, only detach."""
        connection = self._connection
        if connection.closed:
            return
        if terminate is not None and not terminate:
            if cleanup:
                raise BadParameter("cleanup=True deletes the Session, so its work cannot go on. Drop terminate=False.")
            self.detach()
            return
        try:
            if not self.closed or connection.has_work():
                connection.request(messages.Close())
            self._await_pilots(_CLOSE_PATIENCE)
            waiting.await_callbacks(connection, None)
            if cleanup:
                self._erase()
            else:
                connection.mirror.fold()  # so that the records are complete for queries and for the cache
        except KeyboardInterrupt:
            self._say(f"closing goes on in the background. To check: {self._command('status')}")
            raise
        finally:
            self._let_go()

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
                waiting.await_callbacks(self._connection, None)
                self._sum_up_failures()
            except BaseException:
                self._interrupt()
                raise
            self.close()

    def _interrupt(self) -> None:
        """Stop the pilots on this machine and cancel nothing, whatever goes wrong meanwhile."""
        connection, stopped = self._connection, False
        try:
            with contextlib.suppress(PilotException), connection.hurry(_INTERRUPT_PATIENCE):
                connection.request(messages.StopLocalPilots())
                stopped = True
                self._await_pilots(_INTERRUPT_PATIENCE, only_local=True)
        finally:
            running = sum(pilot.live for pilot in connection.mirror.pilot_records())
            self._say(
                f"{self._unfinished(settled=False)} unfinished units are kept; "
                f"{'local pilots are stopped, and ' if stopped else ''}{running} pilots go on. "
                f"To resume: Session(name={self.uid!r}, resume=True). To cancel: {self._command('cancel')}"
            )
            with contextlib.suppress(PilotException), connection.hurry(0):
                self._let_go()

    def _await_pilots(self, patience: float, only_local: bool = False) -> None:
        pilots = [each for each in self._connection.mirror.pilots.values() if each._record.spec.local or not only_local]
        waiting.wait_until(self._connection, lambda: all(pilot.state in FINAL for pilot in pilots), patience)

    def _erase(self) -> None:
        connection = self._connection
        for unit in list(connection.mirror.units.values()):
            unit._rescue()
        folder = connection.folder
        with contextlib.suppress(DoesNotExist):  # it may be gone before its answer is read
            connection.request(messages.Close(erase=True))
        deadline = time.monotonic() + 10 * _CLOSE_PATIENCE
        while connection.store.records.session() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        connection.close()
        shutil.rmtree(folder, ignore_errors=True)

    def _let_go(self) -> None:
        with contextlib.suppress(ValueError):
            open_sessions.remove(self)
        self._connection.close()

    def _sum_up_failures(self) -> None:
        if not (count := self._counts().get(State.FAILED)):
            return
        self._connection.mirror.fold()
        failed = self._connection.store.records.unit_page({"state": str(State.FAILED)}, order="serial", limit=10_000)
        causes = Counter((unit.reason or "").partition("\n")[0] for unit in failed)
        examples = {(unit.reason or "").partition("\n")[0]: label(unit) for unit in reversed(failed)}
        lines = [f"\n  {times} x {cause} (first: {examples[cause]})" for cause, times in causes.most_common(5)]
        self._say(f"{count} of {sum(self._counts().values())} units failed:{''.join(lines)}")

    def _say(self, text: str) -> None:
        shown = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
        print(f"pilot: Session {self.uid}: {shown}", file=sys.stderr, flush=True)

    def _command(self, verb: str) -> str:
        return shlex.join(["pilot", verb, self.uid])

    def _counts(self) -> Counter[State]:
        return sum((Counter(manager.counts) for manager in self._manager_records()), Counter())

    def _unfinished(self, settled: bool = True) -> int:
        if settled:
            waiting.await_callbacks(self._connection, None)  # they may submit more
            self._connection.refresh()
        return sum(manager.unfinished for manager in self._manager_records())

    def _manager_records(self) -> list[records.Manager]:
        managers = [each for each in list(self._connection.mirror.managers.values()) if not each.hidden]
        return sorted(managers, key=lambda manager: manager.order)

    def _get_managers(self, kind: type[BaseManager], known: list[str], given: Any) -> Any:
        uids = known if given is None else uids_of(given, kind.__name__)
        if missing := [uid for uid in uids if uid not in known]:
            raise DoesNotExist(f"The Session {self.uid!r} has no {kind.__name__} {missing[0]!r}. It has: {known}.")
        with self._lock:
            return like(given, [self._managers.get(uid) or kind._existing(self, uid) for uid in uids])

    def _next_manager(self, of_units: bool) -> str | None:
        with self._lock:
            earlier = self._earlier_managers[of_units]
            return earlier.pop(0) if earlier else None

    def _resume_pilot(self, manager: str, spec: PilotSpec) -> str | None:
        with self._lock:
            for pilot in self._earlier_pilots:
                alike = (pilot.manager, pilot.spec.description) == (manager, spec.description)
                if alike and self._connection.mirror.pilots[pilot.uid]._record.live:
                    self._earlier_pilots.remove(pilot)
                    return pilot.uid
        return None

    def _was_resumed(self, manager: str, pilot: str) -> bool:
        """Whether an earlier run added this pilot, and this run has not yet."""
        with self._lock:
            found = (manager, pilot) in self._earlier_pairs
            self._earlier_pairs.discard((manager, pilot))
            return found

    def _pilot_specs(self, descriptions: list[Any]) -> list[PilotSpec]:
        specs = [self._resources.spec(description, self._connection.address) for description in descriptions]
        origin = Origin.here().save(self._connection.folder / "origins" / new_uid()) if specs else None
        return [replace(spec, origin=origin) for spec in specs]


def list_sessions(database_url: str | None = None, database_name: str | None = None) -> list[str]:
    """The uids of the Sessions in a store, oldest first."""
    with contextlib.closing(connect(Address.resolve(database_url, database_name))) as backend:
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
