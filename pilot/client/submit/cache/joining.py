"""Finds units of other Sessions that are doing the same work, such as those of a notebook's earlier kernel."""

import contextlib
from functools import cache
from weakref import WeakSet

from pilot.client.connection.outbox import Drafts
from pilot.model.errors import DoesNotExist
from pilot.model.records import Blob, Unit
from pilot.model.states import UNFINISHED
from pilot.model.work import Settings, decode_work, settings_of
from pilot.staging.local import SHARED_AREA
from pilot.store.records import cached_units, served_sessions
from pilot.store.session_store import SessionStore

_caught_up: WeakSet[SessionStore] = WeakSet()


def catch_up(store: SessionStore) -> None:
    """The records lag by seconds, and a script may start sooner after another. So its first look folds all journals."""
    if store not in _caught_up:
        _caught_up.add(store)
        for session in served_sessions(store.backend) - {store.uid}:
            with contextlib.suppress(DoesNotExist):
                SessionStore(store.backend, session).journal.fold()


def join_unfinished(store: SessionStore, drafts: Drafts, wanted: dict[str | None, list[Unit]]) -> None:
    """Have the units in `wanted`, which is by key, wait for an unfinished twin. The service then watches that twin."""

    @cache
    def has_pilot(session: str) -> bool:
        return any(pilot.live for pilot in SessionStore(store.backend, session).records.pilots())

    found = cached_units(store.backend, [key for key, units in wanted.items() if key and units], UNFINISHED)
    for session, twin in sorted(found, key=lambda pair: (pair[1].pilot is None, pair[1].order)):
        if session == store.uid or twin.joins is not None or not has_pilot(session):
            continue
        with contextlib.suppress(DoesNotExist):  # that Session is being deleted
            theirs = _settings(SessionStore(store.backend, session).blobs.read(twin.work))
            for unit in wanted[twin.cache_key]:
                own = _settings(drafts.blobs[unit.work] if isinstance(unit.work, Blob) else unit.work)
                if unit.joins is None and _leaves_same_files(own, theirs):
                    unit.joins = session, twin.uid


def _settings(work: bytes) -> Settings:
    return settings_of(decode_work(work).settings)


def _leaves_same_files(own: Settings, theirs: Settings) -> bool:
    """Each Session has its own shared area, and a relative path leads elsewhere from another folder."""
    if any(each.target.startswith(SHARED_AREA) for each in own.output_staging):
        return False
    return own.folder == theirs.folder or not (own.output_staging or own.outputs)
