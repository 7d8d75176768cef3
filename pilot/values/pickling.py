"""Carries the user's code and values to another interpreter. Workers load this, so it imports little."""

import io
import marshal
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any

import msgspec

from pilot import released
from pilot.model.errors import PilotException

from .worker_state import Lineage

Inputs = dict[str, tuple[int, Any]]  # by uid: its position, and a unit or the name of one
SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})


class Packed(msgspec.Struct, array_like=True):
    python: str
    path: list[bytes]  # so that modules beside the user's script import
    pickle: memoryview
    lineage: Lineage | None = None


class _Scope(threading.local):
    active = False  # Pilot is pickling, so a unit may travel as a handle
    inputs: Inputs | None = None  # while arguments are pickled: the units among them
    result_of: Callable[[str, int], Any] | None = None  # while arguments are loaded


scope = _Scope()
read_packed = msgspec.msgpack.Decoder(Packed).decode


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def dumps(value: object, inputs: Inputs | None = None) -> bytes:
    """With `inputs`, the units in `value` are added to it, and will be loaded as their results."""
    if type(value) in SCALARS:
        return pickle.dumps(value, 5)
    outer, file = (scope.active, scope.inputs), io.BytesIO()
    scope.active, scope.inputs = True, inputs
    try:
        _pickler()(file, 5).dump(value)
    finally:
        scope.active, scope.inputs = outer
    return file.getvalue()


@cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        # cloudpickle drops the name of the code's file, which tracebacks need.
        dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({CodeType: _reduce_code})

        def _dynamic_function_reduce(self, function: FunctionType) -> Any:
            # cloudpickle takes `d.values()` for a use of the module `pilot.values`, which a released worker lacks.
            reduced = super()._dynamic_function_reduce(function)
            if modules := reduced[2][1].get("_cloudpickle_submodules"):
                modules[:] = [each for each in modules if released.may_be_pickled(each.__name__)]
            return reduced

    return Pickler


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    return marshal.loads, (marshal.dumps(code),)


def loads(data: bytes, result_of: Callable[[str, int], Any]) -> Any:
    outer, scope.result_of = scope.result_of, result_of
    try:
        return pickle.loads(data)
    finally:
        scope.result_of = outer


def reduce_input(unit: Any) -> tuple[Any, ...] | None:
    """How to pickle a unit, or the name of one, if it is among a call's arguments."""
    if scope.inputs is None:
        return None
    return result, (unit.uid, scope.inputs.setdefault(unit.uid, (len(scope.inputs), unit))[0])


def result(uid: str, position: int) -> Any:
    assert scope.result_of is not None
    return scope.result_of(uid, position)


def pack(code: object) -> bytes:
    return wrap(dumps(code))


def wrap(pickled: bytes, lineage: Lineage | None = None) -> bytes:
    path = _own_path(tuple(sys.path), os.getcwd())
    return msgspec.msgpack.encode(Packed(python_version(), path, memoryview(pickled), lineage))


def unpack(data: bytes) -> Any:
    return pickle.loads(prepare(data).pickle)


def prepare(data: bytes) -> Packed:
    """Make this interpreter ready to load packed code."""
    packed = read_packed(data)
    if packed.python != python_version():  # bytecode of another version can crash the interpreter
        raise PilotException(
            f"The code was submitted from Python {packed.python}, and cannot be loaded into Python {python_version()} "
            f"({sys.executable}). Use the same minor version on both sides; a pilot's is set by its `python` field."
        )
    sys.path[:0] = [entry for entry in map(os.fsdecode, packed.path) if entry not in sys.path]
    return packed


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python or an installed package, and not to the user's own code."""
    in_standard = (path + os.sep).startswith(os.path.dirname(os.__file__) + os.sep)
    return in_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@lru_cache(maxsize=4)
def _own_path(entries: Sequence[str], folder: str) -> list[bytes]:
    """Without this installation, since the other side has its own."""
    paths = (os.path.normpath(os.path.join(folder, entry)) for entry in entries)
    return [os.fsencode(path) for path in paths if not is_installed(path) and os.path.exists(path)]
