"""Writes a call's arguments as short text for tables. It never calls a `__repr__` of the user's."""

import dataclasses
import enum
import itertools
import numbers
import pathlib
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from pilot.client.connection.connection import Connected
from pilot.client.connection.mirror import record_of

MOST_CHARACTERS = 200
_MOST_TEXT, _MOST_ITEMS, _MOST_DEPTH = 80, 8, 3
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_BRIEF = frozenset({float, bool, complex, type(None)})
_PLAIN_MODULES = ("datetime", "decimal", "fractions", "uuid")


def argument_text(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """The arguments as they would be written in the call, or None if there are none."""
    if not kwargs and len(args) == 1 and type(args[0]) is int and args[0].bit_length() < 256:
        return str(args[0])  # This is the common case in a large `map`.
    try:
        texts = list(map(_shown, args[:MOST_CHARACTERS]))
        text = ", ".join([*texts, *_named(kwargs.items(), 0)] if kwargs else texts)
    except Exception:  # An object's attribute may raise, and the call must not fail for that.
        return "..."
    return (text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 3]}...") or None


def _shown(value: Any, depth: int = 0) -> str:
    kind = type(value)
    if kind is str or kind is bytes:
        return repr(value) if len(value) <= _MOST_TEXT else f"{value[:30]!r}...{value[-45:]!r}"
    if kind in _BRIEF or (kind is int and value.bit_length() < 256):
        return repr(value)
    if isinstance(value, Connected):
        return f"<{record_of(value).uid}>"
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, pathlib.PurePath | str):
        return _shown(str.__str__(value if isinstance(value, str) else str(value)), depth)
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return value.__name__
    if kind is range or kind.__module__ in _PLAIN_MODULES:
        return str(value)
    if kind.__module__ == "numpy" and (isinstance(value, numbers.Number) or kind.__name__.startswith("bool")):
        return str(value)
    return (depth < _MOST_DEPTH and _container(value, depth + 1)) or f"<{kind.__name__}>"


def _container(value: Any, depth: int) -> str | None:
    kind = type(value)
    if dataclasses.is_dataclass(value):
        fields = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value) if each.repr)
        return f"{kind.__name__}({_few(_named(fields, depth))})"
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return f"{kind.__name__}({_few(_named(zip(kind._fields, value, strict=False), depth))})"
    if kind is SimpleNamespace or (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
        return f"{kind.__name__}({_few(_named(vars(value).items(), depth))})"
    if isinstance(value, dict):
        return f"{{{_few(f'{_shown(key, depth)}: {_shown(item, depth)}' for key, item in dict.items(value))}}}"
    if brackets := _BRACKETS.get(kind):
        return f"{brackets[0]}{_few(_shown(each, depth) for each in value)}{brackets[1]}"
    return None


def _named(items: Iterable[tuple[str, Any]], depth: int) -> Iterable[str]:
    return (f"{name if name.isidentifier() else repr(name)}={_shown(value, depth)}" for name, value in items)


def _few(texts: Iterable[str]) -> str:
    first = list(itertools.islice(texts, _MOST_ITEMS + 1))
    return ", ".join(first if len(first) <= _MOST_ITEMS else [*first[:-1], "..."])
