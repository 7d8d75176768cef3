"""The rows that `Overview` returns, and how they are made from records. Times are seconds since the epoch."""

import contextlib
import functools
import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypedDict

from pilot.launchers import Launch
from pilot.launchers.file_systems import file_system_of
from pilot.model import history
from pilot.model.errors import PilotException
from pilot.model.phrases import Wording
from pilot.model.reasons import why_waiting
from pilot.model.records import Blob, Pilot, Session, Unit
from pilot.model.states import FINAL, UNIT_STATES
from pilot.model.work import decode_work, settings_of
from pilot.staging.remote import LOCAL, FileSystem
from pilot.store.session_store import SessionStore

from . import output
from .activity import TryRow, tries_of
from .commands import command_line
from .pilots import capacity, is_served, live_log, next_description, stop_time, time_left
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
    """A Session. `served` says whether its service runs, and `units` counts its units by state.

    `without_pilot` names the UnitManagers for which a retry would start a pilot, with the fields in `next_pilot`.
    """

    uid: str
    created: float
    closed: bool
    served: bool
    paused: bool
    units: dict[str, int]
    pilots: list[PilotRow]
    without_pilot: list[str]
    next_pilot: dict[str, Any]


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
    memory: int


class HistoryRow(TypedDict):
    """A state, and when the unit reached it."""

    state: str
    time: float


class PilotDetails(PilotRow):
    """A pilot's row, with its `history` and the end of its `log`."""

    history: list[HistoryRow]
    log: str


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
    managers, pilots = [each for each in store.records.managers() if not each.hidden], store.records.pilots()
    for manager in managers:
        counts.update(manager.counts)
    return {
        "uid": session.uid,
        "created": session.created,
        "closed": session.closed,
        "paused": any(manager.paused for manager in managers),
        "served": live_service(store) is not None,
        "units": {str(state): counts[state] for state in UNIT_STATES if counts[state]},
        "pilots": [_pilot_row(pilot) for pilot in pilots],
        "without_pilot": [each.uid for each in managers if each.scheduler and not is_served(each, pilots)],
        "next_pilot": next_description(pilots),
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


def pilot_details(pilot: Pilot, launch: Launch) -> PilotDetails:
    log = pilot.log
    if pilot.state not in FINAL:
        with contextlib.suppress(PilotException):
            log = live_log(launch)
    return {**_pilot_row(pilot), "history": _history_rows(pilot.history), "log": log}


def _history_rows(packed: bytes) -> list[HistoryRow]:
    return [{"state": str(state), "time": when} for state, when, _ in history.steps(packed)]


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
            "memory": unit.needs.memory,
            **unit_costs(unit),
        }

    return [row(unit) for unit in units]


def unit_details(
    store: SessionStore, unit: Unit, wording: Wording, launch_of: Callable[[Pilot], Launch]
) -> UnitDetails:
    (row,) = unit_rows(store, [unit], wording)
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    sandbox = output.sandbox(unit, pilots.__getitem__)

    def path_of(stream: str) -> str | None:
        return output.output_path(unit, decode_work(store.blobs.read(unit.work)), sandbox, stream)

    @functools.cache
    def host() -> FileSystem:
        return file_system_of(launch_of(pilots[unit.pilot])) if unit.pilot else LOCAL

    return {
        **row,
        "history": _history_rows(unit.history),
        "tries": tries_of(unit, pilots),
        "metadata": json.loads(unit.metadata) if unit.metadata else None,
        "sandbox": sandbox,
        "stdout": output.tail(unit, "stdout", store.blobs.read, path_of, host),
        "stderr": output.tail(unit, "stderr", store.blobs.read, path_of, host),
    }


def _command(store: SessionStore, unit: Unit) -> str | None:
    """What the unit runs, as a shell line, or None for a function."""
    if isinstance(stored := unit.work, Blob) and stored.size > _MAX_COMMAND_BYTES:
        return None
    if (work := decode_work(store.blobs.read(stored))).function is not None:
        return None
    settings = settings_of(work.settings)
    words = [settings.executable or unit.needs.kernel or "", *settings.arguments]
    return settings.command or command_line(words, settings.environment)
