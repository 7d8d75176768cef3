"""Validators for description fields. Each checks what the user gave, and converts it to what the field holds."""

import json
import numbers
import os
import shlex
import signal
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from pilot.values.paths import DeclaredPath

from .directives import parse_directives
from .quantities import as_float, parse_duration, parse_size

MOST_METADATA_BYTES = 256 << 10
MOST_METADATA_DEPTH = 32
MOST_NAME_LENGTH = 1000
MOST_DEPENDENCIES = 200_000
MOST_ITEMS = 1_000_000
MOST_SECONDS = 10**9


def _text(value: object) -> str:
    if isinstance(value, str):
        text = str.__str__(value)  # `str` would give "Mode.FAST" for a member of `class Mode(str, Enum)`.
    elif isinstance(value, bytes | os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, numbers.Number | Decimal):
        text = str(value)
    else:
        raise ValueError(f"expected text, a number or a path, not a {type(value).__name__}")
    if "\0" in text:
        raise ValueError("it holds a NUL character, which no program can be given")
    if not text.isascii():
        os.fsencode(text)  # This raises a ValueError for a lone surrogate.
    return text


def _non_empty_text(value: object) -> str:
    if not (text := _text(value)).strip():
        raise ValueError("it is empty")
    return text


def _argument(value: object) -> str | DeclaredPath:
    text = _text(value)
    return value if isinstance(value, DeclaredPath) else text


def _file_name(value: object) -> str | DeclaredPath:
    text = _non_empty_text(value)
    return value if isinstance(value, DeclaredPath) else text


