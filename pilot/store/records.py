"""The records that users can query: the journal, folded."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.msgpack import Decoder, decode, encode

from pilot.model.history import first_time
from pilot.model.messages import Entry, Heartbeat
from pilot.model.records import Manager, Pilot, Place, Session, Unit, Writer
from pilot.model.states import FINAL, State

from .backends.base import PAGE, Above, Backend, Row, Where, pages
from .outputs import put_outputs

_unit = Decoder(Unit).decode
_session = Decoder(Session).decode


class Records:
    """One Session's records. They lag the journal by a moment; `Journal.fold` brings them up to date."""

    def __init__(self, backend: Backend, session: str) -> None:
        self._backend, self._uid = backend, session

    def create(self, session: Session) -> bool:
        """Store a new Session, unless its uid is taken."""
        return self._backend.insert("sessions", self._uid, (self._uid, 0, encode(session)))

    def session(self) -> Session | None:
        return next(iter(self._all("sessions", Session)), None)

    def contexts(self) -> list[Sequence[Any]]:
        """The type, user and key file of each context. Clients write these, and the service never reads them."""
        found = self._backend.find("marks", {"session": self._uid, "uid": "contexts"}, ["body"])
        return list(decode(found[0][0])) if found else []

    def put_contexts(self, contexts: Sequence[Sequence[Any]]) -> None:
        self._backend.put("marks", self._uid, [("contexts", time.time_ns() // 1000, encode(contexts))])

    def managers(self) -> list[Manager]:
        return sorted(self._all("managers", Manager), key=lambda manager: manager.order)

    def pilots(self, **where: Any) -> list[Pilot]:
        return sorted(self._all("pilots", Pilot, where), key=lambda pilot: pilot.order)

    def pilot_version(self, uid: str) -> int | None:
        """The entry that last changed a pilot's record, if there is one."""
        found = self._backend.find("pilots", {"session": self._uid, "uid": uid}, ["version"])
        return int(found[0][0]) if found else None

    def writers(self, **where: Any) -> list[Writer]:
        return self._all("writers", Writer, where)

    def units_named(self, uids: Iterable[str]) -> list[Unit]:
        return [unit for page in pages(list(uids)) for unit in self.unit_page({"uid": page})]

    def units(self, **where: Any) -> Iterator[Unit]:
        """The matching units, oldest first."""
        return (_unit(body) for _, body in self.unit_fields(["body"], **where))

    def unit_fields(self, fields: Sequence[str], **where: Any) -> Iterator[Row]:
        """`serial` and the given fields of the matching units, oldest first, a page at a time."""
        after = 0
        while True:
            wanted = {"session": self._uid, **where, "serial": Above(after)}
            rows = self._backend.find("units", wanted, ["serial", *fields], "serial", limit=5 * PAGE)
            yield from rows
            if len(rows) < 5 * PAGE:
                return
            after = rows[-1][0]

    def unit_page(self, where: Where, **paging: Any) -> list[Unit]:
        found = self._backend.find("units", {"session": self._uid, **where}, ["body"], **paging)
        return [_unit(body) for (body,) in found]

    def count_units(self, **where: Any) -> int:
        return self._backend.count("units", {"session": self._uid, **where})

    def put(self, entries: Iterable[Entry]) -> None:
        """Write the latest image of each record that `entries` changed."""
        units: dict[str, Unit] = {}
        pilots: dict[str, Pilot] = {}
        plain: dict[str, dict[str, Manager | Writer | Session]] = {"managers": {}, "writers": {}, "sessions": {}}
        with_outputs = []
        for entry in entries:
            if entry.outputs:
                with_outputs.append(entry)
            units.update({unit.uid: unit for unit in entry.units})
            for pilot in entry.pilots:
                pilots[pilot.uid] = pilot
            for manager in entry.managers:
                plain["managers"][manager.uid] = manager
            for writer in entry.writers:
                plain["writers"][writer.uid] = writer
            if entry.session is not None:
                plain["sessions"][self._uid] = entry.session
        if with_outputs:
            put_outputs(self._backend, self._uid, with_outputs)
        for page in pages(list(units.values())):
            self._backend.put("units", self._uid, [_unit_row(unit) for unit in page])
        self._backend.put("pilots", self._uid, [_pilot_row(pilot) for pilot in pilots.values()])
        for table, records in plain.items():
            self._backend.put(table, self._uid, [(uid, each.entry, encode(each)) for uid, each in records.items()])

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        self._backend.put(
            "beats", self._uid, [(heartbeat.uid, heartbeat.counter, encode(heartbeat), heartbeat.role.name)]
        )

    def heartbeats(self, **where: Any) -> list[Heartbeat]:
        return self._all("beats", Heartbeat, where)

    def drop_heartbeats(self, uids: list[str]) -> None:
        self._backend.delete("beats", {"session": self._uid, "uid": uids})

    def _all(self, table: str, kind: type[Any], where: Where | None = None) -> list[Any]:
        decode = Decoder(kind).decode
        return [
            decode(body) for (body,) in self._backend.find(table, {"session": self._uid, **(where or {})}, ["body"])
        ]


def all_sessions(backend: Backend) -> list[Session]:
    return sorted((_session(body) for (body,) in backend.find("sessions", {}, ["body"])), key=lambda each: each.created)


def session_of_manager(backend: Backend, manager: str) -> str | None:
    return next((str(session) for (session,) in backend.find("managers", {"uid": manager}, ["session"])), None)


def served_sessions(backend: Backend) -> set[str]:
    """The Sessions that have a service, or had one that was killed."""
    return {session for (session,) in backend.find("beats", {"role": "SERVICE"}, ["session"])}


def cached_units(
    backend: Backend, keys: Iterable[str], states: Iterable[State] = (State.DONE,)
) -> Iterator[tuple[str, Unit]]:
    """The units of any Session that have one of these cache keys and states, each with its Session's uid."""
    names = [state.value for state in states]
    for page in pages(list(keys)):
        for session, body in backend.find("units", {"cache_key": page, "state": names}, ["session", "body"]):
            yield session, _unit(body)


def _unit_row(unit: Unit) -> Row:
    return (
        unit.uid,
        unit.entry,
        encode(unit),
        str(unit.state),
        unit.manager,
        unit.order,
        unit.name,
        unit.pilot,
        unit.outcome.exit_code if unit.outcome else None,
        unit.reason,
        first_time(unit.history),
        unit.start_time,
        unit.stop_time,
        unit.cache_key if unit.pilot or unit.state not in FINAL else None,
        *_latest_try(unit),
    )


def _latest_try(unit: Unit) -> Row:
    if (latest := unit.assignment or (unit.attempts[-1] if unit.attempts else None)) is None:
        return (None,) * 5
    ended, earlier = (
        (None, len(unit.attempts)) if unit.assignment else (unit.attempts[-1].stopped, len(unit.attempts) - 1)
    )
    return (ended, *held_resources(unit, latest.places), earlier or None)


def held_resources(unit: Unit, places: Sequence[Place]) -> tuple[float, float | None, int | None]:
    """The cores, GPUs and GPU slots that a try of the unit holds in these places."""
    needs = unit.needs
    if not (places and places[0].devices):
        return needs.cores, None, None
    return (needs.cores, needs.gpus, None) if needs.gpus else (needs.cores, None, needs.gpu_slots or 1)


def _pilot_row(pilot: Pilot) -> Row:
    return (pilot.uid, pilot.entry, encode(pilot), str(pilot.state), pilot.spec.name, pilot.spec.resource)
