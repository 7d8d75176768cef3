"""Read-only access to the Sessions of a store, for command lines and dashboards."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pilot.client.connection.waits import parse_states
from pilot.launchers import Launch
from pilot.model.errors import BadParameter, DatabaseError, DoesNotExist
from pilot.model.phrases import Wording
from pilot.model.records import Pilot, Session
from pilot.model.states import State
from pilot.store.backends.base import Contains
from pilot.store.session_store import SessionStore
from pilot.store.usage import session_size

from .activity import TryRow, series, tries_between
from .failures import Failure, group_failures
from .forecast import UsageRow, session_time_left, usage_rows
from .queue import QueueRow, finish_time, queue_rows
from .rows import PilotDetails, SessionRow, UnitDetails, UnitRow, pilot_details, session_row, unit_details, unit_rows
from .stores import Stores


class Overview:
    """Reads the Sessions of a store. It starts no service, keeps no pilot alive and never unpickles.

    Every answer is made of plain JSON values, with times in seconds since the epoch. It is safe to share among threads.
    A `session` argument is a Session's uid, and an unknown one raises `DoesNotExist`.
    """

    def __init__(
        self, database_url: str | None = None, database_name: str | None = None, wording: Wording = str
    ) -> None:
        """Open the store that `Session` would open with the same `database_url` and `database_name`.

        Where none is named, it also shows the Sessions in the managed store and in batch jobs' own files.
        `wording` rewords the remedies in the reasons of waiting units; see `pilot.frontend.reword`.
        """
        self._stores = Stores(database_url, database_name)
        self._wording = wording

    def __repr__(self) -> str:
        return f"<Overview of {self._stores.main}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection to the store, as the end of a `with` block does. No Session is affected."""
        self._stores.close()

    def sessions(self, limit: int | None = None) -> list[SessionRow]:
        """The newest `limit` Sessions, or all, newest first. Each is a row as `session` returns it."""
        _check_count("limit", 0 if limit is None else limit)
        found = []
        for uid in self._stores.readable(self._stores.uids()[:limit]):
            try:
                with contextlib.suppress(DoesNotExist):  # It may have been deleted since it was listed.
                    found.append(self.session(uid))
            except DatabaseError as error:
                if not self._stores.is_elsewhere(uid):
                    raise
                self._stores.warn(error)
        return found

    def session(self, session: str) -> SessionRow:
        """A Session's `uid`, `created`, `closed`, `served` (its service runs), `units` (by state) and `pilots`."""
        return session_row(*self._open(session, units=False))

    def is_catching_up(self, session: str) -> bool:
        """Whether so many units have just changed that a question about units would take seconds.

        `session` and `time_left` answer at once even then.
        """
        return self._open(session, units=False)[0].journal.outline()

    def units(
        self,
        session: str,
        state: str | Iterable[str] | None = None,
        search: str | None = None,
        limit: int | None = 100,
        skip: int = 0,
        newest_first: bool = False,
        cause: str | None = None,
    ) -> list[UnitRow]:
        """The units that are in `state` (one or several) and have `search` in their name, uid or reason.

        They come oldest first. `cause` keeps those that failed with this `Failure.cause_id`. `skip` and `limit` choose
        a page, and `limit=None` gives all. Each row has the unit's `uid`, `name`, `state`, `reason`, `command`,
        `exit_code`, its times, and what it used.
        """
        _check_count("limit", 0 if limit is None else limit)
        _check_count("skip", skip)
        store = self._open(session)[0]
        paging = {"order": "serial", "descending": newest_first, "limit": limit, "skip": skip}
        units = store.records.unit_page(_where(store, state, search, cause), **paging) if limit != 0 else []
        return unit_rows(store, units, self._wording)

    def count_units(
        self,
        session: str,
        state: str | Iterable[str] | None = None,
        search: str | None = None,
        cause: str | None = None,
    ) -> int:
        """How many units `units` would return for this `state`, `search` and `cause`, without a limit."""
        store = self._open(session)[0]
        return store.records.count_units(**_where(store, state, search, cause))

    def failures(self, session: str) -> list[list[Failure]]:
        """All failed units, as `group_failures` groups them."""
        return _failures(self._open(session)[0])

    def unit(self, session: str, uid: str) -> UnitDetails:
        """A unit's row, with `history`, `tries`, `metadata`, `sandbox` and the ends of `stdout` and `stderr`.

        Raises `DoesNotExist` if the Session has no such unit.
        """
        store, record = self._open(session)
        if not (found := store.records.units_named([uid])):
            raise DoesNotExist(f"The Session {session!r} has no unit {uid!r}.")
        return unit_details(store, found[0], self._wording, lambda pilot: self._launch(record, pilot))

    def pilot(self, session: str, uid: str) -> PilotDetails:
        """A pilot's row, with its `history` and the end of its `log`. Raises `DoesNotExist` for an unknown one."""
        store, record = self._open(session)
        if not (found := store.records.pilots(uid=uid)):
            raise DoesNotExist(f"The Session {session!r} has no pilot {uid!r}.")
        return pilot_details(found[0], self._launch(record, found[0]))

    def time_left(self, session: str) -> float | None:
        """An estimate of the seconds until all units have ended, if they are like the latest. None if there is none."""
        return session_time_left(self._open(session, units=False)[0])

    def usage(self, session: str) -> list[UsageRow]:
        """What the newest 1,000 units that ran to their end have used, with a row for each size of booking."""
        return usage_rows(self._open(session)[0])

    def activity(
        self,
        session: str,
        since: float | None = None,
        until: float | None = None,
        points: int = 120,
        smooth: bool = False,
    ) -> dict[str, list[float]]:
        """Time series in `points` equal steps from `since` to `until`, by default while the Session has had pilots.

        `time` is the end of each step. `done` and `failed` are units a second. `cores` and `gpus` are the mean amounts
        that units held, and `cores_total` and `gpus_total` those that pilots had. With `smooth`, each rate is the mean
        over at least four times the units' usual duration, so that units that end together make no false peak.
        """
        _check_count("points", points, 1)
        return series(self._open(session)[0], since, until, points, smooth)

    def tries(
        self, session: str, limit: int = 1000, since: float | None = None, until: float | None = None
    ) -> list[TryRow]:
        """When and where the `limit` units that started last have run: one row for each try, the earliest first.

        With `since` or `until`, the rows are the tries in that time, of its first `limit` units.
        """
        _check_count("limit", limit, 1)
        return tries_between(self._open(session)[0], limit, since, until)

    def queue(self, session: str, limit: int | None = 100) -> list[QueueRow]:
        """The first `limit` unfinished units, or all: those that run, and then those that wait, by priority and age.

        Each is a row as `units` gives it, with `session` and `priority`.
        """
        _check_count("limit", 0 if limit is None else limit)
        return queue_rows(self._open(session)[0], limit, self._wording)

    def size(self, session: str) -> int:
        """Roughly how many bytes the Session takes, in the store and in its folder. This looks at all its files."""
        store, record = self._open(session)
        return session_size(store.backend, record)

    def finish_time(self, session: str) -> float | None:
        """When the Session's last unit ended. None while it has unfinished units, or a script that may submit more."""
        return finish_time(*self._open(session))

    def _launch(self, session: Session, pilot: Pilot) -> Launch:
        address = self._stores.open(session.uid)[2]
        return Launch(session.uid, pilot.uid, pilot.spec, address, Path(session.folder, "pilots", pilot.uid))

    def _open(self, session: str, units: bool = True) -> tuple[SessionStore, Session]:
        return self._stores.open(session, units)[:2]


def _check_count(name: str, value: object, least: int = 0) -> None:
    if not (isinstance(value, int) and least <= value < 1 << 62):
        raise BadParameter(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _failures(store: SessionStore) -> list[list[Failure]]:
    rows = store.records.unit_fields(["uid", "name", "reason"], **_where(store, State.FAILED))
    return group_failures(Failure(*row[1:]) for row in rows)


def _where(
    store: SessionStore, state: str | Iterable[str] | None, search: str | None = None, cause: str | None = None
) -> dict[str, Any]:
    where: dict[str, Any] = {}
    managers = store.records.managers()
    if any(manager.hidden for manager in managers):  # Without this condition, an index alone can answer the query.
        where["manager"] = [manager.uid for manager in managers if not manager.hidden]
    if state is not None:
        states = sorted(map(str, parse_states(state, of_units=True)))
        where["state"] = states[0] if len(states) == 1 else states
    if search:
        where["name"] = Contains(search, also=("uid", "reason"))
    if cause:
        where["uid"] = [each.uid for group in _failures(store) if group[0].cause_id == cause for each in group]
    return where
