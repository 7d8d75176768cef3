"""Why a wait can never end, from what this process knows of the Session."""

import shlex
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from weakref import WeakSet

from pilot.model.reasons import label, why_stalled
from pilot.model.records import Pilot, Unit
from pilot.model.states import FINAL, UNFINISHED, State

from .addresses import url_unless_default
from .connection import Connection
from .mirror import record_of

_FEW_LOOKUPS = 20
_QUIET = 1.0  # While a unit waits for one brief child after another, the journal never rests this long.
_told_of_pause: WeakSet[Connection] = WeakSet()

# The uids of the reservations whose `with reserve()` blocks the running code is inside.
reserved: ContextVar[tuple[str, ...]] = ContextVar("reserved", default=())


def stalled_units(connection: Connection, units: Sequence[Unit]) -> str | None:
    """Say why these units can never end, or return None if they may."""
    # This runs only after the service has answered the whole outbox, so a unit without a journal entry was never sent.
    if held := next((unit for unit in units if not unit.entry and unit.state not in FINAL), None):
        return f"{label(held)} is in a batch() that is still open, and is submitted only as that block ends"
    return stalled_records(connection, units)


def stalled_records(connection: Connection, units: Iterable[Unit]) -> str | None:
    """The same for units that are known to be in the store. `units` is consumed only as far as needed."""
    # What the waiting code itself holds will not be freed while it waits.
    own = connection.units(filter(None, (*reserved.get(), connection.spawner())))
    holders = {uid: record_of(unit) for uid, unit in own.items()}
    if connection.inside_unit:
        holders |= _deadlocked(connection)
    _mention_pause(connection)
    return _why(connection, units, holders.values())


def _mention_pause(connection: Connection) -> None:
    """A wait goes on through a pause, which another process may end. It says so once for each pause."""
    if not any(manager.paused and manager.waiting for manager in connection.mirror.manager_records()):
        _told_of_pause.discard(connection)
    elif connection not in _told_of_pause and not connection.inside_unit:
        _told_of_pause.add(connection)
        url, uid = url_unless_default(connection.address), connection.store.uid
        command = shlex.join(["pilot", "resume", uid, *(["--db", url] if url else [])])
        print(f"pilot: Session {uid}: it is paused, and this wait goes on. To resume: {command}", file=sys.stderr)


def stalled_actor(connection: Connection, manager: str, actor: str, replicas: Sequence[Unit]) -> str | None:
    """Say why an actor that was told to stop can never end, which is because its calls cannot."""
    connection.mirror.fold()
    units = connection.store.records.units(manager=manager, state=[str(state) for state in UNFINISHED])
    calls = (unit for unit in units if (part := unit.needs.actor) and part.uid == actor and part.method)
    return stalled_records(connection, calls)


def _why(connection: Connection, units: Iterable[Unit], holders: Iterable[Unit]) -> str | None:
    mirror = connection.mirror
    pilots = {pilot.uid: pilot for pilot in mirror.pilot_records()}
    return why_stalled(units, mirror.managers, pilots, _dependency_lookup(connection), time.time(), list(holders))


def _deadlocked(connection: Connection) -> dict[str, Unit]:
    """The running units, if all of them wait and together they keep every other unit from starting."""
    mirror, records = connection.mirror, connection.store.records
    managers = mirror.manager_records()
    # Calls that are queued behind an actor's waiting call are bound too, so with actors the counts do not tell.
    if any(each.unfinished - each.waiting > each.lending for each in managers if not each.replicas):
        return {}
    if time.monotonic() - mirror.moved_at < _QUIET:
        return {}
    mirror.fold()
    lenders = [unit for unit in records.units(state=str(State.EXECUTING)) if unit.needs.held_by is None]
    if not all(each.assignment and (each.assignment.lending or each.assignment.ready) for each in lenders):
        return {}
    queued = records.units(state=[str(state) for state in UNFINISHED if state is not State.EXECUTING])
    return {unit.uid: unit for unit in lenders} if _why(connection, queued, lenders) else {}


def _dependency_lookup(connection: Connection) -> Callable[[str], Unit | None]:
    """Return a function that finds a unit by uid. After many misses it loads all unfinished units at once."""
    misses, kept = 0, []

    def lookup(uid: str) -> Unit | None:
        nonlocal misses
        if uid not in connection.mirror.units and (misses := misses + 1) == _FEW_LOOKUPS:
            states = [str(state) for state in UNFINISHED]
            kept.extend(connection.mirror.load(lambda: connection.store.records.units(state=states)))
        return connection.lookup(uid)

    return lookup


def stalled_pilots(connection: Connection, pilots: Iterable[Pilot], since: float) -> str | None:
    """A local pilot stays for as long as its script does, so that script must not wait for it to end by itself."""
    staying = [
        pilot.state is State.ACTIVE
        and pilot.live
        and (pilot.spec.local and pilot.ends_at is None and pilot.rule is None)
        and time.monotonic() - since > pilot.spec.idle_timeout
        for pilot in pilots
        if pilot.state not in FINAL
    ]
    if staying and all(staying) and not any(each.unfinished for each in connection.mirror.managers.values()):
        return "a local pilot without a runtime stays while a script is attached. Cancel it, or wait for ACTIVE"
    return None
