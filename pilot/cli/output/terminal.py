"""Prints to a terminal without letting users' text control it."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TextIO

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
_MIN_WIDTH = 12


def plain(value: object) -> str:
    """The value as one line of text, with control characters escaped."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def sanitised(output: str) -> str:
    """A program's output with every control sequence escaped, except for colours."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], output)
    return text + "\x1b[0m" * ("\x1b" in text)


def write_output(stream: TextIO, data: bytes) -> None:
    """Write a program's output: unchanged to a file or pipe, and sanitised to a terminal."""
    if stream.isatty():
        data = sanitised(data.decode(errors="surrogateescape")).encode()
    stream.flush()
    stream.buffer.write(data)
    stream.buffer.flush()


def discard_stdout() -> None:
    """Call this after a broken pipe, or Python's flush at exit would fail too and print a complaint."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: str) -> None:
    """Tell the user something on stderr, so that stdout holds only data."""
    print("\n".join(map(plain, message.split("\n"))), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=json_value))


def json_value(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print a line for each row. Empty columns are left out, and on a terminal the widest are cut to fit.

    Rich's tables are not used: they take a millisecond a row, and these tables can have 100,000 rows.
    """
    cells = [[plain(cell) for cell in row] for row in rows]
    kept = [index for index, column in enumerate(zip(*cells, strict=True)) if any(column)]
    cells = [[row[index] for index in kept] for row in ([list(header)] if header and cells else []) + cells]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if on_terminal := sys.stdout.isatty():
        available = shutil.get_terminal_size().columns - len(indent) - len(_GAP) * (len(widths) - 1)
        # The first column is what the user types next, so it stays whole.
        while sum(widths) > available and (widest := max(widths[1:], default=0)) > _MIN_WIDTH:
            widths[widths.index(widest, 1)] -= max(1, (widest - available) // 2)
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


def print_heading(title: str, shown: int = 0, total: int = 0) -> None:
    print("\n" + styled(plain(title), bold=True) + (f" ({shown:,} of {total:,})" if total > shown else ""))


def styled(text: str, bold: bool = False) -> str:
    """The text in bold if asked, and coloured if it names a state. It stays plain unless stdout is a terminal."""
    colour = _COLOURS.get(text.strip().lower())
    if not (bold or colour) or not sys.stdout.isatty() or "NO_COLOR" in os.environ:
        return text
    return typer.style(text, fg=colour, bold=bold or None)


def _fit(cell: str, width: int) -> str:
    return set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"
