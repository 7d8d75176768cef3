"""Failed units, grouped by cause."""

import hashlib
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# Quotations, paths and numbers differ between units that fail for the same cause.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\S*[/\d]\S*|\w+\.\w+""")
_LONE_NUL = re.compile(r"(?<!\w)\0(?!\w)")
_COLOUR_CODES = re.compile(r"\x1b(?:\[[0-9;:]*[mK]|\(B)")  # Compilers and `tput` add the K and the (B.


class Failure(NamedTuple):
    """A failed unit's `uid`, `name` and `reason`."""

    uid: str
    name: str | None
    reason: str | None

    @property
    def cause(self) -> str:
        """The first line of the reason, without colour codes."""
        return _COLOUR_CODES.sub("", (self.reason or "").partition("\n")[0])

    @property
    def cause_id(self) -> str:
        """A short text that is the same for all failures that `group_failures` puts into one group."""
        return hashlib.blake2b(ascii(_general_cause(self)).encode(), digest_size=6).hexdigest()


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
        # A pattern for each name would have to be compiled for each unit, so a NUL stands in for the name.
        message = _LONE_NUL.sub("0", message.replace(failure.name, "\0")).replace("\0", failure.name)
    return re.sub(r"\b(?:pilot|unit)\.\S+", "", ending), _PARTICULARS.sub("_", message)
