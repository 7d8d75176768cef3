"""A look at a store from outside, for command lines and dashboards."""

import contextlib
import json
import shlex
import time
from collections import Counter
from typing import Any, Self

from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.waits import parse_states
from pilot.model import history
from pilot.model.errors import BadParameter, DoesNotExist
from pilot.model.reasons import why_waiting
from pilot.model.records import Blob, Manager, Pilot, Session, Unit
from pilot.model.states import FINAL, UNIT_STATES
from pilot.model.work import decode_work, settings_of
from pilot.store import connect
from pilot.store.backends.base import Contains
from pilot.store.records import all_sessions
from pilot.store.session_store import SessionStore

from . import activity, output
from .status import live_service
from .tables import unit_costs

Row = dict[str, Any]
_LONGEST_COMMAND = 256 << 10  # larger work is not fetched: it is all but surely a function's arguments


class Overview:
    """Reads the Sessions of a store. It starts no service, keeps no pilot alive and never unpickles.

    Every answer is made of plain JSON values, with times in seconds since the epoch. It is safe to share among threads.
    """

    def __init__(self, database_url: str | None = None, database_name: str | None = None) -> None:
        self._address = resolve_address(database_url, database_name)
        self._backend = connect(self._address)

    def __repr__(self) -> str:
        return f"<Overview of {self._address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()

    def sessions(self, limit: int | None = None) -> list[Row]:
        """The Sessions, newest first, with `uid`, `created`, `closed`, `served`, `units` (by state) and `pilots`."""
        _check_count("limit", 0 if limit is None else limit)
        found = []
        for session in all_sessions(self._backend)[::-1][:limit]:
            with contextlib.suppress(DoesNotExist):  # deleted meanwhile
                found.append(self.session(session.uid))
        return found

    def session(self, session: str) -> Row:
        """One Session, as in `sessions`."""
        store, record = self._open(session)
        counts: Counter[str] = Counter()
        for manager in store.records.managers():
            counts.update({} if manager.hidden else manager.counts)
        return {
            "uid": record.uid,
            "created": record.created,
            "closed": record.closed,
            "served": live_service(store) is not None,
            "units": {str(state): counts[state] for state in UNIT_STATES if counts[state]},
            "pilots": [_pilot_row(pilot) for pilot in store.records.pilots()],
        }

    def units(
        self,
        session: str,
        state: Any = None,
        search: str | None = None,
        limit: int | None = 100,
        skip: int = 0,
        newest_first: bool = False,
    ) -> list[Row]:
        """A page of the units that are in `state` (one or several) and have `search` in their name or uid."""
        _check_count("limit", 0 if limit is None else limit)
        _check_count("skip", skip)
        store = self._open(session)[0]
        managers = store.records.managers()
        paging = {"order": "serial", "descending": newest_first, "limit": limit, "skip": skip}
        units = store.records.unit_page(_where(managers, state, search), **paging) if limit != 0 else []
        return _unit_rows(store, units)

    def count_units(self, session: str, state: Any = None, search: str | None = None) -> int:
        """How many units `units` would give without a limit."""
        records = self._open(session)[0].records
        return records.count_units(**_where(records.managers(), state, search))

    def unit(self, session: str, uid: str) -> Row:
        """A unit's row, with `history`, `tries`, `metadata`, `sandbox` and the ends of `stdout` and `stderr`."""
        store = self._open(session)[0]
        if (unit := next(iter(store.records.units_named([uid])), None)) is None:
            raise DoesNotExist(f"The Session {session!r} has no unit {uid!r}.")
        row = _unit_rows(store, [unit])[0]
        pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
        sandbox = output.sandbox(unit, pilots.__getitem__)

        def path_of(stream: str) -> str | None:
            return output.output_path(unit, decode_work(store.blobs.read(unit.work)), sandbox, stream)

        return row | {
            "history": [{"state": str(state), "time": when} for state, when, _ in history.steps(unit.history)],
            "tries": activity.tries_of(unit, pilots),
            "metadata": json.loads(unit.metadata) if unit.metadata else None,
            "sandbox": sandbox,
            "stdout": output.tail(unit, "stdout", store.blobs.read, path_of),
            "stderr": output.tail(unit, "stderr", store.blobs.read, path_of),
        }

    def activity(self, session: str, since: float | None = None, until: float | None = None, points: int = 120) -> Row:
        """Series over `points` equal steps, by default for as long as the Session has had pilots.

        Beside `time` (each step's end) they are `done` and `failed` (units a second), and the mean `cores` and `gpus`
        that units held, of the `cores_total` and `gpus_total` that pilots had.
        """
        _check_count("points", points, 1)
        return activity.series(self._open(session)[0], since, until, points)

    def tries(self, session: str, limit: int = 1000) -> list[Row]:
        """When and where the `limit` units that started last have run, one row a try, the earliest first."""
        _check_count("limit", limit, 1)
        return activity.latest_tries(self._open(session)[0], limit)

    def _open(self, session: str) -> tuple[SessionStore, Session]:
        store = SessionStore(self._backend, session)
        store.journal.fold()  # a service that died may have left the records behind the journal
        if (record := store.records.session()) is None:
            raise DoesNotExist(f"The store {self._address} has no Session {session!r}.")
        return store, record


