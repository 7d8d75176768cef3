"""Failures, grouped by cause."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_SHOWN, _EXAMPLES = 8, 3
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\S*[/\d]\S*|\w+\.\w+""")  # quotations, paths and numbers


class Failure(NamedTuple):
    uid: str
    name: str | None
    reason: str | None


def by_cause(failures: Iterable[Failure]) -> list[list[Failure]]:
    """The largest group first. Messages that differ only in a file's name or a number have one cause."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        how, _, said = (failure.reason or "").partition("\n")[0].partition(": ")
        if failure.name and failure.name in said:
            said = re.sub(rf"(?<!\w){re.escape(failure.name)}(?!\w)", "0", said)
        how = re.sub(r"\b(?:pilot|unit)\.\S+", "", how)
        groups.setdefault((how, _PARTICULARS.sub("_", said)), []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def summary(groups: list[list[Failure]]) -> list[str]:
    lines = []
    width = len(f"{len(groups[0]):,}") if groups else 0
    for group in groups[:_SHOWN]:
        names = [(each.name or each.uid)[:60] for each in group[:_EXAMPLES]]
        more = f" and {len(group) - _EXAMPLES:,} more" if len(group) > _EXAMPLES else ""
        cause = (group[0].reason or "no reason is known").partition("\n")[0]
        lines.append(f"  {len(group):>{width},} x {cause}")
        lines.append(f"  {'':{width}}   unit{'s' * (len(group) > 1)} {', '.join(names)}{more}")
    if rest := groups[_SHOWN:]:
        lines.append(f"  and {sum(map(len, rest)):,} with other causes")
    return lines
