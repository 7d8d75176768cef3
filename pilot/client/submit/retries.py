"""Chooses the units that a retry runs again."""

from collections import defaultdict

from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import record_of
from pilot.model import history
from pilot.model.errors import IncorrectState
from pilot.model.reasons import label
from pilot.model.records import CLOSED, Need, Unit
from pilot.model.states import FINAL, UNFINISHED, State
from pilot.values.packed import read_packed

_AFTER_A_BAD_TRY = (State.SCHEDULING, State.FAILED, State.CANCELED)
_UNIT_LOADERS = (b"unit_named", b"TaskName")  # A pickle that holds a unit names one of these.


def retried_by_default(connection: Connection, ended: list[Unit]) -> set[str]:
    """The uids of the failed units among `ended`, and of those that were cancelled because of one or by a close."""
    named = {uid for unit in ended for uid in (unit.cause, *unit.spawners) if uid} - {CLOSED}
    known = {uid: record_of(unit) for uid, unit in connection.units(named).items()}
    # A cause counts if it has ever failed, even if it has been retried since. A cancelled one does not.
    causes = {CLOSED} | {uid for uid, root in known.items() if _has_entered(root, (State.FAILED,))}
    return {
        unit.uid
        for unit in ended
        if (unit.state is State.FAILED or unit.cause in causes) and not _is_replaced(unit, known)
    }


def canceled_dependents(connection: Connection, canceled: list[Unit], retried: set[str]) -> set[str]:
    """The uids of those `canceled` units that depend on `retried` ones, directly or through one another.

    A unit that the user cancelled by name has no `cause`, and stays as it is.
    """
    spawners = connection.units({uid for unit in canceled for uid in unit.spawners})
    known, children = {uid: record_of(unit) for uid, unit in spawners.items()}, defaultdict(list)
    for unit in canceled:
        if unit.cause is not None and not _is_replaced(unit, known):
            for parent, _ in unit.parents:
                children[parent].append(unit.uid)
    reached, unvisited = set(retried), list(retried)
    while unvisited:
        new = set(children[unvisited.pop()]) - reached
        reached |= new
        unvisited += new
    return reached - retried


def _is_replaced(unit: Unit, known: dict[str, Unit]) -> bool:
    """Whether the try that submitted the unit ended badly. The next try submits its own, so this would run twice."""
    if not unit.spawners or unit.cache_key is not None:  # The next try would join a cached unit.
        return False
    _, _, submitted = next(history.steps(unit.history))
    return all(uid in known and _has_entered(known[uid], _AFTER_A_BAD_TRY, submitted - 1) for uid in unit.spawners)


def _has_entered(unit: Unit, states: tuple[State, ...], after_entry: int = -1) -> bool:
    return any(state in states for state, _, _ in history.steps(unit.history, after_entry))


def may_be_other_work(function: bytes) -> bool:
    """Whether a stored function may no longer do what its cache key says, although it is unchanged.

    One in the first release's form imports whatever the files hold now. One that holds a unit, as in a closure, takes
    the result of that unit's latest retry.
    """
    return read_packed(function).settings is None or any(name in function for name in _UNIT_LOADERS)


def refuse_if_held(connection: Connection, altered: list[Unit]) -> None:
    """Raise IncorrectState if an unfinished function holds one of these units, which a retry makes other work.

    The function's key was made from the old one, and would name an outcome that came from the new result.
    """
    if not altered:
        return
    connection.settle()
    connection.mirror.fold()
    by_uid = {unit.uid: unit for unit in altered}
    for unit in connection.store.records.units(state=[str(state) for state in UNFINISHED]):
        if (held := next((by_uid[uid] for uid in unit.holds or () if uid in by_uid), None)) is not None:
            raise IncorrectState(
                f"This retry changes what {label(held)} does, and the function of the unfinished {label(unit)} holds "
                "that unit and has `cache`. Wait for that function, or cancel it and retry both."
            )


def ended_replicas(connection: Connection, units: list[Unit]) -> list[Unit]:
    """A replica for each restartable actor that has calls among `units`, and no replica to run them."""
    parts = {part.uid: part for unit in units if (part := unit.needs.actor) is not None and part.method}
    retried, found = {unit.uid for unit in units}, []
    for part in parts.values():
        replicas = [*map(record_of, connection.units(part.replica_uids).values())]
        if all(each.state in FINAL and each.uid not in retried and each.needs.restartable for each in replicas):
            found += replicas[:1]
    return found


def dropped_inputs(connection: Connection, units: list[Unit]) -> list[Unit]:
    """The other units whose results these need, directly or through one another, and that have been dropped."""
    seen, found = {unit.uid for unit in units}, []
    while needed := {uid for unit in units for uid, need in unit.parents if need is Need.RESULT} - seen:
        seen |= needed
        parents = map(record_of, connection.units(needed).values())
        units = [parent for parent in parents if parent.outcome is not None and parent.outcome.dropped]
        found += units
    return found
