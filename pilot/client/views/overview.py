"""Read-only access to the Sessions of a store, for command lines and dashboards."""

import contextlib
from collections.abc import Iterable
from typing import Any, Self

from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.waits import parse_states
from pilot.model.errors import BadParameter, DoesNotExist
from pilot.model.phrases import Wording
from pilot.model.records import Manager, Session
from pilot.store import connect
from pilot.store.backends.base import Contains
from pilot.store.records import all_sessions
from pilot.store.session_store import SessionStore
from pilot.store.usage import session_size

from .activity import TryRow, latest_tries, series
from .queue import QueueRow, finish_time, queue_rows
from .rows import SessionRow, UnitDetails, UnitRow, session_row, unit_details, unit_rows


class Overview:
    """Reads the Sessions of a store. It starts no service, keeps no pilot alive and never unpickles.

    Every answer is made of plain JSON values, with times in seconds since the epoch. It is safe to share among threads.
    A `session` argument is a Session's uid, and an unknown one raises `DoesNotExist`.
    """

    def __init__(
        self, database_url: str | None = None, database_name: str | None = None, wording: Wording = str
    ) -> None:
        """Open the store that `Session` would open with the same `database_url` and `database_name`.

        `wording` rewords the remedies in the reasons of waiting units; see `pilot.frontend.reword`.
        """
        self._address = resolve_address(database_url, database_name)
        self._backend = connect(self._address)
        self._wording = wording

    def __repr__(self) -> str:
        return f"<Overview of {self._address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection to the store, as the end of a `with` block does. No Session is affected."""
        self._backend.close()

    def sessions(self, limit: int | None = None) -> list[SessionRow]:
        """The newest `limit` Sessions, or all, newest first. Each is a row as `session` returns it."""
        _check_count("limit", 0 if limit is None else limit)
        found = []
        for session in all_sessions(self._backend)[::-1][:limit]:
            with contextlib.suppress(DoesNotExist):  # It may have been deleted since it was listed.
                found.append(self.session(session.uid))
        return found

    def session(self, session: str) -> SessionRow:
        """A Session's `uid`, `created`, `closed`, `served` (its service runs), `units` (by state) and `pilots`."""
        return session_row(*self._open(session))

    def units(
        self,
        session: str,
        state: str | Iterable[str] | None = None,
        search: str | None = None,
        limit: int | None = 100,
        skip: int = 0,
        newest_first: bool = False,
    ) -> list[UnitRow]:
        """The units that are in `state` (one or several) and have `search` in their name or uid, oldest first.

        `skip` and `limit` choose a page of them, and `limit=None` gives all. Each row has the unit's `uid`, `name`,
        `state`, `reason`, `command`, `exit_code`, its times, and what it used.
        """
        _check_count("limit", 0 if limit is None else limit)
        _check_count("skip", skip)
        store = self._open(session)[0]
        managers = store.records.managers()
        paging = {"order": "serial", "descending": newest_first, "limit": limit, "skip": skip}
        units = store.records.unit_page(_where(managers, state, search), **paging) if limit != 0 else []
        return unit_rows(store, units, self._wording)

    def count_units(self, session: str, state: str | Iterable[str] | None = None, search: str | None = None) -> int:
        """How many units `units` would return for this `state` and `search`, without a limit."""
        records = self._open(session)[0].records
        return records.count_units(**_where(records.managers(), state, search))

    def unit(self, session: str, uid: str) -> UnitDetails:
        """A unit's row, with `history`, `tries`, `metadata`, `sandbox` and the ends of `stdout` and `stderr`.

        Raises `DoesNotExist` if the Session has no such unit.
        """
        store = self._open(session)[0]
        if not (found := store.records.units_named([uid])):
            raise DoesNotExist(f"The Session {session!r} has no unit {uid!r}.")
        return unit_details(store, found[0], self._wording)

    def activity(
        self, session: str, since: float | None = None, until: float | None = None, points: int = 120
    ) -> dict[str, list[float]]:
        """Time series in `points` equal steps from `since` to `until`, by default while the Session has had pilots.

        `time` is the end of each step. `done` and `failed` are units a second. `cores` and `gpus` are the mean amounts
        that units held, and `cores_total` and `gpus_total` those that pilots had.
        """
        _check_count("points", points, 1)
        return series(self._open(session)[0], since, until, points)

    def tries(self, session: str, limit: int = 1000) -> list[TryRow]:
        """When and where the `limit` units that started last have run: one row for each try, the earliest first."""
        _check_count("limit", limit, 1)
        return latest_tries(self._open(session)[0], limit)

    def queue(self, session: str, limit: int | None = 100) -> list[QueueRow]:
        """The first `limit` unfinished units, or all: those that run, and then those that wait, by priority and age.

        Each is a row as `units` gives it, with `session` and `priority`.
        """
        _check_count("limit", 0 if limit is None else limit)
        return queue_rows(self._open(session)[0], limit, self._wording)

    def size(self, session: str) -> int:
        """Roughly how many bytes the Session takes, in the store and in its folder. This looks at all its files."""
        return session_size(self._backend, self._open(session)[1])

    def finish_time(self, session: str) -> float | None:
        """When the Session's last unit ended. None while it has unfinished units, or a script that may submit more."""
        return finish_time(*self._open(session))

    def _open(self, session: str) -> tuple[SessionStore, Session]:
        store = SessionStore(self._backend, session)
        store.journal.fold()  # A service that died may have left the records behind the journal.
        if (record := store.records.session()) is None:
            raise DoesNotExist(f"The store {self._address} has no Session {session!r}.")
        return store, record


def _check_count(name: str, value: object, least: int = 0) -> None:
    if not (isinstance(value, int) and least <= value < 1 << 62):
        raise BadParameter(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _where(managers: list[Manager], state: str | Iterable[str] | None, search: str | None) -> dict[str, Any]:
    where: dict[str, Any] = {}
    if any(manager.hidden for manager in managers):  # Without this condition, an index alone can answer the query.
        where["manager"] = [manager.uid for manager in managers if not manager.hidden]
    if state is not None:
        states = sorted(map(str, parse_states(state, of_units=True)))
        where["state"] = states[0] if len(states) == 1 else states
    if search:
        where["name"] = Contains(search, also=("uid",))
    return where
