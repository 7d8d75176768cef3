"""What a check has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "absent", "problem"]
    detail: str
    mend: str | None = None
