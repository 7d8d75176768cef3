"""`enqueue`: adds one command to a standing Session, which any number of terminals share."""

import contextlib
import fcntl
import itertools
import json
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import record_of
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.lazy import checked_command
from pilot.client.submit.drafts import Template
from pilot.client.submit.submission import Drafter
from pilot.launchers.environment import SubmitEnvironment
from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.phrases import ASK_FOR_LESS
from pilot.model.reasons import listed, misfits, rule_misfit
from pilot.model.records import Unit
from pilot.model.states import State
from pilot.system.uids import new_uid

from . import unit_waits
from .handles import ComputeUnit
from .pilot_manager import PilotDescription
from .session import Session, UnitManager, state_of
from .starting import provide_pilots
from .unit_manager import UnitDescription

_LOCK_TIMEOUT = 120.0


def enqueue(
    unit_description: UnitDescription,
    to: str = "queue",
    *,
    database_url: str | None = None,
    database_name: str | None = None,
    pilot_description: PilotDescription | None = None,
    max_pilots: int | None = None,
) -> str:
    """Add a command to the Session `to`, which is made or reopened if need be. Returns its uid, a small number.

    The command starts in this process's environment, which is kept in a private file and not in the store. A pilot is
    started whenever units wait and none runs: one like the last, unless `pilot_description` replaces it.
    """
    chosen = checked_command(unit_description)
    if "function" in chosen:
        raise BadParameter("enqueue takes a command, not a function. Use start() and a task.")
    Template(chosen)  # This refuses fields that do not go together before a Session is made.
    session = Session(database_url, database_name, name=to, resume=True)
    try:
        connection = state_of(session).connection
        environment = connection.folder / "environments" / new_uid()
        SubmitEnvironment.capture(connection.address).save(environment)
        try:
            with _locked(connection.folder / "submit.lock"):
                manager = next(iter(session.get_unit_managers()), None) or UnitManager(session)
                drafts = _draft(connection, manager.uid, chosen | {"environment_file": str(environment)})
                _provide_pilot(manager, drafts.units[0], pilot_description, max_pilots)
                (unit,) = connection.submit(drafts)
        except BadParameter:
            environment.unlink()
            raise
        _check_outlook(manager, unit)
        return unit.uid
    finally:
        session.detach()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Terminals take turns, so that they make one manager and one pilot between them, and choose different numbers."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise IncorrectState(
                        f"Another submit has held {path} for {_LOCK_TIMEOUT:.0f} s. Resume or end it if it is "
                        "suspended. Nothing was submitted."
                    ) from None
                time.sleep(0.01)
        yield


def _draft(connection: Connection, manager: str, chosen: dict[str, Any]) -> Drafts:
    numbers = map(str, itertools.count(connection.mirror.unit_counts().total() + 1))
    uid, drafts = next(number for number in numbers if connection.lookup(number) is None), Drafts()
    Drafter(connection, manager, Template(chosen), None).add(drafts, (), {}, uid)
    return drafts


def _provide_pilot(manager: UnitManager, unit: Unit, description: PilotDescription | None, most: int | None) -> None:
    """Pilots come from a scaling rule, so that one also starts after a reboot or a long pause."""
    state, pilots = state_of(manager.session), [*map(record_of, manager.get_pilots())]
    is_served = any(pilot.live for pilot in pilots)
    if is_served and description is None and most is None:
        return
    rules = state.connection.mirror.managers[manager.uid].rules
    specs = [*(pilot.spec for pilot in pilots), *(rule.spec for rule in rules)]
    wanted: PilotDescription = json.loads(specs[-1].description) if specs else {}
    if description is not None:
        wanted = description
    if not is_served and rules and all(rule_misfit(unit, rule) for rule in rules):
        manager.autoscale(None)  # A rule knows the size of its first pilot, and the next one may be larger.
    spec = state.resources.spec(wanted, state.connection.address)
    provide_pilots(manager, wanted, spec, most or (rules[-1].max_pilots if rules else 1))


def _check_outlook(manager: UnitManager, unit: ComputeUnit) -> None:
    """The user will not wait for the unit, so say now if it will not run."""
    connection = state_of(manager.session).connection
    record = connection.mirror.managers[manager.uid]
    if not any(rule.nodes and not rule_misfit(record_of(unit), rule) for rule in record.rules):
        unit_waits.wait_for_pilot_sizes(connection, manager.uid, [record_of(unit)])
        record = connection.mirror.managers[manager.uid]
        reasons = misfits(record_of(unit), record, connection.mirror.pilot_records(), None)
        if reasons and record.raise_insufficient and record_of(unit).is_waiting:
            manager.cancel_units(unit)
            raise BadParameter(f"The unit fits no pilot: {listed(reasons)}. It is cancelled. {ASK_FOR_LESS}")
    if unit.state is State.CANCELED:
        warnings.warn(f"{unit.uid} is cancelled: {unit.reason}", stacklevel=3)
    elif record.paused:
        warnings.warn(f"{manager.session.uid} is paused, so {unit.uid} waits until it is resumed.", stacklevel=3)
