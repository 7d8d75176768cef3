"""Checks and packs the function and the arguments of a call."""

import contextlib
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from pilot.client.connection.connection import Connected, Connection, connection_of
from pilot.model.errors import BadParameter, DatabaseError
from pilot.model.records import Blob
from pilot.store.session_store import SessionStore
from pilot.values import large, pickling
from pilot.values.paths import DeclaredPath, collecting_paths
from pilot.values.picklers import CallPickler, References
from pilot.values.scope import Inputs

from .code.packer import PackedFunction, packer

_MOST_WRAPPERS = 20  # A proxy may have a `__wrapped__` at any depth.


class BadCall(BadParameter, TypeError):
    """A function, or its arguments, cannot make a unit."""


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # A partial has its function there.
    return str(getattr(inner, "__name__", None) or type(inner).__name__)


def check_function(function: Any) -> None:
    if not callable(function):
        raise BadCall(f"Expected a function, not {function!r:.80}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadCall(f"{name_of(function)} is a generator, which cannot run as a unit. Have it return a list.")


def body_of(function: Any) -> tuple[Any, object]:
    """The function itself or a task's, and what to pickle for that: a module knows a task's only as the task."""
    return function.__pilot_function__() if hasattr(type(function), "__pilot_function__") else (function, function)


def packed_function(
    function: Callable[..., Any], connection: Connection, manager: str, needed: frozenset[tuple[str, str]]
) -> PackedFunction:
    """The function as it is now, with all that it and `needed`, which comes from the arguments, refer to."""
    if (kept := packer.kept(function, manager, needed)) is not None:
        return kept
    check_function(function)
    try:
        return packer.pack(function, *body_of(function), connection, manager, needed)
    except pickle.PicklingError as error:
        raise BadCall(
            f"{name_of(function)} cannot be sent to a worker, as it uses something that cannot be pickled: {error}. "
            "Make that inside the function."
        ) from error.__cause__


class HeldPath(NamedTuple):
    """An `Input` or `Output` that a function has as a default, or that a partial holds."""

    path: DeclaredPath
    position: int = sys.maxsize  # A positional argument there replaces it.
    keyword: str | None = None  # A keyword argument of this name replaces it.
    can_be_passed: bool = False  # As that keyword, it would reach its parameter. A decorator may not pass it on.


def held_paths(function: Any) -> list[HeldPath]:
    """The declared paths in a function, and in those that it wraps as a task, partial, method or decorator."""
    found: list[HeldPath] = []
    bound, keywords, direct = 0, set[str](), True
    for _ in range(_MOST_WRAPPERS):
        if type(function) is FunctionType:
            if function.__defaults__ or function.__kwdefaults__:
                found += _default_paths(function, bound, keywords, direct)
            if (function := function.__dict__.get("__wrapped__")) is None:
                break
            direct = False
        elif hasattr(type(function), "__pilot_function__"):
            function = function.__wrapped__
        elif isinstance(function, functools.partial):
            with collecting_paths() as paths, contextlib.suppress(Exception):  # Packing the function reports that.
                pickling.dumps((function.args, function.keywords))
            found += map(HeldPath, paths)
            bound, keywords, function = bound + len(function.args), {*keywords, *function.keywords}, function.func
        elif isinstance(function, MethodType):
            bound, function = bound + 1, function.__func__
        elif (wrapped := getattr(function, "__wrapped__", None)) is not None:
            function, direct = wrapped, False
        else:
            function = getattr(function, "__init__" if isinstance(function, type) else "__call__", None)
            if not isinstance(function, FunctionType | MethodType):
                break
            bound, direct = bound + isinstance(function, FunctionType), False
    return found


def _default_paths(function: FunctionType, bound: int, keywords: set[str], direct: bool) -> Iterator[HeldPath]:
    """Wrappers supply the first `bound` arguments and these `keywords`."""
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if not any(isinstance(each, DeclaredPath) for each in defaults):
        return
    for index, each in enumerate(inspect.signature(function, follow_wrapped=False).parameters.values()):
        position = sys.maxsize if each.kind is each.KEYWORD_ONLY else index - bound
        keyword = None if each.kind is each.POSITIONAL_ONLY else each.name
        if isinstance(each.default, DeclaredPath) and position >= 0 and keyword not in keywords:
            yield HeldPath(each.default, position, keyword, direct and keyword is not None)


def pickled_arguments(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    store: SessionStore,
    released: bool = False,
) -> tuple[bytes, list[str], References | None, Sequence[DeclaredPath]]:
    """The pickled arguments of a call, and what they hold: units' uids, other references, and paths."""
    if not kwargs and pickling.are_small_scalars(args):
        return pickle.dumps((args, {}), 5) if args else b"", [], None, ()
    inputs: Inputs = {}
    references: References | None
    try:
        with collecting_paths() as paths:
            if released:
                data, references = pickling.dumps((args, kwargs), inputs, released), None
            elif not kwargs and pickling.are_small_scalars(tuple(it for it in args if not isinstance(it, Connected))):
                with pickling.pickling_units(inputs):
                    data, references = pickle.dumps((args, {}), 5), set()
            else:
                with pickling.pickling_units(inputs, store.files):
                    data, references = _pickled_with_files(args, kwargs, store.files.save, paths)
    except DatabaseError:
        raise
    except Exception as error:
        raise BadCall(
            f"The arguments of {name_of(function)} cannot be sent to a worker: {error}. "
            "Pass plain data, and make such objects inside the function."
        ) from error
    if inputs and references is not None:
        # A parent's result may hold objects of the user's classes, whose methods need their variables.
        references |= packer.classes_sent()
    for uid, (_, unit) in inputs.items():
        if isinstance(unit, Connected) and (other := connection_of(unit).store.uid) != store.uid:
            raise BadParameter(f"The argument {uid} is a unit of another Session, {other!r}. Pass its result().")
    return data, list(inputs), references, paths


def _pickled_with_files(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], save: large.Save, paths: list[DeclaredPath]
) -> tuple[bytes, References]:
    """An argument of many small objects is pickled ahead of the others, so that its bytes are the same in each call."""
    writer = large.Writer(save, short=len(args) + len(kwargs) > 1)
    try:
        (pickler := CallPickler(writer, 5, writer.keeps_in_band)).dump((args, kwargs))
    except large.LongStream:
        ahead, writer = list(filter(_has_long_stream, (*args, *kwargs.values()))), large.Writer(save)
        pickler = CallPickler(writer, 5, writer.keeps_in_band)
        paths.clear()
        for argument in ahead:
            pickler.dump(argument)
            writer.cut(ahead=True)
        pickler.dump((args, kwargs))
    return writer.finish(), pickler.references


def _has_long_stream(argument: object) -> bool:
    writer = large.Writer(lambda data: Blob("", len(data)), short=True)
    try:
        CallPickler(writer, 5, writer.keeps_in_band).dump(argument)
    except large.LongStream:
        return True
    return False
