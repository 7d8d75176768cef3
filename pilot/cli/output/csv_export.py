"""Writes rows as CSV that is safe to open in a spreadsheet."""

import csv
import json
import re
from typing import TextIO

from .rows import Row
from .terminal import json_value, plain

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def write_csv(rows: list[Row], file: TextIO) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["uid", "name", "state"]
    show = plain if file.isatty() else str
    writer = csv.writer(file)
    writer.writerow(show(_cell(name)) for name in columns)
    writer.writerows([show(_cell(row.get(name))) for name in columns] for row in rows)


def _cell(value: object) -> str:
    """A cell's text, with an apostrophe before anything that a spreadsheet would run as a formula."""
    text = "" if value is None else json.dumps(value) if isinstance(value, list) else json_value(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    # Where a semicolon is the delimiter, a spreadsheet starts a cell after each one.
    return re.sub(r"([;\t])(?=\s*[=@]|\s*[-+][^\s;]*[(|])", r"\1'", text)
