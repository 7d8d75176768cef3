"""Reads CSV, TSV and JSON Lines. Every value stays the text that was typed."""

import csv
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pilot import BadParameter

from .values import Row, Source

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 100  # The header is looked for among this many lines.
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


def column_key(name: str) -> str:
    """A column's name with case and spacing normalised."""
    plain = "".join(each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    return re.sub(r"[\s_]+", "_", plain.lstrip("# ").strip().casefold())


def columns_named(name: str, columns: Collection[str]) -> list[str]:
    """The columns that `name` stands for. An exact match wins, so that `n` and `N` can be two columns."""
    key = column_key(name)
    return [each for each in columns if each == name] or [each for each in columns if key and column_key(each) == key]


def read_table(source: Source, wanted: Collection[str], encoding: str | None = None) -> Table:
    """Read a table. The command's `wanted` column names help to find the header and the delimiter."""
    lines = source.lines(encoding)
    if not any(line.strip() for line in lines):
        raise BadParameter(f"{source.label} is empty.")
    if source.label.lower().endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match("".join(lines[:20])):
        return _read_json(source, lines, wanted)
    return _read_delimited(source, lines, wanted)


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The header's index and delimiter. The line with the most wanted names wins, then the one with most cells."""
    keys = set(map(column_key, wanted))

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        index, delimiter = candidate
        cells = next(csv.reader([lines[index].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
        names = [key for cell in cells if (key := column_key(cell[:200]))]
        return len(keys.intersection(names)), len(names)

    filled = [index for index, line in enumerate(lines) if line.strip()][:_HEADER_WITHIN]
    return max(((index, delimiter) for index in filled for delimiter in _DELIMITERS), key=merit)


def _read_delimited(source: Source, lines: list[str], wanted: Collection[str]) -> Table:
    csv.field_size_limit(sys.maxsize)
    start, delimiter = _find_header(lines, wanted)
    records = iter(_records(source, lines, start, delimiter))
    header = [cell.strip() for cell in next(records, (0, list[str]()))[1]]
    while header and not header[-1]:
        header.pop()
    columns = list(filter(None, header))
    for name in wanted:
        if len(twins := columns_named(name, columns)) > 1:
            raise source.refusal(start + 1, f"{len(twins)} columns are called {name!r}. Rename all but one.")
    rows: list[Row] = []
    if not any(columns_named(name, columns) for name in wanted):
        # This line may not be a header. An error about the unknown column helps more than one about the rows.
        return Table(columns, rows)
    for line, cells in records:
        if len(cells) < len(header) or any(cells[len(header) :]):
            advice = (
                f"Put quotes around a value that holds {delimiter!r}."
                if len(cells) > len(header)
                else "Fill in the row, or remove it if it is a note or a total."
            )
            found = f"{len(cells)} value{'s' * (len(cells) != 1)}"
            raise source.refusal(
                line, f"it has {found}, and the header on line {start + 1} has {len(header)}. {advice}"
            )
        if len(header) == 1 or cells[: len(header)] != header:  # Concatenated files repeat their header.
            rows.append(Row(line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return Table(columns, rows)


def _records(source: Source, lines: list[str], start: int, delimiter: str) -> Iterable[tuple[int, list[str]]]:
    """The rows that are not blank, each with its first line. Only quotes keep the spaces around a value."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    first = start
    try:
        for cells in reader:
            typed = "".join(lines[first : start + reader.line_num])
            cells = [cell if '"{}"'.format(cell.replace('"', '""')) in typed else cell.strip() for cell in cells]
            if any(cells):
                yield first + 1, [cell.replace("\r\n", "\n") for cell in cells]
            first = start + reader.line_num
    except csv.Error:
        advice = 'Close it just before the next delimiter, and write "" for a quote inside a value.'
        raise source.refusal(first + 1, f"a quoted value does not end properly. {advice}") from None


def _read_json(source: Source, lines: list[str], wanted: Collection[str]) -> Table:
    import msgspec  # It is slow to import, and only JSON input needs it.

    rows, names = [], dict[str, str]()  # `names` maps each key, as a row spells it, to its column.
    number, whole = 1, "".join(lines)
    try:
        if is_array := whole.lstrip().startswith("["):
            objects = list(enumerate(msgspec.json.decode(whole, type=list[dict[str, msgspec.Raw]]), 1))
        else:
            objects = []
            for number, line in enumerate(lines, 1):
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
        if missing := needed - row.values.keys():
            where = f"{source.label}, {'object' if is_array else 'line'} {row.line}"
            raise BadParameter(f"{where}: it has no {min(missing)!r}. Add that, or remove the row.")
    return Table(columns, rows)


def _as_typed(value: bytes) -> str:
    """A JSON value's text as it stands in the file, except that a string loses its quotes and null is empty."""
    import msgspec

    text = value.decode()
    return msgspec.json.decode(text, type=str) if text.startswith('"') else "" if text == "null" else text
