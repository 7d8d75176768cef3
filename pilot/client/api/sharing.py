"""The end of a `with` block, on a Session that other scripts may have opened by its name too.

Each such script is an owner, and says so in its heartbeat. One that leaves gives that up first and looks for others
afterwards, so of two that leave at once, at least one finds none and closes the Session.
"""

from pilot.client.connection import waits
from pilot.client.connection.mirror import record_of
from pilot.client.views.status import has_other_owners
from pilot.model.states import FINAL, UNFINISHED
from pilot.store.backends.base import Prefix

from . import unit_waits
from .handles import ComputeUnit, SessionConnection
from .session_state import SessionState


def wait_at_end(state: SessionState) -> bool:
    """Wait for this script's units, and for all if it is the last owner. Return whether it should close the Session."""
    connection = state.connection
    if not connection.is_owner:
        return _wait_for_all(state)
    while True:
        connection.refresh()
        state.seen_reopening = connection.mirror.session.reopened
        if shared := has_other_owners(connection):
            _wait_for_own(connection)
        elif not _wait_for_all(state):
            continue
        connection.set_owner(False)
        if has_other_owners(connection):
            return False
        if not shared:
            return True
        connection.set_owner(True)


def _wait_for_all(state: SessionState) -> bool:
    """Return False as soon as another script opens the Session."""
    connection = state.connection

    def was_reopened() -> bool:
        return state.seen_reopening not in (None, connection.mirror.session.reopened)

    while (state.count_unfinished() or not connection.outbox.empty) and not was_reopened():
        for manager in connection.mirror.manager_records():
            if manager.scheduler:
                unit_waits.wait_for_all(connection, manager.uid, waits.Deadline(None), False, unless=was_reopened)
    return not was_reopened()


def _wait_for_own(connection: SessionConnection) -> None:
    """Callbacks may submit more units, so this goes on until a round finds none and has no callback left to run."""
    while True:
        posted = connection.mirror.callbacks.posted
        waits.await_callbacks(connection, None)
        connection.refresh()
        if units := _own_unfinished(connection):
            unit_waits.wait_for_these(connection, units, waits.reached(FINAL, True), waits.Deadline(None), False)
        elif connection.mirror.callbacks.posted == posted:
            return


def _own_unfinished(connection: SessionConnection) -> list[ComputeUnit]:
    records, mirror = connection.store.records, connection.mirror
    where = {"uid": Prefix(connection.uid_prefix), "state": [str(state) for state in UNFINISHED]}
    units = [*mirror.load(lambda: records.unit_page(where)), *connection.units(list(connection.named_uids)).values()]
    return [unit for unit in units if unit.state not in FINAL and record_of(unit).needs.held_by is None]
