"""Matches the commands of a run with `--resume` to the units that its Session has.

The store's cache cannot do this job, because it takes outcomes from other Sessions and runs equal commands only once.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def identity(fields: Mapping[str, Any]) -> Hashable:
    """What a unit does and where. Its resources and its place in the list may change from run to run."""
    work = (fields.get("command"), fields.get("executable"), tuple(fields.get("arguments") or ()), fields.get("cwd"))
    return (*work, frozenset((fields.get("environment") or {}).items()))


def pair(wanted: Iterable[Hashable], earlier: Iterable[tuple[Hashable, T]]) -> tuple[list[T | None], list[T]]:
    """Return the earlier unit, or None, for each wanted identity, and the earlier units that are left over.

    Equal identities are paired in order.
    """
    waiting: defaultdict[Hashable, deque[T]] = defaultdict(deque)
    for key, unit in earlier:
        waiting[key].append(unit)
    paired = [waiting[key].popleft() if waiting.get(key) else None for key in wanted]
    return paired, [unit for units in waiting.values() for unit in units]
