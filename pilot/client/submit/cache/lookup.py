"""Reuses earlier outcomes for units with `cache`."""

import os
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from pilot.client.connection.outbox import Drafts
from pilot.model.errors import DoesNotExist
from pilot.model.records import Blob, Candidate, Listing, Outcome, Pilot, Unit
from pilot.model.states import Action
from pilot.model.work import Directive, Settings, Work, decode_work, sandbox_path, settings_of
from pilot.staging import traces
from pilot.staging.local import SHARED_AREA, Item, files_in, output_item
from pilot.store.records import cached_units
from pilot.store.session_store import SessionStore

from .joining import catch_up, join_unfinished

_MOST_CANDIDATES = 3  # The values of each are copied into this Session.


class _Twin(NamedTuple):
    """A Done unit with the same key, and where it left its files."""

    session: str
    outcome: Outcome
    pilot: Pilot
    sandbox: str
    borrowed: bool  # The sandbox is another unit's, which may have run again there with other inputs.

    @property
    def out_of_sight(self) -> bool:
        return not self.pilot.spec.local and not os.path.isdir(self.pilot.root or "")

    @property
    def swept(self) -> bool:
        """Whether its pilot may have removed its files."""
        return self.pilot.spec.cleanup and not self.pilot.live


def attach_outcomes(store: SessionStore, drafts: Drafts) -> None:
    """Give each unit with a cache key the outcome of a Done twin from the records, if one can stand in for it.

    Where that cannot be known yet, or not on this host, the unit gets candidates for the service and its agent.
    The service knows twins too, but looks at no files. `refresh` tells it where its own will not do.
    """
    keyed = [unit for unit in drafts.units if unit.cache_key is not None and not unit.cached]
    if not keyed:
        return
    position = store.journal.fold()
    catch_up(store)
    # This Session's own first, since nothing of theirs has to be copied, and then the latest.
    found = sorted(
        cached_units(store.backend, {unit.cache_key or "" for unit in keyed}),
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

    @cache
    def has_values(session: str, outcome: Outcome) -> bool:
        """Copy a twin's large values into this Session."""
        try:
            if session != store.uid:
                store.copy_values(SessionStore(store.backend, session), outcome)
        except DoesNotExist:  # That Session is being deleted.
            return False
        return True

    twins: defaultdict[str | None, list[_Twin]] = defaultdict(list)
    for session, done in found:
        pilot = pilots(session).get(done.pilot)  # A Session that is being deleted may have none.
        if done.outcome is not None and not done.outcome.dropped and pilot is not None:
            own = sandbox_path(pilot.root or "", done.uid, done.order)
            sandbox = done.sandbox or own
            twins[done.cache_key].append(_Twin(session, done.outcome, pilot, sandbox, sandbox != own))
    roots = {pilot.root for pilot in pilots(store.uid).values() if pilot.root} if found else set()
    unserved: dict[str | None, list[Unit]] = {}
    for unit in keyed:
        candidates = []
        if own_twins := twins.get(unit.cache_key):
            work = decode_work(drafts.blobs[unit.work] if isinstance(unit.work, Blob) else unit.work)
            for twin, checked in _choose(own_twins, unit, work, roots, store.uid):
                if has_values(twin.session, replace(twin.outcome, trace=None)):
                    candidates.append(Candidate(twin.outcome, twin.sandbox, checked))
        if candidates and candidates[0].checked and not (unit.files and unit.files.traced):
            best = candidates.pop(0)
            unit.outcome, unit.cached, unit.sandbox = best.outcome, True, best.sandbox
        elif own_twins:
            refresh.add(unit.uid)
        if not unit.cached and not any(each.checked for each in candidates):
            unserved.setdefault(unit.cache_key, []).append(unit)
        if unit.files is not None:
            unit.files = replace(unit.files, candidates=tuple(candidates), checked_at=position)
    drafts.refresh += refresh
    join_unfinished(store, drafts, unserved)


def _choose(twins: list[_Twin], unit: Unit, work: Work, roots: set[str], session: str) -> list[tuple[_Twin, bool]]:
    """The twins that may stand in for the unit, each with whether all files have been found as it left them."""
    settings, traced = settings_of(work.settings), unit.files is not None and unit.files.traced
    stages = unit.needs.stages_in or unit.needs.stages_out or settings.scratch
    keeps_files = settings.cwd is None and not settings.cleanup and (work.function is None or stages)
    chosen: dict[object, tuple[_Twin, bool]] = {}
    for twin in twins:
        trace = twin.outcome.trace
        if (keeps_files and (twin.swept or twin.borrowed)) or (trace is not None and trace.parents and not traced):
            continue
        if (checked := _check(twin, settings, roots, twin.session == session)) and not traced:
            return [(twin, True)]
        if checked is not None and (traced or twin.out_of_sight):
            chosen.setdefault((checked, trace and (trace.inputs, trace.outputs, trace.parents)), (twin, checked))
    return sorted(chosen.values(), key=lambda pair: not pair[1])[:_MOST_CANDIDATES]


def _check(twin: _Twin, settings: Settings, roots: set[str], own: bool) -> bool | None:
    """True if the files are as running the unit would leave them, False if its agent may yet find so, or else None.

    `roots` are those of its Session's pilots.
    """
    directives, trace = settings.output_staging, twin.outcome.trace
    if trace is None:  # The first release has run it.
        in_place = not (settings.inputs or settings.outputs) and _streams_hold(twin, settings)
        return (in_place and all(_delivered(twin, each, None, settings, roots, own) for each in directives)) or None
    if len(trace.staged) != len(directives):  # Units with a text key need not be alike.
        return None
    delivered = {
        each: _delivered(twin, each, left, settings, roots, False)
        for each, left in zip(directives, trace.staged, strict=True)
    }
    if not all(there for each, there in delivered.items() if each.leaves_pilot):
        return None
    if twin.out_of_sight and traces.has_files_in_place(settings):
        return False
    return all(delivered.values()) and traces.is_current(trace, settings)


def _streams_hold(twin: _Twin, settings: Settings) -> bool:
    """Whether the file that stdout goes to has the size and the end that the outcome has."""
    if (
        settings.stdout is None
        or twin.out_of_sight
        or not (paths := traces.stream_files(replace(settings, stderr=None)))
    ):
        return True
    if not os.path.isfile(paths[0]):
        return os.path.exists(paths[0])
    tail = twin.outcome.stdout if isinstance(twin.outcome.stdout, bytes) else b""
    with open(paths[0], "rb") as file:
        size = file.seek(0, os.SEEK_END)
        return size == twin.outcome.stdout_size and os.pread(file.fileno(), len(tail), size - len(tail)) == tail


def _delivered(
    twin: _Twin, directive: Directive, left: Listing | None, settings: Settings, roots: set[str], own: bool
) -> bool:
    """Whether a staged output is there. Without `left`, it is compared with what is still in the twin's sandbox."""
    if twin.out_of_sight and not directive.leaves_pilot:
        return own
    for root in roots if directive.target.startswith(SHARED_AREA) else [twin.pilot.root or ""]:
        item = output_item(directive, settings.folder, twin.sandbox, root, settings.cwd).expanded()
        if left is None and directive.action is not Action.MOVE and os.path.exists(item.source):
            left = traces.listing(item.source)
        if _arrived(item) if left is None else traces.is_delivered(item, left):
            return True
    return False


def _arrived(item: Item) -> bool:
    """Whether the target exists. The source is gone, so only the names can tell whether it was a folder."""
    target = item.destination
    if not os.path.isdir(target) or os.path.exists(os.path.join(target, item.name)):
        return os.path.exists(target)
    return (item.source.endswith("/") or os.path.basename(target) == item.name) and any(files_in(target))
