"""Reads and checks resource configs."""

import copy
import datetime
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pilot.model.errors import BadParameter, DoesNotExist, suggest
from pilot.model.records import Kernel
from pilot.system.text import decode_text

from . import lazy


class Config(NamedTuple):
    """One label of a resource config."""

    table: dict[str, Any]  # The label's table as the user wrote it
    fields: dict[str, Any]  # The checked fields of a pilot's description
    kernels: dict[str, Kernel]
    mpi_launch: tuple[str, ...]
    where: str  # The file and label, for error messages
    written: dict[str, Any] | None = None  # The original, if `table` is translated from RADICAL-Pilot's keys


def read_configs(given: object) -> dict[str, Config]:
    """The configs in a dict or a TOML file, by label."""
    if isinstance(given, Mapping):
        tables, source = given, "The resource config"
    elif isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        tables, source = _read(path), str(path)
    else:
        raise BadParameter(f"A resource config is a dict or the path of a TOML file, not {given!r:.80}.")
    configs = {}
    for key, value in tables.items():
        if not isinstance(key, str) or not isinstance(value, Mapping):
            raise BadParameter(f"{source} has {key!r} outside a label. Put it in a table, such as [my_cluster].")
        for label, table in _labelled(key, value, {}):
            where = f"{source}, label {label!r}"
            try:
                configs[label] = _config(table, where)
            except ValueError as error:
                raise BadParameter(f"{where}: {_without_class_name(error)}") from None
    return configs


def _keys() -> tuple[str, ...]:
    return (*lazy.ComputePilotDescription.model_fields, "kernels", "mpi_launch")


def _read(path: Path) -> dict[str, Any]:
    import tomllib  # It is slow to import, and most users have no such file.

    try:
        data = path.read_bytes()
    except OSError as error:
        kind = DoesNotExist if isinstance(error, FileNotFoundError) else BadParameter
        raise kind(f"The resource config {str(path)!r:.300} cannot be read: {error.strerror}.") from None
    # TOML is Unicode by definition, and a wrong guess would change a path or an account without a word.
    if (decoded := decode_text(data)) is None or decoded.guess:
        line = next((number for number, each in enumerate(data.splitlines(), 1) if not each.isascii()), 1)
        raise BadParameter(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.")
    try:
        return tomllib.loads(decoded.text)
    except tomllib.TOMLDecodeError as error:
        raise BadParameter(f"{path} is not valid TOML: {error}.{_toml_hint(decoded.text)}") from None


def _toml_hint(text: str) -> str:
    if "\0" in text:
        return " Save the file as UTF-8."
    if text.startswith("```"):
        return " Remove the Markdown code fences around it."
    if any(mark in text for mark in "\u201c\u201d\u2018\u2019\u00a0"):
        return " It has curly quotes or no-break spaces, as from a word processor; use plain ones."
    return ""


def _labelled(label: str, table: Mapping[str, Any], base: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Flatten nested tables into labels: `[site.gpu]` becomes "site.gpu", and inherits the keys of `[site]`."""
    inner = {
        key: value
        for key, value in table.items()
        if isinstance(value, Mapping) and key not in _keys() and str(key).lower() not in ("kernel", "kernels")
    }
    own = {key: value for key, value in table.items() if key not in inner}
    whole = base | own
    if all(isinstance(each.get("kernels"), Mapping) for each in (base, own)):
        whole["kernels"] = {**base["kernels"], **own["kernels"]}
    if own or not inner:
        yield label, whole
    for key, value in inner.items():
        yield from _labelled(f"{label}.{key}", value, whole)


def _config(table: dict[str, Any], where: str) -> Config:
    _require_keys(table, _keys())
    fields = {
        key: str(value) if isinstance(value, datetime.time) else value  # TOML reads runtime = 01:30:00 as a time.
        for key, value in table.items()
    }
    kernels, launch = fields.pop("kernels", None) or {}, fields.pop("mpi_launch", None) or ()
    if not isinstance(kernels, Mapping):
        raise ValueError("kernels must hold one table for each kernel, as in [LABEL.kernels.NAME].")
    kernels = {str(name): _kernel(name, each) for name, each in kernels.items()}
    return Config(copy.deepcopy(table), lazy.checked_pilot(fields), kernels, _launch_words(launch), where)


def _kernel(name: object, table: object) -> Kernel:
    try:
        if not isinstance(table, Mapping):
            raise ValueError("it must be a table, as in [LABEL.kernels.NAME].")
        _require_keys(table, Kernel.__struct_fields__)
        if "executable" not in (fields := lazy.ComputeUnitDescription.checked(table)):
            raise ValueError("it needs an executable.")
        return msgspec.convert(fields, Kernel)
    except ValueError as error:
        raise ValueError(f"kernel {name!r}: {_without_class_name(error)}") from None


def _launch_words(given: object) -> tuple[str, ...]:
    try:
        words = shlex.split(given) if isinstance(given, str) else given
        if not isinstance(words, list | tuple) or not all(isinstance(word, str | int) for word in words):
            raise ValueError("expected a command line, or a list of its words")
        return tuple(map(str, words))
    except ValueError as error:
        raise ValueError(f"mpi_launch cannot be {given!r:.200}: {error}.") from None


def _require_keys(table: Mapping[Any, Any], known: tuple[str, ...]) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"there is no key {key!r}. {suggest(str(key), known)}")


def _without_class_name(error: ValueError) -> str:
    return str(error).removeprefix("ComputePilotDescription.").removeprefix("ComputeUnitDescription.")
