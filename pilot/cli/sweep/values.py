"""Reads the values of a sweep from ranges, lists and text files."""

import codecs
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from pilot import BadParameter

_MAX_VALUES = 10_000_000
# A UTF-32 byte order mark can begin with a UTF-16 one, so UTF-32 is tested first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it, or pipe it in through zcat and give - as the file",
    b"{\\rtf": "rich text. Save it as plain text",
}
_LINE = re.compile(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+")  # str.splitlines would also split at form feeds.


class Row(NamedTuple):
    """One unit's values by column. A list or range has only one column, whose name is empty."""

    line: int
    values: dict[str, str]


class Source(NamedTuple):
    """An input file's bytes, and what error messages call it."""

    label: str
    data: bytes

    @classmethod
    def read(cls, path: str) -> "Source":
        try:
            return cls("standard input", sys.stdin.buffer.read()) if path == "-" else cls(path, Path(path).read_bytes())
        except OSError as error:
            raise BadParameter(f"{path} cannot be read: {error.strerror}.") from None

    def refusal(self, line: int, why: str) -> BadParameter:
        return BadParameter(f"{self.label}, line {line}: {why}")

    def lines(self, encoding: str | None = None) -> list[str]:
        """The decoded lines, with their ends."""
        for start, what in _NOT_TEXT.items():
            if self.data.startswith(start):
                raise BadParameter(f"{self.label} is {what}.")
        marked = next((name for name, marks in _MARKS.items() if self.data.startswith(marks)), None)
        encoding = marked or encoding or _unmarked_encoding(self.data)
        try:
            text = self.data.decode(encoding)
        except LookupError:
            raise BadParameter(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or latin-1.") from None
        except UnicodeDecodeError as error:
            line = len(_LINE.findall(self.data[: error.start].decode(encoding, "replace") + "?"))
            advice = "Save it as UTF-8, or name its encoding: --encoding cp1252 suits most files from Windows."
            raise self.refusal(line, f"this is not {encoding.upper()} text. {advice}") from None
        # Concatenated files have byte order marks in the middle, and DOS ended files with Ctrl-Z.
        lines = [line.lstrip("\ufeff") for line in _LINE.findall(text.removesuffix("\x1a"))]
        if "\0" in text:
            line = next(number for number, each in enumerate(lines, 1) if "\0" in each)
            raise self.refusal(line, "there is a NUL byte, so this is not text. For `find -print0`, use --null.")
        return lines


def _unmarked_encoding(data: bytes) -> str:
    even, odd = data[:1000:2].count(0), data[1:1000:2].count(0)
    if abs(even - odd) > len(data[:1000]) / 4 and (b"\n\0" in data or b"\0\n" in data or b"\r\0" in data):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def for_programs(text: str) -> str:
    """Make text fit for a program's arguments. If the locale cannot encode it, the program gets UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def read_lines(source: Source, encoding: str | None = None) -> list[Row]:
    """The lines that are not blank, without the spaces around them."""
    return [Row(number, {"": text}) for number, line in enumerate(source.lines(encoding), 1) if (text := line.strip())]


def read_null_separated(source: Source) -> list[Row]:
    """The values between NUL bytes, unchanged."""
    values = source.data.decode(errors="surrogateescape").split("\0")
    return [Row(number, {"": value}) for number, value in enumerate(values, 1) if value]


def read_commands(source: Source, encoding: str | None = None) -> list[Row]:
    rows = [row for row in read_lines(source, encoding) if not row.values[""].startswith("#")]
    for line, values in rows:
        if (len(values[""]) - len(values[""].rstrip("\\"))) % 2:
            raise source.refusal(line, "it ends with a backslash, but each line runs by itself. Join the lines.")
    return rows


def read_range(text: str) -> list[Row]:
    """The numbers of `1-100`, `0-100:5` or `001-100` (padded with zeros), or of several ranges joined by commas."""
    values: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,18})(?:\s*(?:-|\.\.)\s*(-?\d{1,18})(?::(\d{1,18}))?)?\s*", part, re.ASCII)
        if match is None or int(match[3] or 1) == 0:
            raise BadParameter(f"--range {text!r} is not understood. Write 1-100, 0-100:5, 001-100 or 1,5,10-20.")
        first, last = match[1], match[2] or match[1]
        numbers = range(int(first), int(last) + 1, int(match[3] or 1))
        if not numbers:
            raise BadParameter(f"--range {part.strip()} runs backwards. Write {last}-{first}.")
        if len(values) + len(numbers) > _MAX_VALUES:
            raise BadParameter(f"--range {text} has more than {_MAX_VALUES:,} values. Give each unit several.")
        width = len(first) if re.match(r"-?0\d", first) else 0
        values += (f"{number:0{width}}" for number in numbers)
    return [Row(number, {"": value}) for number, value in enumerate(values, 1)]
