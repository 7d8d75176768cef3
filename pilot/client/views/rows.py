"""The rows that `Overview` returns, and how they are made from records. Times are seconds since the epoch."""

import json
import shlex
import time
from collections import Counter
from typing import Any, TypedDict

from pilot.model import history
from pilot.model.phrases import Wording
from pilot.model.reasons import why_waiting
from pilot.model.records import Blob, Pilot, Session, Unit
from pilot.model.states import FINAL, UNIT_STATES
from pilot.model.work import decode_work, settings_of
from pilot.store.session_store import SessionStore

from . import output
from .activity import TryRow, tries_of
from .pilots import capacity, stop_time, time_left
from .status import live_service
from .tables import UnitCosts, unit_costs

_MAX_COMMAND_BYTES = 256 << 10  # Larger work is almost always a function's arguments, so it is not fetched.


class PilotRow(TypedDict):
    """A pilot. Until its agents have reported, `cores` and `memory` (bytes) are what it asked for."""

    uid: str
    name: str | None
    state: str
    resource: str
    reason: str | None
    job: str | None
    nodes: list[str]
    cores: int | None
    memory: int | None
    gpus: int
    start_time: float | None
    stop_time: float | None
    time_left: float | None


class SessionRow(TypedDict):
    """A Session. `served` says whether its service runs, and `units` counts its units by state."""

    uid: str
    created: float
    closed: bool
    served: bool
    paused: bool
    units: dict[str, int]
    pilots: list[PilotRow]


class UnitRow(UnitCosts):
    """A unit. A function has its `arguments` as short text, and no `command`. `duration` is that of the latest try."""

    uid: str
    name: str | None
    state: str
    reason: str | None
    command: str | None
    arguments: str | None
    manager_id: str
    pilot_id: str | None
    exit_code: int | None
    submission_time: float | None
    start_time: float | None
    stop_time: float | None
    duration: float | None


class HistoryRow(TypedDict):
    """A state, and when the unit reached it."""

    state: str
    time: float


class UnitDetails(UnitRow):
    """A unit's row and more. `stdout` and `stderr` hold the last 64 KiB."""

    history: list[HistoryRow]
    tries: list[TryRow]
    metadata: Any
    sandbox: str | None
    stdout: str
    stderr: str


def session_row(store: SessionStore, session: Session) -> SessionRow:
    counts: Counter[str] = Counter()
    for manager in (managers := store.records.managers()):
        counts.update({} if manager.hidden else manager.counts)
    return {
        "uid": session.uid,
        "created": session.created,
        "closed": session.closed,
        "paused": any(manager.paused for manager in managers),
        "served": live_service(store) is not None,
        "units": {str(state): counts[state] for state in UNIT_STATES if counts[state]},
        "pilots": [_pilot_row(pilot) for pilot in store.records.pilots()],
    }


def _pilot_row(pilot: Pilot) -> PilotRow:
    reported = capacity(pilot)
    return {
        "uid": pilot.uid,
        "name": pilot.spec.name,
        "state": str(pilot.state),
        "resource": pilot.spec.resource,
        "reason": pilot.reason,
        "job": pilot.job,
        "nodes": [node.host for node in pilot.nodes],
        "cores": reported.cores or pilot.spec.cores,
        "memory": reported.memory or pilot.spec.memory,
        "gpus": reported.gpus,
        "start_time": pilot.active_at,
        "stop_time": stop_time(pilot),
        "time_left": time_left(pilot),
    }


def unit_rows(store: SessionStore, units: list[Unit], wording: Wording) -> list[UnitRow]:
    # The journal is folded after the units were read, so that every manager and pilot that they name has a record.
    store.journal.fold()
    managers = {manager.uid: manager for manager in store.records.managers()}
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    awaited = {uid for unit in units if unit.state not in FINAL for uid, _ in unit.parents}
    awaited.update(uid for each in managers.values() for uid in (*each.replicas, *each.blocked_calls.values()))
    parents, now = {unit.uid: unit for unit in store.records.units_named(awaited)}, time.time()

    def reason(unit: Unit) -> str | None:
        if unit.state in FINAL:
            return unit.reason
        return why_waiting(unit, managers[unit.manager], pilots, parents.get, now, wording)

    def row(unit: Unit) -> UnitRow:
        started = unit.start_time
        until = now if unit.assignment or not unit.attempts else unit.attempts[-1].stopped
        return {
            "uid": unit.uid,
            "name": unit.name,
            "state": str(unit.state),
            "reason": reason(unit),
            "command": _command(store, unit),
            "arguments": unit.arguments,
            "manager_id": unit.manager,
            "pilot_id": unit.pilot,
            "exit_code": unit.outcome.exit_code if unit.outcome else None,
            "submission_time": history.first_time(unit.history),
            "start_time": started,
            "stop_time": unit.stop_time,
            "duration": None if started is None else max(0.0, until - started),
            **unit_costs(unit),
        }

    return [row(unit) for unit in units]


def unit_details(store: SessionStore, unit: Unit, wording: Wording) -> UnitDetails:
    (row,) = unit_rows(store, [unit], wording)
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    sandbox = output.sandbox(unit, pilots.__getitem__)

    def path_of(stream: str) -> str | None:
        return output.output_path(unit, decode_work(store.blobs.read(unit.work)), sandbox, stream)

    return {
        **row,
        "history": [{"state": str(state), "time": when} for state, when, _ in history.steps(unit.history)],
        "tries": tries_of(unit, pilots),
        "metadata": json.loads(unit.metadata) if unit.metadata else None,
        "sandbox": sandbox,
        "stdout": output.tail(unit, "stdout", store.blobs.read, path_of),
        "stderr": output.tail(unit, "stderr", store.blobs.read, path_of),
    }


def _command(store: SessionStore, unit: Unit) -> str | None:
    """What the unit runs, as a shell line, or None for a function."""
    if isinstance(stored := unit.work, Blob) and stored.size > _MAX_COMMAND_BYTES:
        return None
    if (work := decode_work(store.blobs.read(stored))).function is not None:
        return None
    settings = settings_of(work.settings)
    return settings.command or shlex.join([settings.executable or unit.needs.kernel or "", *settings.arguments])
