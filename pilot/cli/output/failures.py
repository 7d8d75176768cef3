"""The summary of failed units."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pilot import Failure

_SHOWN, _EXAMPLES = 8, 3


def unit_title(uid: str, name: str | None) -> str:
    """A unit of a standing queue is known by its number, since its name is often just `python`."""
    return f"{uid} ({name})" if name and uid.isdecimal() else name or uid


def failure_summary(groups: list[list["Failure"]]) -> list[str]:
    """Two lines for each of the largest groups: its cause, and some of its units."""
    lines = []
    width = len(f"{len(groups[0]):,}") if groups else 0
    for group in groups[:_SHOWN]:
        names = [unit_title(each.uid, each.name)[:60] for each in group[:_EXAMPLES]]
        more = f" and {len(group) - _EXAMPLES:,} more" if len(group) > _EXAMPLES else ""
        cause = group[0].cause if group[0].reason else "no reason is known"
        lines.append(f"  {len(group):>{width},} x {cause}")
        lines.append(f"  {'':{width}}   unit{'s' * (len(group) > 1)} {', '.join(names)}{more}")
    if rest := groups[_SHOWN:]:
        lines.append(f"  and {sum(map(len, rest)):,} with other causes")
    return lines