def _check_count(name: str, value: object, least: int = 0) -> None:
    if not (isinstance(value, int) and least <= value < 1 << 62):
        raise BadParameter(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _where(managers: list[Manager], state: Any, search: str | None) -> dict[str, Any]:
    where: dict[str, Any] = {}
    if any(manager.hidden for manager in managers):  # otherwise an index alone can answer
        where["manager"] = [manager.uid for manager in managers if not manager.hidden]
    if state is not None:
        states = sorted(map(str, parse_states(state, of_units=True)))
        where["state"] = states[0] if len(states) == 1 else states
    if search:
        where["name"] = Contains(search, also=("uid",))
    return where


def _pilot_row(pilot: Pilot) -> Row:
    ended = pilot.state in FINAL
    return {
        "uid": pilot.uid,
        "name": pilot.spec.name,
        "state": str(pilot.state),
        "resource": pilot.spec.resource,
        "reason": pilot.reason,
        "job": pilot.job,
        "nodes": [node.host for node in pilot.nodes],
        "cores": sum(node.cores for node in pilot.nodes) or pilot.spec.cores,
        "memory": sum(node.memory for node in pilot.nodes) or pilot.spec.memory,
        "gpus": sum(len(node.gpus) for node in pilot.nodes),
        "start_time": pilot.active_at,
        "stop_time": history.last_time(pilot.history) if ended else None,
        "time_left": None if ended or pilot.ends_at is None else max(0.0, pilot.ends_at - time.time()),
    }


def _unit_rows(store: SessionStore, units: list[Unit]) -> list[Row]:
    # Read after the units, so that every manager and pilot that they name is there, or about to be.
    store.journal.fold()
    managers = {manager.uid: manager for manager in store.records.managers()}
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    awaited = {uid for unit in units if unit.state not in FINAL for uid, _ in unit.parents}
    parents, now = {unit.uid: unit for unit in store.records.units_named(awaited)}, time.time()

    def row(unit: Unit) -> Row:
        ended, outcome, started = unit.state in FINAL, unit.outcome, unit.start_time
        until = now if unit.assignment or not unit.attempts else unit.attempts[-1].stopped
        return {
            "uid": unit.uid,
            "name": unit.name,
            "state": str(unit.state),
            "reason": unit.reason if ended else why_waiting(unit, managers[unit.manager], pilots, parents.get, now),
            "command": _command(store, unit),
            "manager_id": unit.manager,
            "pilot_id": unit.pilot,
            "exit_code": outcome and outcome.exit_code,
            "submission_time": history.first_time(unit.history),
            "start_time": started,
            "stop_time": unit.stop_time,
            "duration": None if started is None else max(0.0, until - started),
            **unit_costs(unit),
        }

    return [row(unit) for unit in units]


def _command(store: SessionStore, unit: Unit) -> str | None:
    """What the unit runs, as a shell line; None for a function."""
    if isinstance(stored := unit.work, Blob) and stored.size > _LONGEST_COMMAND:
        return None
    if (work := decode_work(store.blobs.read(stored))).function is not None:
        return None
    settings = settings_of(work.settings)
    return settings.command or shlex.join([settings.executable or unit.needs.kernel or "", *settings.arguments])
