"""Counts, durations, sizes, times and commands as text."""

import os
import shlex
from collections.abc import Mapping
from datetime import datetime
from typing import Any

_RUNNING = ("executing", "pendingoutputstaging", "stagingoutput")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tally(counts: Mapping[Any, int]) -> str:
    """Counts by state in words, such as "90 done, 2 failed, 8 running"."""
    groups = dict.fromkeys(("done", "failed", "canceled", "running", "waiting"), 0)
    for state, count in counts.items():
        word = str(state).lower()
        groups["running" if word in _RUNNING else word if word in groups else "waiting"] += count
    return ", ".join(f"{count:,} {word}" for word, count in groups.items() if count) or "no units"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def size(count: float | None) -> str:
    if not count:
        return ""
    power = min(4, max(1, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB"


def local_time(moment: datetime | None) -> str:
    return "" if moment is None else f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def command_text(fields: Mapping[str, Any]) -> str:
    """A unit's work as one line, which a shell would run the same way."""
    variables = "".join(f"{name}={_quoted(value)} " for name, value in (fields.get("environment") or {}).items())
    if fields.get("command"):
        return variables + (f"bash -c {_quoted(fields['command'])}" if variables else str(fields["command"]))
    words = [fields.get("executable") or fields.get("kernel"), *(fields.get("arguments") or ())]
    return variables + " ".join(_quoted(str(word)) for word in words) if words[0] else ""


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    safe = [chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word)]
    return f"$'{''.join(safe)}'"
