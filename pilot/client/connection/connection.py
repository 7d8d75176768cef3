"""What all the objects of one open Session share: the store, the mirror, the outbox and the way to the service."""

import atexit
import contextlib
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from pilot.model import errors
from pilot.model.errors import DatabaseError, DoesNotExist, IncorrectState, PilotException, Stalled, StoreLost
from pilot.model.messages import Heartbeat, Request, RetryUnits, Role, RunningTry, SubmitUnits
from pilot.model.records import Blob, Pilot, Unit, Value
from pilot.model.states import FINAL, State
from pilot.service import control
from pilot.store.address import Address
from pilot.store.session_store import SessionStore
from pilot.system import forks, linux
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.mounts import network_file_system
from pilot.system.state_folder import home, private_folder
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, service_wakeup

from .addresses import url_unless_default
from .backend_proxy import calling_through
from .condition import Condition
from .health import Health
from .mirror import Mirror, R, Tracked, describe_unsubmitted, record_of
from .outbox import Drafts, Outbox
from .peers import Peers
from .service_starter import ServiceStarter

T = TypeVar("T")
U = TypeVar("U", bound=Tracked[Unit], default=Tracked[Unit], covariant=True)
P = TypeVar("P", bound=Tracked[Pilot], default=Tracked[Pilot], covariant=True)
_FULL_DISK_TIMEOUT = 5.0
_FIRST_JOB_TIMEOUT = 60.0  # The managed server may have to restart first.
OUTAGE_TIMEOUT = 90.0  # How long to wait for an unreachable store, or for a journal that does not move.
# The journal keeps only a writer's latest few refusals, so only this many requests may follow an unread answer.
_MOST_AHEAD = 8
# After this many reads of the journal that nothing waited for, a pause makes the next reads fewer and larger.
_READS_BEFORE_PAUSE, _READ_PAUSE = 50, 0.003


class Connected(Tracked[R]):
    """A tracked record that knows its connection. The handles of units and pilots extend this."""

    __slots__ = ("_connection",)

    def __init__(self, connection: "Connection", record: R) -> None:
        self._connection = connection
        self._record = record
        self._hooks = None


def connection_of(tracked: Connected[Any]) -> "Connection":
    return tracked._connection


