"""Reads CSV, TSV and JSON Lines. Every value stays the text that was typed."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pilot import BadParameter
from pilot.cli.output.formats import counted

from .values import Row, Source

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 100  # The header is looked for among this many lines.
_JSON_START = re.compile(r'(?:\s*(?:#|//).*\n)*+\s*(?:\[\s*)?\{\s*["}]')
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_TOTAL = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
# Python writes NaN and Infinity into JSON, which has no such words. They pass through the parser as marked strings.
_STRING_OR_NONFINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|(NaN|-?Infinity)')
_MARKED_NONFINITE = re.compile(r'"\\u0000(NaN|-?Infinity)"')


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


class _Record(NamedTuple):
    """The cells of a row that starts on `line`. The next row starts at the offset `end`."""

    line: int
    cells: list[str]
    end: int
    starts_quoted: bool = False

    @property
    def names(self) -> list[str]:
        """The cells as a header: without the spaces around them, and without empty ones at the end."""
        return list(itertools.dropwhile(lambda name: not name, map(str.strip, reversed(self.cells))))[::-1]

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))


@functools.lru_cache(maxsize=1 << 12)
def column_key(name: str) -> str:
    """A column's name with case and spacing normalised."""
    if not name.isascii():
        name = "".join(each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    return re.sub(r"[\s_]+", "_", name.lstrip("# ").strip().casefold())


def columns_named(name: str, columns: Collection[str]) -> list[str]:
    """The columns that `name` stands for. An exact match wins, so that `n` and `N` can be two columns."""
    key = column_key(name)
    return [each for each in columns if each == name] or [each for each in columns if key and column_key(each) == key]


def read_table(
    source: Source, wanted: Collection[str], encoding: str | None = None, header_line: int | None = None
) -> Table:
    """Read a table. The command's `wanted` column names help to find the header and the delimiter."""
    text = source.text(encoding)
    if not text.strip():
        raise BadParameter(f"{source.label} is empty.")
    if source.label.lower().endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match(text):
        return _read_json(source, text, wanted)
    return _Delimited(source, text.removesuffix("\n") + "\n", wanted, header_line).table()


class _Delimited:
    """A CSV or TSV file. The `csv` module is not used, since it cannot say which cells were quoted."""

    def __init__(self, source: Source, text: str, wanted: Collection[str], header_line: int | None) -> None:
        self._source, self._text, self._wanted, self._header_line = source, text, wanted, header_line
        self._keys = set(map(column_key, wanted))

    def table(self) -> Table:
        header, delimiter = self._find_header()
        names = header.names
        columns = list(filter(None, names))
        for name in self._wanted:
            if len(twins := columns_named(name, columns)) > 1:
                raise self._source.refusal(
                    header.line, f"{len(twins)} columns are called {name!r}. Rename all but one."
                )
        if not (used := self._named_in(header)):
            # This line may not be a header. An error about the unknown column helps more than one about the rows.
            return Table(columns, [])
        records = list(self._records_after(header, delimiter))
        # R quotes the header and the row names, and gives the column of row names no heading.
        has_row_names = header.starts_quoted and any(each.cells[-1] for each in records if len(each.cells) > len(names))
        if has_row_names and all(each.starts_quoted and len(each.cells) == len(names) + 1 for each in records):
            records = [each._replace(cells=each.cells[1:]) for each in records]
        # A title can look like a header, but it reads as a sentence. Below a real header, a row with a number is data.
        may_be_title = any(len(name.split()) > 2 for name in names)
        rows = []
        for record in records:
            if len(names) > 1 and self._named_in(record) >= used:
                if (reordered := _repeated_header(record.names, names)) is not None:
                    names = reordered
                    continue
                if self._header_line is None and (may_be_title or not record.has_number):
                    raise self._two_headers(header, record)
            if len(record.cells) < len(names) or any(record.cells[len(names) :]):
                raise self._wrong_width(record, len(names), header.line, delimiter)
            rows.append(Row(record.line, {name: cell for name, cell in zip(names, record.cells, strict=False) if name}))
        if len(columns) > 1 and len(rows) > 2:
            self._note_odd_rows(rows)
        return Table(columns, rows)

    def _note_odd_rows(self, rows: list[Row]) -> None:
        """Point out a row of units or of totals. Either may be data, so it stays."""
        first, *middle, last = rows
        remedy = "It runs like any other row, so remove it if it is one."
        numeric = [name for name in first.values if all(_NUMBER.fullmatch(row.values[name]) for row in middle)]
        if any(first.values[name] for name in numeric) and not any(map(_NUMBER.fullmatch, first.values.values())):
            self._source.note(first.line, f"this looks like a row of units, or a second header. {remedy}")
        if _TOTAL.fullmatch(next(filter(None, last.values.values()), "")):
            self._source.note(last.line, f"this looks like a row of totals. {remedy}")

    def _find_header(self) -> tuple[_Record, str]:
        """The header and the delimiter. The line with the most wanted names wins, then the widest, then the first."""
        lines = enumerate(re.finditer(r".*\n", self._text), 1)
        filled = ((number, line.start()) for number, line in lines if line[0].strip())
        if self._header_line is None:
            starts = list(itertools.islice(filled, _HEADER_WITHIN))
        elif not (starts := [each for each in filled if each[0] == self._header_line]):
            raise self._source.refusal(self._header_line, "--header names this line, but it is blank or past the end.")
        # A header of one column has no delimiter, so the file's name decides.
        delimiters = "\t" * self._source.label.lower().endswith((".tsv", ".tab")) + _DELIMITERS
        candidates = [
            (record, delimiter)
            for line, start in starts
            for delimiter in delimiters
            if (record := self._record(line, start, delimiter))
        ]
        if not candidates:
            raise self._open_quote(starts[0][0])
        header, delimiter = max(candidates, key=lambda each: (len(self._named_in(each[0])), len(each[0].names)))
        if (used := self._named_in(header)) and header.has_number:  # It may be a row that is wider than its header.
            for other, _ in candidates:
                if other.line < header.line and len(other.names) > 1 and self._named_in(other) == used:
                    raise self._two_headers(other, header)
        return header, delimiter

    def _named_in(self, record: _Record) -> set[str]:
        return self._keys.intersection(column_key(cell[:200]) for cell in record.cells)

    def _records_after(self, record: _Record, delimiter: str) -> Iterator[_Record]:
        """The rows that are not blank."""
        while record.end < len(self._text):
            line = record.line + 1 + sum(cell.count("\n") for cell in record.cells)
            if (following := self._record(line, record.end, delimiter)) is None:
                raise self._open_quote(line)
            record = following
            if any(record.cells):
                yield record

    def _record(self, line: int, start: int, delimiter: str) -> _Record | None:
        """The row at this offset, or None if a quote is not closed. Only quotes keep the spaces around a value."""
        end = self._text.index("\n", start)
        if '"' not in (typed := self._text[start:end]):
            return _Record(line, [cell.strip() for cell in typed.split(delimiter)], end + 1)
        cells, position = [], start
        while cell := _cell_pattern(delimiter).match(self._text, position):
            cells.append(cell["bare"].strip() if cell["quoted"] is None else cell["quoted"].replace('""', '"'))
            position = cell.end()
            if cell[0].endswith("\n"):
                return _Record(line, cells, position, typed.startswith('"'))
        return None

    def _open_quote(self, line: int) -> BadParameter:
        advice = 'Close it just before the next delimiter, and write "" for a quote inside a value.'
        return self._source.refusal(line, f"a quoted value does not end properly. {advice}")

    def _two_headers(self, first: _Record, second: _Record) -> BadParameter:
        one, other = (f"line {each.line} ({', '.join(each.names)[:60]!r})" for each in (first, second))
        advice = f"Say which with --header {first.line} or --header {second.line}, or remove the other."
        return BadParameter(f"{self._source.label}: both {one} and {other} could be the header. {advice}")

    def _wrong_width(self, record: _Record, width: int, header_line: int, delimiter: str) -> BadParameter:
        advice = (
            f"Put quotes around a value that holds {delimiter!r}, or give each column a name."
            if len(record.cells) > width
            else "Fill in the row, or remove it if it is a note or a total."
        )
        found = counted(len(record.cells), "value")
        return self._source.refusal(
            record.line, f"it has {found}, and the header on line {header_line} has {width}. {advice}"
        )


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """Matches a cell and what ends it. Many TSV files quote nothing, so there a quote may be part of a value."""
    ends = re.escape(delimiter) + r"\n"
    spaces = rf"[^\S{ends}]*+"
    unquoted = "" if delimiter == "\t" else '(?!")'
    return re.compile(rf'{spaces}(?:"(?P<quoted>(?:[^"]++|"")*+)"{spaces}|{unquoted}(?P<bare>[^{ends}]*+))[{ends}]')


def _repeated_header(cells: list[str], names: list[str]) -> list[str] | None:
    """The header's names in the order of these cells, if they repeat it, as happens in files that were joined."""
    if sorted(map(column_key, cells)) != sorted(map(column_key, names)):
        return None
    reordered = [next(iter(columns_named(cell, names)), "") for cell in cells]
    return reordered if sorted(reordered) == sorted(names) else None


def _read_json(source: Source, text: str, wanted: Collection[str]) -> Table:
    import msgspec  # It is slow to import, and only JSON input needs it.

    rows, names = [], dict[str, str]()  # `names` maps each key, as a row spells it, to its column.
    number, whole = 1, text
    if "NaN" in text or "Infinity" in text:
        whole = "\n".join(_STRING_OR_NONFINITE.sub(_marked, line) for line in text.split("\n"))
    try:
        if is_array := whole.lstrip().startswith("["):
            objects = list(enumerate(msgspec.json.decode(whole, type=list[dict[str, msgspec.Raw]]), 1))
        else:
            objects = []
            for number, line in enumerate(whole.split("\n"), 1):
                if line.strip() and not line.lstrip().startswith(("#", "//")):
                    objects.append((number, msgspec.json.decode(line.strip(), type=dict[str, msgspec.Raw])))
        for number, found in objects:
            for key in found:
                if key not in names:
                    alike = columns_named(key.strip(), [each for each in set(names.values()) if each not in found])
                    names[key] = alike[0] if alike else key.strip()
            rows.append(Row(number, {names[key]: _as_typed(bytes(value)) for key, value in found.items()}))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if is_array:
            raise BadParameter(f"{source.label} is not a JSON array of objects: {error}.") from None
        raise source.refusal(number, f'{error}. Each line must be one JSON object, such as {{"n": 1}}.') from None
    columns = list(dict.fromkeys(names.values()))
    needed = {column for name in wanted for column in columns_named(name, columns)}
    for row in rows:
        where = f"{source.label}, {'object' if is_array else 'line'} {row.line}"
        if missing := needed - row.values.keys():
            raise BadParameter(f"{where}: it has no {min(missing)!r}. Add that, or remove the row.")
        if broken := [column for column in needed if "\0" in row.values[column]]:
            raise BadParameter(f"{where}: {min(broken)!r} holds a NUL, which no program can take. Remove it.")
    return Table(columns, rows)


def _marked(token: re.Match[str]) -> str:
    return f'"\\u0000{token[1]}"' if token[1] else token[0]


def _as_typed(value: bytes) -> str:
    """A JSON value's text as it stands in the file, except that a string loses its quotes and null is empty."""
    import msgspec

    text = _MARKED_NONFINITE.sub(r"\1", value.decode())
    return msgspec.json.decode(text, type=str) if text.startswith('"') else "" if text == "null" else text
