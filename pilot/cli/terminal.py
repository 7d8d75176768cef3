"""How things look on a terminal, where users' text must stay text."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import IntEnum
from typing import Any, TextIO

import typer
from rich.cells import cell_len, set_cell_size

_COLOURS = {
    **dict.fromkeys(("done", "ok"), "green"),
    **dict.fromkeys(("failed", "problem"), "red"),
    **dict.fromkeys(("canceled", "stopped"), "yellow"),
    **dict.fromkeys(("executing", "active", "running"), "cyan"),
}
_CONTROLS = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f\udc80-\udcff]")
_GAP = "  "
_LEAST_WIDTH = 12


class Exit(IntEnum):
    OK = 0
    FAILED = 1  # a unit failed or was cancelled
    REFUSED = 2  # bad input; nothing was changed
    STUCK = 3  # the store cannot be used, or no pilot can run what is left
    TIMEOUT = 124
    INTERRUPTED = 130


def plain(value: object) -> str:
    """On one line, with whatever a terminal would act on spelled out."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def tamed(output: str) -> str:
    """A program's output with its colours, and no other way to steer the terminal."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], output)
    return text + "\x1b[0m" * ("\x1b" in text)


def write_output(stream: TextIO, data: bytes) -> None:
    """Byte for byte into a file or pipe."""
    if stream.isatty():
        data = tamed(data.decode(errors="surrogateescape")).encode()
    stream.flush()
    stream.buffer.write(data)
    stream.buffer.flush()


def say(message: str) -> None:
    """Tell the user something on stderr, so that stdout holds only data."""
    print("\n".join(map(plain, message.split("\n"))), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=json_value))


def json_value(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """One line a row. Columns with no value are left out, and on a terminal the widest are cut to fit.

    Rich's tables take a millisecond a row, and these can have 100,000.
    """
    cells = [[plain(cell) for cell in row] for row in rows]
    kept = [index for index, column in enumerate(zip(*cells, strict=True)) if any(column)]
    cells = [[row[index] for index in kept] for row in ([list(header)] if header and cells else []) + cells]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if on_terminal := sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - len(indent) - len(_GAP) * (len(widths) - 1)
        # The first column is what the user types next, so it stays whole.
        while sum(widths) > room and (widest := max(widths[1:], default=0)) > _LEAST_WIDTH:
            widths[widths.index(widest, 1)] -= max(1, (widest - room) // 2)
    for number, row in enumerate(cells):
        fitted = [_fit(cell, width) for cell, width in zip(row, widths, strict=True)]
        fitted[-1:] = [each.rstrip() for each in fitted[-1:]]
        if on_terminal:
            fitted = [styled(cell, bold=bool(header) and not number) for cell in fitted]
        print((indent + _GAP.join(fitted)).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, ""):
            print(styled(name.ljust(width), bold=True) + _GAP + styled(plain(value)))


def styled(text: str, bold: bool = False) -> str:
    """In bold, or in its colour if it is a state."""
    colour = _COLOURS.get(text.strip().lower())
    if not (bold or colour) or not sys.stdout.isatty() or "NO_COLOR" in os.environ:
        return text
    return typer.style(text, fg=colour, bold=bold or None)


def _fit(cell: str, width: int) -> str:
    return set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tally(counts: Mapping[Any, int]) -> str:
    """Such as "90 done, 2 failed, 8 running"."""
    groups = dict.fromkeys(("done", "failed", "canceled", "running", "waiting"), 0)
    for state, count in counts.items():
        word = str(state).lower()
        groups["running" if word == "executing" else word if word in groups else "waiting"] += count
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