class Connection(Generic[U, P]):
    """One process's link to a Session. A thread reads the journal into the mirror until `close`.

    It tracks units and pilots as instances of `unit_type` and `pilot_type`. It starts no service before `attach`.
    """

    def __init__(
        self,
        address: Address,
        store: SessionStore,
        unit_type: Callable[["Connection", Unit], U] = Connected,  # type: ignore[assignment]
        pilot_type: Callable[["Connection", Pilot], P] = Connected,  # type: ignore[assignment]
    ) -> None:
        self.address, self.uid = address, new_uid()
        self._direct = store  # Calls through this store fail at once in an outage.
        # Retrying is safe, because all store calls of an open Session are idempotent.
        self.store = SessionStore(calling_through(store.backend, self._retry), store.uid)
        self.health = Health(store.uid, restarts=address.managed)
        self._journal_thread: threading.Thread | None = None
        self.closed, self._timeout = False, OUTAGE_TIMEOUT
        self.error: DatabaseError | DoesNotExist | None = None  # The journal thread's last round raised this.
        self._serial, self.uid_prefix = itertools.count(), f"unit.{self.uid}."
        self.is_owner = False
        self.session: Callable[[], Any] = lambda: None  # A weak reference to the `Session` that opened this.
        # These are an owner's units that lack its `uid_prefix`: cached, named and retried ones.
        self.named_uids: set[str] = set()
        self._submitted: dict[RunningTry, set[str]] = {}  # Only the present try is kept.
        self.inherited = False  # Whether this is a copy in a forked child.
        self._sends_at_once = forks.may_skip_exit_handlers()
        self._wakeup = Wakeup(self.uid)
        self.mirror = Mirror(self.store, self.uid, self.health, partial(unit_type, self), partial(pilot_type, self))
        self.health.wake_waits = self.mirror.notify
        session = self.mirror.session
        self._service = service_wakeup(session.uid, session.created)
        self.peers = Peers(self.store, self._service)
        self.inside_unit = os.environ.get("PILOT_SESSION_ID") == session.uid and "PILOT_UNIT_ID" in os.environ
        self.outbox = Outbox(store, self.mirror, self.health, self._wake_service, self.running_try)
        self._attached = self._remote = False
        self._attaching, self._counting = forks.ForkSafeLock(), forks.ForkSafeLock()
        self._answers = Condition()  # It guards the two fields below.
        self._last_request = 0  # The batch number of the latest request.
        self._unread: set[int] = set()  # The batch numbers of the requests whose answers have not been read.
        self._heartbeats = 0
        ticket = control.Ticket(address, store.uid, self._service)
        self.starter = ServiceStarter(ticket, store.records, Path(session.folder), lambda: self.folder)
        self._journal_thread = self.health.start_thread("pilot-journal", self._read_journal)
        forks.reset_in_child(self, Connection._leave_to_parent)
        atexit.register(self._at_exit)

    @property
    def folder(self) -> Path:
        """The Session's private folder on this host."""
        session = self.mirror.session
        if session.host == socket.gethostname() or os.path.isdir(session.folder):
            with contextlib.suppress(OSError):
                return private_folder(Path(session.folder))
        return private_folder(home() / "sessions" / os.path.basename(session.folder))

    def new_unit_uid(self) -> str:
        return f"{self.uid_prefix}{next(self._serial):06d}"

    def submitted_by(self, running: RunningTry) -> set[str]:
        """The uids of the units that this process has submitted during its present try."""
        if running not in self._submitted:
            self._submitted = {running: set()}
        return self._submitted[running]

    def _note_submitted(self, units: list[Unit]) -> None:
        if (running := self.running_try()) is not None:
            self.submitted_by(running).update(unit.uid for unit in units)

    def spawner(self) -> str | None:
        """Return the uid of the unit that this process is running, if that unit belongs to this Session."""
        return os.environ.get("PILOT_UNIT_ID") if self.inside_unit else None

    def running_try(self) -> RunningTry | None:
        if (uid := self.spawner()) is None:
            return None
        number = os.environ.get("PILOT_ATTEMPT", "")
        return RunningTry(uid, int(number) if number.isdecimal() else 0, os.environ.get("PILOT_ID", ""))

    def require_open(self) -> None:
        if self.closed:
            uid = self.store.uid
            if self.inherited:
                url = url_unless_default(self.address)
                reconnect = f"Session({f'{url!r}, ' if url else ''}uid={uid!r})"
                raise IncorrectState(f"A Session cannot cross a fork. In the child, use {reconnect}.")
            raise IncorrectState(f"The Session {uid!r} has been closed or detached here. Use Session(uid={uid!r}).")
        self.health.check()
        if isinstance(self.error, DoesNotExist):
            raise DoesNotExist(str(self.error))

    def request(self, request: Request, blobs: dict[Blob, bytes] | None = None) -> None:
        """Return once the journal has accepted the request, or raise its refusal."""
        self.require_open()
        if isinstance(request, SubmitUnits | RetryUnits):
            self.peers.check_service(request.units)
            self._note_submitted(request.units)
            if self.is_owner:
                self.named_uids.update(unit.uid for unit in request.units if not unit.uid.startswith(self.uid_prefix))
        self.attach()
        self._retry(self.outbox.flush)  # If this fails, nothing of the new request has been sent.
        number = 0
        try:
            with self._answers:
                while self._last_request - min(self._unread, default=self._last_request) >= _MOST_AHEAD:
                    self._answers.wait()
                self.require_open()
                self._last_request = number = self.outbox.enqueue(request, blobs)
                self._unread.add(number)
            self._retry(self.outbox.flush, "The request will be sent before the next one, if there is one. ")
            self.await_answer(number)
        finally:
            with self._answers:
                self._unread.discard(number)
                self._answers.notify_all()

    def submit(self, drafts: Drafts) -> list[U]:
        """Submit all or none, and return once the journal has them."""
        units = self.mirror.adopt(drafts.units)
        # Making the request reads the store if a unit has a cache key.
        request = self._retry(lambda: self.outbox.submission(drafts, self.running_try()))
        self.request(request, drafts.blobs)
        return units

    def submit_later(self, drafts: Drafts) -> list[U]:
        """Submit in the background. A unit that would have been refused fails instead.

        A process that may end without its exit handlers would lose what it holds, so it waits for the answer.
        """
        self.require_open()
        self.peers.check_service_in_loop(drafts.units)
        if not self._attached:
            self.attach()
        units = self.mirror.adopt(drafts.units)
        if self.inside_unit:
            self._note_submitted(drafts.units)
        if drafts.derived and self.is_owner:
            self.named_uids.update(drafts.derived)
        self.outbox.hold(drafts, in_background=not self._sends_at_once)
        if self._sends_at_once:
            self.settle()
            self.raise_unsubmitted({unit.manager for unit in drafts.units})
        return units

    def raise_unsubmitted(self, managers: Iterable[str]) -> None:
        """Raise, once, if calls never reached one of these managers, whose counts therefore leave them out."""
        for manager in managers:
            if lost := self.mirror.unsubmitted.pop(manager, None):
                raise IncorrectState(describe_unsubmitted(*lost))

    def settle(self) -> None:
        """Return once the journal has answered all that this process has submitted, and the mirror is up to date."""
        if not self.closed:
            if not self.outbox.empty:
                self._retry(self.outbox.flush)
            if self.mirror.writer.cursor < self.outbox.sent:
                self.await_answer(self.outbox.sent, raising=False)
            self.health.check()

    def await_first_job(self) -> None:
        """Wait until autoscaling has queued a job. A host may end the service with the script, and a job carries on."""

        def is_due() -> bool:
            pilots = [each for each in self.mirror.pilot_records() if each.live and each.rule and not each.spec.local]
            return bool(pilots) and all(each.state is State.LAUNCHING and not each.reason for each in pilots)

        if not self.closed and self.outbox.sent:
            deadline = time.monotonic() + _FIRST_JOB_TIMEOUT
            with self.mirror.changed:
                while is_due() and self.health.failure is None and time.monotonic() < deadline:
                    self.mirror.changed.wait(1)

    def refresh(self) -> None:
        """Do as `settle` does, and also read what other processes have done meanwhile."""
        if not self.closed or self.inherited:
            self.settle()
            self.mirror.catch_up()

    def await_answer(self, number: int, raising: bool = True) -> None:
        """Wait until the service has handled the batch with this number. With `raising`, raise its refusal."""
        mirror, position, since = self.mirror, -1, 0.0
        self._verify_store()
        with mirror.changed:
            while mirror.writer.cursor < number:
                self.health.check()
                if position != mirror.position:
                    position, since = mirror.position, time.monotonic()
                if isinstance(self.error, DoesNotExist):
                    raise self.error
                lasting = self.error is not None and self.error.lasting
                if time.monotonic() - since > min(self._timeout, _FULL_DISK_TIMEOUT if lasting else OUTAGE_TIMEOUT):
                    why = self.error or f"Its service does not answer; see {self.folder / 'service.log'}."
                    raise DatabaseError(f"The request is stored, and will take effect when the Session goes on. {why}")
                if not mirror.changed.wait(1) and (failure := self.starter.failure):
                    raise Stalled(f"The request is stored, but {failure}.")
                self.require_open()
            for refusal in mirror.writer.refusals if raising else ():
                if refusal.batch == number:
                    raise getattr(errors, refusal.error)(refusal.message)

    def units(self, uids: Iterable[str]) -> dict[str, U]:
        """Track those among `uids` that exist, and return them by uid."""
        known = {uid: self.mirror.units.get(uid) for uid in uids}
        if missing := [uid for uid, unit in known.items() if unit is None]:
            self.settle()
            loaded = self.mirror.load(lambda: self.store.records.units_named(missing))
            known |= {record_of(each).uid: each for each in loaded}
        return {uid: unit for uid, unit in known.items() if unit is not None}

    def lookup(self, uid: str) -> Unit | None:
        """Return a unit's latest record, or None if there is no such unit."""
        unit = self.units([uid]).get(uid)
        return None if unit is None else record_of(unit)

    def read(self, unit: Unit, value: Value) -> bytes:
        """Return the bytes of a value that this unit's record holds or names."""
        if isinstance(value, bytes):
            return value
        if not unit.entry:  # The unit's blobs may still be in the outbox.
            self.settle()
        return self.store.blobs.read(value)

    def read_file(self, file: Blob) -> memoryview:
        """Return a value file's bytes, in writable memory of their own."""
        # If another host deleted a mapped file, the script would be killed when it next used the value.
        return self.store.files.read(file, may_map=network_file_system(self.store.files.location.folder) is None)

    def has_work(self) -> bool:
        """Whether a service would find something to do."""
        managers = list(self.mirror.managers.values())
        return (
            self.mirror.session.erase
            or any(pilot.state not in FINAL for pilot in self.mirror.pilot_records())
            or any(manager.unfinished > manager.waiting or manager.joined for manager in managers)
            or any(manager.unfinished and rule.can_launch for manager in managers for rule in manager.rules)
            or bool(self.store.backend.count("inbox", {"session": self.store.uid}))
        )

    def attach(self) -> None:
        """From now on, send heartbeats and keep a service running. The heartbeats keep local pilots alive."""
        with self._attaching:
            if not self._attached and not self.closed:
                self._attached = True
                # The journal thread retries and logs a failure. Meanwhile a store on a full disk can still be read.
                with contextlib.suppress(DatabaseError):
                    self._send_heartbeat()
                    self._ensure_service()

    def set_owner(self, is_owner: bool) -> None:
        """Set whether the heartbeats say that this script has opened the Session by name and still uses it."""
        changed, self.is_owner = self.is_owner != is_owner, is_owner
        if changed and self._attached:
            self._retry(self._send_heartbeat)

    def close(self) -> None:
        """Send what the outbox holds, and then stop reading the journal."""
        if self.closed:
            return
        try:
            self._retry(self.outbox.flush)
        finally:
            self.closed = True
            atexit.unregister(self._at_exit)
            self.outbox.stop()
            self._wakeup.wake()
            if self._journal_thread is not None:
                self._journal_thread.join(1)
            self.mirror.callbacks.stop()
            self.mirror.notify()
            with contextlib.suppress(DatabaseError):
                if self._attached and self.error is None:
                    self._direct.records.drop_heartbeats([self.uid])
            self._wakeup.close()
            with contextlib.closing(Wakeup()) as wakeup:
                wakeup.wake(self._service)
            self.store.backend.close()

    @contextlib.contextmanager
    def giving_up_after(self, seconds: float) -> Iterator[None]:
        """Inside the block, wait only this long for a store or service that does not answer."""
        self._timeout = seconds
        try:
            yield
        finally:
            self._timeout = OUTAGE_TIMEOUT

    @contextlib.contextmanager
    def exiting(self) -> Iterator[None]:
        """Wrap an exit handler, whose exceptions Python only prints. An unreported error makes the exit status 1."""
        known = self.health.reported
        try:
            yield
        except PilotException as error:
            if not known or not self.outbox.empty:
                lost = "" if self.outbox.empty else "Some calls may not have been stored. "
                print(f"pilot: Session {self.store.uid}: {lost}{error}", file=sys.stderr, flush=True)
                linux.fail_at_exit()

    def _at_exit(self) -> None:
        with self.exiting():
            self.settle()
            self.await_first_job()
            self.close()

    def _leave_to_parent(self) -> None:
        """The child must not send the parent's batches, run its callbacks, or make it seem attached."""
        if not self.closed:
            self.closed = self.inherited = True
            self.mirror.callbacks.stop()
            self.mirror.unanswered.clear()
            self._wakeup.close()

    def _verify_store(self) -> None:
        """MongoDB accepts a write to a dropped database. This check runs while the service works on the answer."""
        try:
            self._direct.backend.verify()
        except StoreLost as error:
            self.health.raise_lost(error)
        except DatabaseError:
            pass  # The wait for the answer deals with an outage.

    def _retry(self, action: Callable[[], T], note: str = "") -> T:
        """Repeat `action` through a short outage of the store, such as a restart or an election."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return action()
            except DatabaseError as error:
                if threading.current_thread() is self._journal_thread:
                    raise  # That thread logs the outage, and retries in its own loop.
                if isinstance(error, StoreLost):
                    self.health.raise_lost(error)
                if time.monotonic() > deadline or error.lasting:
                    raise DatabaseError(f"{note}{error}") from None
                self.health.note_outage(error)
                time.sleep(0.25)

    def _wake_service(self) -> None:
        self._remote = not self._wakeup.wake(self._service)
        if self._remote:
            self._wakeup.wake()  # No wake-up will come back, so the journal thread must poll for the answer.

    def _send_heartbeat(self) -> None:
        with self._counting:  # The heartbeat with the highest counter must have the latest `is_owner`.
            self._heartbeats += 1
            counter, is_owner = self._heartbeats, self.is_owner
        role = Role.UNIT if self.inside_unit else Role.SCRIPT
        self._direct.records.heartbeat(
            Heartbeat(
                self.uid, role, counter, socket.gethostname(), os.getpid(), self.mirror.position, is_owner=is_owner
            )
        )

    def _ensure_service(self) -> None:
        with self._attaching:
            self._remote = not self.starter.runs_here()
            # A service that a unit started would end with that unit, and be far from the user's files and keys.
            if self._remote and not self.inside_unit and not self.closed:
                self.starter.start_if_absent()

    def _read_journal(self) -> None:
        backoff, heartbeat_at, checked_at = Backoff(0.2), time.monotonic(), 0.0
        while not self.closed:
            moved = False
            try:
                moved = self.mirror.catch_up()
                if time.monotonic() - heartbeat_at >= HEARTBEAT_INTERVAL:
                    self.mirror.require_same(self.store.records.session())
                    if self._attached:
                        self._send_heartbeat()
                    heartbeat_at = time.monotonic()  # Set last, so that `error` stays while writes fail.
                if self._attached and (self._remote or not moved) and time.monotonic() - checked_at >= 0.5:
                    checked_at = time.monotonic()
                    self._ensure_service()
                self.error = None
                if self.outbox.empty:
                    self.health.note_recovery()
            except (DatabaseError, DoesNotExist) as error:
                if self.closed:
                    return
                self.error = error
                if isinstance(error, StoreLost):
                    raise
                if isinstance(error, DatabaseError):
                    self.health.note_outage(error)
                self.mirror.notify()
                if isinstance(error, DoesNotExist):
                    return
                time.sleep(0.25)
            if moved and self.mirror.unawaited_reads > _READS_BEFORE_PAUSE:
                time.sleep(_READ_PAUSE)
            gets_wakeups = self._attached and not self._remote
            if not self.closed and self._wakeup.wait(1.0 if gets_wakeups else backoff.after(moved)):
                backoff.after(True)
                self.store.journal.durable_through = self._wakeup.number
