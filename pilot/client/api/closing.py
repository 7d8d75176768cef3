"""The ways in which a script ends a Session's work, and what it tells the user then."""

import contextlib
import shlex
import shutil
import sys
import time
from functools import partial

from pilot.client.connection import waits
from pilot.client.connection.addresses import url_unless_default
from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import record_of
from pilot.client.views.failures import Failure, group_failures
from pilot.client.views.status import has_other_owners
from pilot.model import messages
from pilot.model.errors import DoesNotExist, PilotException, StoreLost
from pilot.model.reasons import label
from pilot.model.records import Blob
from pilot.model.states import FINAL, State

from .handles import SessionConnection
from .unit_handle import keep_readable

_CLOSE_TIMEOUT = 60.0
_ERASE_TIMEOUT = 600.0
_INTERRUPT_TIMEOUT = 5.0


def terminate(connection: SessionConnection, cleanup: bool, seen_reopening: int | None = None) -> None:
    """Cancel all that is unfinished, and wait until it has stopped. See `Close` for `seen_reopening`."""
    try:
        connection.refresh()
        if not connection.mirror.session.closed or connection.has_work():
            connection.request(messages.Close(seen_reopening=seen_reopening))
            if not connection.mirror.session.closed and seen_reopening is not None:
                return
        if not (_await_pilots(connection, _CLOSE_TIMEOUT) or _await_pilots(connection, _longest_grace(connection))):
            _say(connection, f"some pilots are still stopping. To check: {_command(connection, 'status')}")
        elif not waits.wait_until(connection, partial(_has_no_replicas, connection), _CLOSE_TIMEOUT):
            _say(connection, f"some actors are still staging their output. To check: {_command(connection, 'status')}")
        waits.await_callbacks(connection, None)
        if cleanup:
            _erase(connection)
        else:
            connection.mirror.fold()  # Queries and the cache read the records, not the journal.
    except KeyboardInterrupt:
        _say(connection, f"closing goes on in the background. To check: {_command(connection, 'status')}")
        raise


def interrupt(connection: Connection) -> None:
    """Stop the local pilots, unless other scripts use them, and print how to resume. An absent store raises nothing."""
    stopped = False
    try:
        with contextlib.suppress(PilotException), connection.giving_up_after(_INTERRUPT_TIMEOUT):
            connection.set_owner(False)
            if not has_other_owners(connection):
                connection.request(messages.StopLocalPilots())
                stopped = True
                _await_pilots(connection, _INTERRUPT_TIMEOUT, only_local=True)
    finally:
        if not isinstance(connection.health.failure, StoreLost):
            _say_how_to_resume(connection, stopped)


def _say_how_to_resume(connection: Connection, stopped: bool) -> None:
    mirror = connection.mirror
    units = sum(manager.unfinished for manager in mirror.manager_records())
    pilots = sum(pilot.live for pilot in mirror.pilot_records())
    url = url_unless_default(connection.address)
    going_on = f"{pilots} pilots go on" if pilots != 1 else "1 pilot goes on"
    _say(
        connection,
        f"{units} unfinished {'unit is' if units == 1 else 'units are'} kept"
        f"{'; local pilots are stopped' if stopped else ''}{f'; {going_on}' if pilots else ''}. "
        f"To resume: Session({f'{url!r}, ' if url else ''}name={connection.store.uid!r}, resume=True). "
        f"To cancel: {_command(connection, 'cancel')}",
    )


def print_unfinished(connection: Connection, in_python: bool) -> None:
    """Print how many units go on, if any do, and how to cancel them."""
    counts = connection.mirror.unit_counts()
    if left := sum(count for state, count in counts.items() if state not in FINAL):
        running, command = counts[State.EXECUTING], _command(connection, "cancel")
        _say(
            connection,
            f"{left} {'unit goes' if left == 1 else 'units go'} on ({running} running, {left - running} waiting). "
            f"To cancel: {'unit.cancel(), manager.cancel_units(), or in a terminal ' * in_python}{command}",
        )


def print_failures(connection: Connection) -> None:
    """Print how many units have failed, with the most common causes."""
    counts = connection.mirror.unit_counts()
    if not counts[State.FAILED]:
        return
    connection.mirror.fold()
    failed = connection.store.records.unit_page({"state": str(State.FAILED)}, order="serial", limit=10_000)
    groups = group_failures((Failure(unit.uid, unit.name, unit.reason) for unit in failed), exact=True)
    labels = {unit.uid: label(unit) for unit in failed}
    lines = [f"\n  {len(group)} x {group[0].cause} (first: {labels[group[0].uid]})" for group in groups[:5]]
    _say(connection, f"{counts[State.FAILED]} of {counts.total()} units failed:{''.join(lines)}")


def _await_pilots(connection: Connection, timeout: float, only_local: bool = False) -> bool:
    pilots = [each for each in list(connection.mirror.pilots.values()) if record_of(each).spec.local or not only_local]
    return waits.wait_until(connection, lambda: all(record_of(pilot).state in FINAL for pilot in pilots), timeout)


def _has_no_replicas(connection: Connection) -> bool:
    return not any(manager.replicas for manager in connection.mirror.manager_records())


def _longest_grace(connection: Connection) -> float:
    connection.mirror.fold()
    running = connection.store.records.units(state=[str(State.EXECUTING)])
    return max((unit.needs.grace or 0.0 for unit in running), default=0.0)


def keep_handles_readable(connection: SessionConnection) -> None:
    """Copy into the live handles the blobs that they name, since the Session is about to be deleted."""
    with connection.mirror.changed:
        units = list(connection.mirror.units.values())
    kept: dict[Blob, bytes | memoryview] = {}
    for unit in units:
        keep_readable(unit, kept)


def _erase(connection: SessionConnection) -> None:
    keep_handles_readable(connection)
    folder = connection.folder
    with contextlib.suppress(DoesNotExist):  # The Session may be gone before the answer is read.
        connection.request(messages.Close(erase=True))
    deadline = time.monotonic() + _ERASE_TIMEOUT
    while connection.store.records.session() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    connection.close()
    shutil.rmtree(folder, ignore_errors=True)


def _say(connection: Connection, text: str) -> None:
    shown = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
    print(f"pilot: Session {connection.store.uid}: {shown}", file=sys.stderr, flush=True)


def _command(connection: Connection, verb: str) -> str:
    url = url_unless_default(connection.address)
    return (f"PILOT_DB_URL={shlex.quote(url)} " if url else "") + shlex.join(["pilot", verb, connection.store.uid])
