"""Reads the values of a sweep from ranges, lists and text files."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from pilot import BadParameter
from pilot.cli.output.terminal import say
from pilot.frontend import decode_text

MAX_VALUES = 5_000_000  # The command and the service need up to 1.5 GB for each million.
_MAX_LINE_BYTES = 4 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it, or pipe it in through zcat and give - as the file",
    b"{\\rtf": "rich text. Save it as plain text",
}


class Row(NamedTuple):
    """One unit's values by column. A list or range has only one column, whose name is empty."""

    line: int
    values: dict[str, str]


class Source(NamedTuple):
    """An input file's bytes, and what error messages call it."""

    label: str
    data: bytes

    @classmethod
    def read(cls, path: str, ends: bytes = b"\r\n") -> "Source":
        """Read a file, or standard input for "-". Any of the bytes in `ends` ends a line."""
        label, blocks, line = "standard input" if path == "-" else path, list[bytes](), b""
        rest_of_line = re.compile(b"[^%s]*" % re.escape(ends))
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                # A block is no longer than the limit, so only a line that spans blocks can exceed it.
                while block := file.read(_MAX_LINE_BYTES):
                    if len(line) + len(next(rest_of_line.finditer(block))[0]) > _MAX_LINE_BYTES:
                        limit = f"it is longer than {_MAX_LINE_BYTES >> 20} MiB, the limit for a line"
                        number = 1 + max(sum(each.count(end) for each in blocks) for end in ends)
                        raise cls(label, b"").refusal(number, f"{limit}. Put each value or row on a line of its own.")
                    blocks.append(block)
                    line = block[max(map(block.rfind, ends)) + 1 :]
        except OSError as error:
            raise BadParameter(f"{path} cannot be read: {error.strerror}.") from None
        return cls(label, b"".join(blocks))

    def refusal(self, line: int, why: str) -> BadParameter:
        return BadParameter(f"{self.label}, line {line}: {why}")

    def note(self, line: int, doubt: str) -> None:
        say(f"pilot: {self.label}, line {line}: {doubt}")

    def text(self, encoding: str | None = None) -> str:
        """The decoded text, with LF for every line end. If the encoding had to be guessed, stderr says so."""
        for start, what in _NOT_TEXT.items():
            if self.data.startswith(start):
                raise BadParameter(f"{self.label} is {what}.")
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
        try:
            decoded = decode_text(self.data, encoding)
        except LookupError:
            raise BadParameter(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or latin-1.") from None
        except UnicodeError as error:
            line = len((self.data[: getattr(error, "start", 0)] + b"?").splitlines())
            raise self.refusal(line, f"this is not {encoding} text. {advice}") from None
        if decoded is None:
            line = next((number for number, each in enumerate(self.data.splitlines(), 1) if not each.isascii()), 1)
            raise self.refusal(line, f"this is not Unicode, and does not read well as Windows-1252. {advice}")
        text, guess = decoded
        if (position := text.find("\0")) >= 0:
            why = "there is a NUL byte, so this is not text. For `find -print0`, use --null."
            raise self.refusal(text.count("\n", 0, position) + 1, why)
        if re.match(r"```\w*\n", text):
            raise self.refusal(1, "this is a Markdown code fence. Remove it, and the one at the end.")
        if guess:
            sample = re.search(r"[!-~]{0,20}[^\0-\x7f].{0,20}", text)
            fault = "has no byte-order mark" if guess.startswith("utf") else "is not Unicode"
            shown = f" ({sample[0]!r})" if sample else ""
            say(f"pilot: {self.label} {fault}, and was read as {guess}{shown}. If that is wrong, give --encoding.")
        return text


def for_programs(text: str) -> str:
    """Make text fit for a program's arguments. If the locale cannot encode it, the program gets UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def read_lines(source: Source, encoding: str | None = None) -> Iterator[Row]:
    """The lines that are not blank, without the spaces around them."""
    lines = source.text(encoding).split("\n")  # str.splitlines would also split at form feeds.
    return (Row(number, {"": text}) for number, line in enumerate(lines, 1) if (text := line.strip()))


def read_null_separated(source: Source) -> Iterator[Row]:
    """The values between NUL bytes, unchanged."""
    values = source.data.decode(errors="surrogateescape").split("\0")
    return (Row(number, {"": value}) for number, value in enumerate(values, 1) if value)


def read_commands(source: Source, encoding: str | None = None) -> list[Row]:
    rows = [row for row in read_lines(source, encoding) if not row.values[""].startswith("#")]
    for line, values in rows:
        if (len(values[""]) - len(values[""].rstrip("\\"))) % 2:
            raise source.refusal(line, "it ends with a backslash, but each line runs by itself. Join the lines.")
    if pasted := next((row for row in rows if "\u00a0" in row.values[""]), None):
        source.note(pasted.line, "it has a no-break space, as from a web page. The shell does not split words there.")
    return rows


def read_range(text: str) -> Iterator[Row]:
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
        if len(values) + len(numbers) > MAX_VALUES:
            raise BadParameter(f"--range {text} has more than {MAX_VALUES:,} values. Give each unit several.")
        width = len(first) if re.match(r"-?0\d", first) else 0
        values += (f"{number:0{width}}" for number in numbers)
    return (Row(number, {"": value}) for number, value in enumerate(values, 1))
