"""Checks a call's arguments before it is submitted."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, zip_longest
from typing import Any

from .function_packing import BadCall, name_of

_ENDED = object()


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


def calls_of(iterables: Sequence[Iterable[Any]]) -> Iterator[tuple[Any, ...]] | None:
    """The arguments of each call of a `map`, or None if there is no call.

    They are taken one by one, since a generator may yield the same object again after it has changed it.
    """
    lengths = {len(each) for each in iterables if isinstance(each, Sized)}
    if not iterables or len(lengths) > 1:
        raise BadCall(f"map() takes one or more iterables of one length, not of lengths {sorted(lengths)}.")
    try:
        columns = [iter(each) for each in iterables]
    except TypeError as error:
        raise BadCall(f"map() takes iterables: {error}.") from error
    end_together = len(columns) == 1 or all(isinstance(each, Sequence) for each in iterables)
    calls = zip(*columns, strict=True) if end_together else _in_step(columns)
    return None if (first := next(calls, None)) is None else chain([first], calls)


def _in_step(columns: list[Iterator[Any]]) -> Iterator[tuple[Any, ...]]:
    for count, call in enumerate(zip_longest(*columns, fillvalue=_ENDED)):
        if any(each is _ENDED for each in call):
            raise BadCall(f"map() takes iterables of one length, and only some of these end after {count:,} items.")
        yield call
