"""Durations and sizes, as people write them."""

import math
import numbers
import re
from datetime import timedelta

from pilot.model.errors import BadParameter
from pilot.model.phrases import TIMEDELTA, Phrased, argument_at_fault

_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MEBIBYTE = 1 << 20
_MOST_LENGTH = 100


def as_float(value: numbers.Real) -> float:
    """The number as a float. Raises ValueError if it is too large for one."""
    try:
        return float(value)
    except OverflowError:
        raise ValueError("it is too large") from None


def parse_duration(value: object, bare: float = 1) -> float:
    """A duration in seconds. A number without a unit is multiplied by `bare`. Raises ValueError."""
    found = None
    if isinstance(value, timedelta):
        found = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        found = as_float(value) * bare
    elif isinstance(value, str) and len(value) <= _MOST_LENGTH:
        text = value.strip().lower()
        parts = re.findall(rf"{_NUMBER}\s*([a-z]+)\s*", text)
        if re.fullmatch(_NUMBER, text):
            found = float(text) * bare
        elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
            found = sum(int(part or 0) * size for part, size in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
        elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text) and all(unit in _SECONDS for _, unit in parts):
            found = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if found is None or not 0 <= found < math.inf:
        plain = "minutes" if bare == 60 else "seconds"
        raise ValueError(f"expected a duration: {plain},{TIMEDELTA} or text such as '90s', '2h' or '01:30:00'")
    return float(found)


def timeout_seconds(timeout: object) -> float | None:
    """A wait's `timeout` argument in seconds, or None for no limit. Raises BadParameter."""
    if timeout is None or timeout == math.inf:
        return None
    try:
        return parse_duration(timeout)
    except ValueError as error:
        raise BadParameter(Phrased(argument_at_fault("timeout", "="), f"{timeout!r}: {error}.")) from None


def parse_size(value: object) -> int:
    """A size in bytes. K, M, G and T are powers of 1024. Raises ValueError."""
    size, bare = -1.0, True
    if isinstance(value, str) and len(value) <= _MOST_LENGTH:
        if match := re.fullmatch(rf"{_NUMBER}\s*(([kmgtp])(?:i?b|i)?|b)?", value.strip().lower()):
            size, bare = float(match[1]) * 1024 ** " kmgtp".index(match[3] or " "), not match[2]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = as_float(value)
    if not 0 <= size < 1 << 62:
        raise ValueError("expected a size: bytes, or text such as '512M' or '4G'")
    if bare and 0 < size < _MEBIBYTE:
        raise ValueError(f"a bare number counts bytes, so this is probably too small; write '{size:g}M' or '{size:g}G'")
    return int(size)
