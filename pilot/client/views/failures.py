"""Failed units, grouped by cause."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# Quotations, paths and numbers differ between units that fail for the same cause.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\S*[/\d]\S*|\w+\.\w+""")


class Failure(NamedTuple):
    """A failed unit's `uid`, `name` and `reason`."""

    uid: str
    name: str | None
    reason: str | None

    @property
    def cause(self) -> str:
        """The first line of the reason."""
        return (self.reason or "").partition("\n")[0]


def group_failures(failures: Iterable[Failure], exact: bool = False) -> list[list[Failure]]:
    """Group failures by cause, the largest group first. Each group keeps the order in which they were given.

    Messages that differ only in a path, a number, a quotation or the unit's name count as one cause, unless `exact`.
    """
    groups: dict[Hashable, list[Failure]] = {}
    for failure in failures:
        groups.setdefault(failure.cause if exact else _general_cause(failure), []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def _general_cause(failure: Failure) -> tuple[str, str]:
    """How the unit ended, and its message without the details that differ from unit to unit."""
    ending, _, message = failure.cause.partition(": ")
    if failure.name and failure.name in message:
        message = re.sub(rf"(?<!\w){re.escape(failure.name)}(?!\w)", "0", message)
    return re.sub(r"\b(?:pilot|unit)\.\S+", "", ending), _PARTICULARS.sub("_", message)
