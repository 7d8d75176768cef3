"""Matches the commands of a run with `--resume` to the units that its Session has.

The store's cache cannot do this job, because it takes outcomes from other Sessions and runs equal commands only once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_WORK = ("command", "executable", "arguments", "cwd", "environment")
_FURTHER_WORK = (
    *("kernel", "container", "expand", "pre_exec", "post_exec"),
    *("stdin", "stdout", "stderr", "input_staging", "output_staging"),
)


def identity(fields: Mapping[str, Any]) -> Hashable:
    """What a unit does and where. Its resources and its place in the list may change from run to run."""
    work = (fields.get("command"), fields.get("executable"), tuple(fields.get("arguments") or ()), fields.get("cwd"))
    more = tuple((name, repr(fields[name])) for name in _FURTHER_WORK if fields.get(name))
    return (*work, frozenset((fields.get("environment") or {}).items()), more)


def changes(wanted: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """What a retry must change to turn an earlier unit into the wanted one of equal identity. None is a default."""
    names = (wanted.keys() | earlier.keys()) - {*_WORK, *_FURTHER_WORK, "name", "metadata", "cache"}
    return {name: wanted.get(name) for name in sorted(names) if wanted.get(name) != earlier.get(name)}


def pair(wanted: Iterable[Hashable], earlier: Iterable[tuple[Hashable, T]]) -> tuple[list[T | None], list[T]]:
    """Return the earlier unit, or None, for each wanted identity, and the earlier units that are left over.

    Equal identities are paired in order.
    """
    waiting: defaultdict[Hashable, list[T]] = defaultdict(list)
    for key, unit in earlier:
        waiting[key].append(unit)
    for units in waiting.values():
        units.reverse()
    paired = [waiting[key].pop() if waiting.get(key) else None for key in wanted]
    return paired, [unit for units in waiting.values() for unit in reversed(units)]