def _path(value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError(f"expected a path, not a {type(value).__name__}")
    return _non_empty_text(value)


def _image(value: object) -> str:
    if "://" in (path := _path(value)):
        raise ValueError("each unit would download it. Fetch it once with `apptainer pull`, and give that file's path")
    return path


def _label(value: object) -> str:
    # A label is never passed to a program, so the locale need not be able to encode it.
    text = str.__str__(value) if isinstance(value, str) and "\0" not in value else _text(value)
    if len(text) > MOST_NAME_LENGTH:
        raise ValueError(f"it is longer than {MOST_NAME_LENGTH} characters")
    return text.encode(errors="backslashreplace").decode()


def _items(value: object, most: int = MOST_ITEMS, advice: str = "pass them in a file") -> list[Any]:
    if isinstance(value, Mapping):
        raise ValueError("expected a list, not a dict")
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    if len(items := list(islice(value, most + 1))) > most:
        raise ValueError(f"it can have {most:,} items; {advice}")
    return items


def _uid(value: object) -> str:
    if not isinstance(uid := getattr(value, "uid", value), str):
        raise ValueError(f"expected a handle or its uid, not a {type(value).__name__}")
    return _label(uid)


def _environment(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a dict of names and values")
    variables = {_non_empty_text(name): _text(each) for name, each in value.items()}
    if wrong := [name for name in variables if "=" in name]:
        raise ValueError(f"the name {wrong[0]!r} holds '='")
    return variables


def _uids(value: object) -> list[str]:
    return [_uid(each) for each in _items(value, MOST_DEPENDENCIES, "gather the dependencies in stages")]


def _metadata(value: object) -> Any:
    level, depth = [value], 0
    while level := list(islice(_children(level), MOST_METADATA_BYTES + 1)):
        if (depth := depth + 1) > MOST_METADATA_DEPTH or len(level) > MOST_METADATA_BYTES:
            raise ValueError(f"it can be nested {MOST_METADATA_DEPTH} deep, and take {MOST_METADATA_BYTES >> 10} KiB")
    try:
        text = json.dumps(value, default=_json_value)
    except TypeError as error:
        raise ValueError(f"it must be JSON: {error}") from None
    if len(text) > MOST_METADATA_BYTES:
        raise ValueError(
            f"it takes {len(text) >> 10} KiB as JSON, above {MOST_METADATA_BYTES >> 10}; put data in a file"
        )
    return json.loads(text)


def _children(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from value.values() if isinstance(value, dict) else value


def _json_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return as_float(value) if isinstance(value, numbers.Real) else value


def _int_if_whole(value: float) -> float:
    return int(value) if value == int(value) else value


def _signal(value: object) -> int:
    name = f"SIG{value.upper().removeprefix('SIG')}" if isinstance(value, str) and not value.isdigit() else None
    try:
        found = signal.Signals[name] if name else signal.Signals(int(value))  # type: ignore[call-overload]
    except (KeyError, TypeError, ValueError):
        raise ValueError("expected a signal, such as 'USR1' or signal.SIGTERM") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError("no program can handle that signal")
    return found


def _devices(value: object) -> int | list[str]:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError("expected a number of GPUs, or a list of their ids")
    ids = [_non_empty_text(each) for each in _items(value, 1024, "list one node's devices")]
    if len(set(ids)) < len(ids) or any("," in each for each in ids):
        raise ValueError("list each device id once, as an item of its own; to share a device, set slots_per_gpu")
    return ids


def _batch_options(value: object) -> list[str]:
    if isinstance(value, Mapping):
        given = {_non_empty_text(name): each for name, each in value.items()}
        flags = {name if name.startswith("-") else f"--{name.replace('_', '-')}": each for name, each in given.items()}
        return [
            flag if each is True else f"{flag}{'=' * flag.startswith('--')}{_text(each)}"
            for flag, each in flags.items()
            if each is not False and each is not None
        ]
    return shlex.split(value) if isinstance(value, str) else [_text(each) for each in _items(value)]


def _seconds(value: object, bare: float = 1) -> float:
    if (seconds := parse_duration(value, bare)) > MOST_SECONDS:
        raise ValueError(f"it is longer than {MOST_SECONDS:,} s; leave it unset instead")
    return seconds


def _time_limit(value: object, bare: float = 1) -> float:
    if (seconds := _seconds(value, bare)) <= 0:
        raise ValueError("it must be more than zero")
    return seconds


NonEmptyText = Annotated[str, PlainValidator(_non_empty_text)]
Label = Annotated[str, PlainValidator(_label)]
Image = Annotated[str, PlainValidator(_image)]
Uid = Annotated[str, PlainValidator(_uid)]
Texts = Annotated[list[str], PlainValidator(lambda value: [_text(each) for each in _items(value)])]
FileName = Annotated[str, PlainValidator(_file_name)]
Arguments = Annotated[list[str], PlainValidator(lambda value: [_argument(each) for each in _items(value)])]
Paths = Annotated[list[str], PlainValidator(lambda value: [_path(each) for each in _items(value)])]
Labels = Annotated[list[str], PlainValidator(lambda value: [_label(each) for each in _items(value)])]
Uids = Annotated[list[str], PlainValidator(_uids)]
Environment = Annotated[dict[str, str], PlainValidator(_environment)]
Metadata = Annotated[Any, PlainValidator(_metadata)]
Directives = Annotated[list[dict[str, Any]], PlainValidator(parse_directives)]
Duration = Annotated[float, PlainValidator(lambda value: _seconds(value))]
TimeLimit = Annotated[float, PlainValidator(lambda value: _time_limit(value))]
Minutes = Annotated[float, PlainValidator(lambda value: _int_if_whole(_time_limit(value, 60) / 60))]
Size = Annotated[int, PlainValidator(parse_size)]
Amount = Annotated[
    float, Field(ge=0, le=1e9, allow_inf_nan=False), BeforeValidator(_number), AfterValidator(_int_if_whole)
]
Factor = Annotated[float, Field(ge=1, le=1e6, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_number)]
Positive = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_number)]
Priority = Annotated[int, Field(ge=-(10**9), le=10**9), BeforeValidator(_number)]
Signal = Annotated[int, PlainValidator(_signal)]
Devices = Annotated[int | list[str] | None, PlainValidator(_devices)]
BatchOptions = Annotated[list[str], PlainValidator(_batch_options)]
