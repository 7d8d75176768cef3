"""Reuses earlier outcomes for units with `cache`."""

from pilot.model.errors import DoesNotExist
from pilot.model.records import Blob, Unit
from pilot.model.work import sandbox_path
from pilot.store.records import cached_units
from pilot.store.session_store import SessionStore

from .drafts import Drafts


def attach_outcomes(store: SessionStore, drafts: Drafts) -> None:
    """Give each unit with a cache key the outcome of a Done twin from the records, if there is one."""
    refresh = set(drafts.refresh)
    wanted: dict[str, list[Unit]] = {}
    for unit in drafts.units:
        if unit.cache_key is not None and not unit.cached and unit.uid not in refresh:
            wanted.setdefault(unit.cache_key, []).append(unit)
    if not wanted:
        return
    # This Session's own first, since nothing of theirs has to be copied, and then the latest.
    twins = sorted(
        cached_units(store.backend, wanted), key=lambda pair: (pair[0] != store.uid, -(pair[1].stop_time or 0))
    )
    roots: dict[str, dict[str, str | None]] = {}
    for session, twin in twins:
        if (outcome := twin.outcome) is None or outcome.dropped or twin.cache_key not in wanted:
            continue
        source = SessionStore(store.backend, session)
        if session != store.uid:
            named = [each for each in (outcome.result, outcome.stdout, outcome.stderr) if isinstance(each, Blob)]
            try:
                store.blobs.write({blob: source.blobs.read(blob) for blob in named})
            except DoesNotExist:  # that Session is being deleted
                continue
        if session not in roots:
            roots[session] = {pilot.uid: pilot.root for pilot in source.records.pilots()}
        root = roots[session].get(twin.pilot or "")
        sandbox = twin.sandbox or (sandbox_path(root, twin.uid, twin.order) if root else None)
        for unit in wanted.pop(twin.cache_key):
            unit.outcome, unit.cached, unit.sandbox = outcome, True, sandbox
