"""Reuses earlier outcomes for units with `cache`."""

import os
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from pilot.client.connection.outbox import Drafts
from pilot.model.errors import DoesNotExist
from pilot.model.records import Blob, Pilot, Unit
from pilot.model.states import Action
from pilot.model.work import Directive, Settings, decode_work, sandbox_path, settings_of
from pilot.staging.local import SHARED_AREA, Item, locate, unit_item
from pilot.store.blobs import Blobs
from pilot.store.records import cached_units
from pilot.store.session_store import SessionStore

from .joining import catch_up, join_unfinished


class _Twin(NamedTuple):
    """Where a Done unit left its files."""

    pilot: Pilot
    sandbox: str

    @property
    def out_of_sight(self) -> bool:
        return not self.pilot.spec.local and not os.path.isdir(self.pilot.root or "")

    @property
    def swept(self) -> bool:
        """Whether its pilot may have removed its files."""
        return self.pilot.spec.cleanup and not self.pilot.live


def attach_outcomes(store: SessionStore, drafts: Drafts) -> None:
    """Give each unit with a cache key the outcome of a Done twin from the records, if one can stand in for it.

    The service knows twins too, but looks at no files. `refresh` tells it where its own will not do.
    """
    keyed = [unit for unit in drafts.units if unit.cache_key is not None and not unit.cached]
    if not keyed:
        return
    wanted: dict[str | None, list[Unit]] = {}
    for unit in keyed:
        wanted.setdefault(unit.cache_key, []).append(unit)
    store.journal.fold()
    catch_up(store)
    # This Session's own first, since nothing of theirs has to be copied, and then the latest.
    found = sorted(
        cached_units(store.backend, filter(None, wanted)),
        key=lambda pair: (pair[0] != store.uid, -(pair[1].stop_time or 0)),
    )
    # An earlier run's unit of the same uid may have been retried as other work.
    keys = {unit.uid: unit.cache_key for unit in keyed}
    unseen = keys.keys() - {unit.uid for session, unit in found if session == store.uid}
    earlier = [*store.records.units_named(unseen), *(unit for session, unit in found if session == store.uid)]
    refresh = {unit.uid for unit in earlier if keys.get(unit.uid, unit.cache_key) != unit.cache_key}

    @cache
    def pilots(session: str) -> dict[str | None, Pilot]:
        return {pilot.uid: pilot for pilot in SessionStore(store.backend, session).records.pilots()}

    roots = {pilot.root for pilot in pilots(store.uid).values() if pilot.root} if found else set()
    for session, done in found:
        if (outcome := done.outcome) is None or outcome.dropped or not (left := wanted.get(done.cache_key)):
            continue
        if (pilot := pilots(session).get(done.pilot)) is None:  # that Session is being deleted
            continue
        twin, own = _Twin(pilot, sandbox_path(pilot.root or "", done.uid, done.order)), session == store.uid
        try:
            served = [unit for unit in left if _serves(twin, unit, drafts, roots, own)]
            if served and not own:
                named = [each for each in (outcome.result, outcome.stdout, outcome.stderr) if isinstance(each, Blob)]
                store.blobs.write({blob: Blobs(store.backend, session).read(blob) for blob in named})
        except DoesNotExist:  # likewise
            continue
        for unit in served:
            unit.outcome, unit.cached, unit.sandbox = outcome, True, twin.sandbox
        wanted[done.cache_key] = left = [unit for unit in left if not unit.cached]
        refresh.update(unit.uid for unit in left)
    drafts.refresh += refresh
    join_unfinished(store, drafts, wanted)


def _serves(twin: _Twin, unit: Unit, drafts: Drafts, roots: set[str], own: bool) -> bool:
    """Whether the files are there that running the unit would leave. `roots` are those of its Session's pilots."""
    work = decode_work(drafts.blobs[unit.work] if isinstance(unit.work, Blob) else unit.work)
    settings, stages = settings_of(work.settings), unit.needs.stages_in or unit.needs.stages_out
    keeps_files = settings.cwd is None and not settings.cleanup and (work.function is None or stages)
    if keeps_files and twin.swept:
        return False
    return all(_delivered(twin, each, settings, roots, own) for each in settings.output_staging)


def _delivered(twin: _Twin, directive: Directive, settings: Settings, roots: set[str], own: bool) -> bool:
    shared = directive.target.startswith(SHARED_AREA)
    if twin.out_of_sight and (shared or directive.action is not Action.TRANSFER):
        return own
    for root in roots if shared else [""]:
        target = locate(directive.target, settings.folder, root)
        if _arrived(unit_item(directive.source, target, twin.sandbox, root, settings.cwd).expanded()):
            return True
    return False


def _arrived(item: Item) -> bool:
    target = item.destination
    if not os.path.isdir(target):
        return os.path.exists(target)
    if os.path.exists(os.path.join(target, item.name)):  # a file goes into a folder
        return True
    if not os.path.exists(item.source):  # then only the names can tell that it was a folder
        return (item.source.endswith("/") or os.path.basename(target) == item.name) and any(_files_in(target))
    if os.path.samefile(item.source, target):
        return any(_files_in(target))
    return os.path.isdir(item.source) and all(os.path.exists(f"{target}/{each}") for each in _files_in(item.source))


def _files_in(folder: str) -> Iterator[str]:
    paths = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return (path.removeprefix(folder) for path in paths if os.path.isfile(path))
