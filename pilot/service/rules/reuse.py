"""Decides whether a unit whose files matter may take an earlier outcome, and whether its own may be taken later.

A key is made at submit, when an input may not have been written yet. So an outcome also has a Trace of what was read
and left. The client compares that with the files as they are at submit, which is enough unless other units are about
to change them. Otherwise the agent compares it when the unit's turn has come.
"""

import hashlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from pilot.model.reasons import DependencyStatus, dependency_status
from pilot.model.records import Candidate, Files, Need, Outcome, Unit
from pilot.model.states import FINAL, State
from pilot.model.work import folders_of

_WITHDRAWN = "!"


def keyed_parents(unit: Unit, units: Mapping[str, Unit]) -> list[Unit]:
    """The parents that are part of the unit's cache key."""
    added = set(unit.files.added) if unit.files is not None else ()
    edges = (edge for edge in unit.parents if edge[1] not in (Need.SAME_WORK, Need.SAME_NAME) and edge not in added)
    return [units[uid] for uid, _ in edges if uid in units]


def parents_digest(parents: Iterable[Unit]) -> bytes:
    """Stands for what the keys of these parents leave out. It is empty if they leave out nothing."""
    parts = set()
    for parent in parents:
        if parent.files is not None and parent.files.traced:
            trace = parent.outcome.trace if parent.outcome else None
            if trace is not None:
                parts.add(f"{parent.cache_key} ".encode() + trace.inputs + trace.outputs + trace.parents)
            elif parent.state is not State.DONE:
                parts.add(f"{parent.uid} {parent.attempt}".encode())
    return hashlib.blake2b(b"".join(sorted(parts)), digest_size=20).digest() if parts else b""


def usable_candidates(unit: Unit, files: Files, units: Mapping[str, Unit]) -> tuple[Candidate, ...]:
    """Those whose parents had read and left what the unit's own parents have."""
    digest = parents_digest(keyed_parents(unit, units)) if files.candidates and files.traced else b""
    return tuple(
        each for each in files.candidates if digest == (each.outcome.trace.parents if each.outcome.trace else b"")
    )


def is_settled(other: Unit, files: Files) -> bool:
    """Whether another unit has changed no file since the client looked, and will change none."""
    if other.state not in FINAL:
        return False
    return other.entry <= files.checked_at or (other.cached and (other.files is None or other.files.reused_at_once))


def take_at_once(unit: Unit, files: Files, writers: Iterable[Unit], units: Mapping[str, Unit]) -> None:
    """Give a traced unit the outcome that its client has checked, if that check still holds."""
    if any(dependency_status(need, units.get(uid)) is not DependencyStatus.MET for uid, need in _inputs(unit, files)):
        return
    if all(is_settled(other, files) for other in (*writers, *keyed_parents(unit, units)) if other.uid != unit.uid):
        found = next((each for each in usable_candidates(unit, files, units) if each.checked), None)
        if found is not None:
            unit.outcome, unit.cached, unit.sandbox = found.outcome, True, found.sandbox


def _inputs(unit: Unit, files: Files) -> set[tuple[str, Need]]:
    """A unit that is a hit writes nothing, so it need not wait for those that still read its outputs."""
    return set(unit.parents) - {edge for edge in files.added if edge[1] is Need.FINAL}


def add_candidate(unit: Unit, outcome: Outcome | None, sandbox: str) -> None:
    """Let the unit's agent consider the outcome of a Done unit with the same key."""
    if unit.files is not None and outcome is not None:
        unit.files = replace(unit.files, candidates=(Candidate(outcome, sandbox), *unit.files.candidates))


def seal(unit: Unit, units: Mapping[str, Unit]) -> bool:
    """Complete the trace of a unit with `cache` that has run. Return whether it did the work that its key names."""
    parents = keyed_parents(unit, units) if unit.parents else []
    digest, outcome = parents_digest(parents), unit.outcome
    traced = unit.files is not None and unit.files.traced
    if outcome is not None and outcome.trace is not None:
        if not outcome.trace.valid:
            return False
        if traced:
            unit.outcome = replace(outcome, trace=replace(outcome.trace, parents=digest))
    return (traced or not digest) and not any(_WITHDRAWN in (parent.cache_key or "") for parent in parents)


def declares(unit: Unit, paths: Iterable[str]) -> bool:
    """Whether all these paths are among the unit's `inputs` and `outputs`, or inside them."""
    own = set() if unit.files is None else {*unit.files.reads, *unit.files.writes}
    return all(not own.isdisjoint((path, *folders_of(path))) for path in paths)


def withdrawn_key(unit: Unit, key: str) -> str:
    """A key that matches nothing. It keeps the call's half, from which a retry works out a proper key."""
    return f"{key.partition(_WITHDRAWN)[0]}{_WITHDRAWN}{unit.uid}.{unit.attempt}"
