"""Checks a call's arguments before it is submitted."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .function_packing import BadCall, name_of


def check_signature(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Raise BadCall if the function cannot be called with these arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)  # A decorator may supply arguments.
    except ValueError:  # Some built-ins have no signature.
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BadCall(f"{name_of(function)}{signature} cannot be called like this: {error}.") from None


def columns_of(iterables: Iterable[Iterable[Any]]) -> list[Sequence[Any]]:
    """The iterables of a `map`, as sequences of one length."""
    try:
        columns = [each if isinstance(each, Sequence) else list(each) for each in iterables]
    except TypeError as error:
        raise BadCall(f"map() takes iterables: {error}.") from error
    if len(lengths := {len(each) for each in columns}) != 1:
        raise BadCall(f"map() takes one or more iterables of one length, not of lengths {sorted(lengths)}.")
    return columns
