"""`reserve`: holds some of a pilot's resources back from scheduling."""

import contextlib
import os
from collections.abc import Iterator
from typing import cast

from pilot.client.api.handles import ComputePilot, ComputeUnit, SessionConnection
from pilot.client.api.session import state_of, worker_session
from pilot.client.connection import stalls
from pilot.client.connection.connection import connection_of
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.arguments import uids_of
from pilot.client.describe.hints import Size, Uid
from pilot.client.submit.drafts import Template
from pilot.model import messages
from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.records import Manager
from pilot.model.states import FINAL, SCHED_DEFAULT, State
from pilot.model.work import Work
from pilot.values import worker_state

from .context import default_target
from .tasks import checked_options

_TOP_PRIORITY = 10**9


@contextlib.contextmanager
def reserve(
    pilot: Uid | None = None,
    *,
    cores: float = 0,
    memory: Size | None = None,
    gpus: float | None = None,
    gpu_slots: int | None = None,
    gpu_memory: Size | None = None,
) -> Iterator[ComputeUnit]:
    """Wait until these resources are free on the pilot, and hold them until the block or this process ends.

    The amounts mean the same as in a ComputeUnitDescription. Inside a unit, the pilot defaults to the unit's own. `as`
    gives a unit whose `execution_locations` say which cores and GPUs are held.
    """
    asked = {"cores": cores, "memory": memory, "gpus": gpus, "gpu_slots": gpu_slots, "gpu_memory": gpu_memory}
    if not any(asked.values()):
        raise BadParameter(f"reserve() needs something to hold: one of {', '.join(asked)}.")
    if pilot is None and worker_state.ticket_path is not None:
        connection, uid = state_of(worker_session()).connection, os.environ["PILOT_ID"]
    else:
        uid = uids_of([pilot], "pilot")[0]
        connection = (
            cast(SessionConnection, connection_of(pilot)) if isinstance(pilot, ComputePilot) else default_target()[0]
        )
    chosen = checked_options(asked) | {
        "pilot": uid,
        "priority": _TOP_PRIORITY,
        "restartable": False,
        "name": "reservation",
    }
    template = Template(chosen | {"executable": "true", "held_by": connection.uid})
    manager = f"reservations.{uid}"
    if manager not in connection.mirror.managers:
        connection.request(messages.PutManager(Manager(manager, SCHED_DEFAULT, hidden=True)))
    connection.request(messages.AddPilots(manager, [uid]))
    drafts = Drafts()
    drafts.units.append(template.unit(connection.new_unit_uid(), manager, Work(template.settings), drafts.blobs))
    (unit,) = connection.submit(drafts)
    try:
        if unit.wait(State.EXECUTING) in FINAL:
            raise IncorrectState(f"Nothing could be reserved on {uid}: {unit.reason}.")
        stalls.reserved.set((*stalls.reserved.get(), unit.uid))
        yield unit
    finally:
        stalls.reserved.set(tuple(each for each in stalls.reserved.get() if each != unit.uid))
        if not connection.closed and unit.state not in FINAL:
            unit.cancel()
