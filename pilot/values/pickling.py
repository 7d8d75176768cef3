"""Pickles and loads functions, arguments and results. Workers load this, so it imports little."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from pilot.model.errors import DatabaseError
from pilot.model.records import LARGE_BYTES

from . import large, packed
from .packed import Packed
from .scope import Inputs, scope
from .script_settings import own_path
from .worker_state import Lineage

SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})


@contextlib.contextmanager
def pickling_units(inputs: Inputs | None, files: object = None) -> Iterator[None]:
    """Let units be pickled. With `inputs` they are added to it, and will be loaded as their results."""
    outer = scope.active, scope.inputs, scope.files
    scope.active, scope.inputs, scope.files = True, inputs, files
    try:
        yield
    finally:
        scope.active, scope.inputs, scope.files = outer


def dumps(value: object, inputs: Inputs | None = None, released: bool = False) -> bytes:
    """A self-contained pickle. With `released`, the first release can load it."""
    if type(value) in SCALARS:
        return pickle.dumps(value, 5)
    from . import picklers  # cloudpickle is slow to import, and a call that returns a number never needs it.

    with pickling_units(inputs):
        (picklers.ReleasedPickler if released else picklers.ResultPickler)(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def are_small_scalars(values: tuple[object, ...]) -> bool:
    """Whether plain `pickle` will do for these values."""
    return SCALARS.issuperset(map(type, values)) and sum(map(sys.getsizeof, values)) < LARGE_BYTES


def dumps_large(value: object, writer: large.Writer) -> bytes:
    """As `dumps`, but large parts go to the writer's files, and the result is then a manifest."""
    from . import picklers  # It is slow to import.

    with pickling_units(None):
        picklers.ResultPickler(writer, 5, writer.keeps_in_band).dump(value)
    return writer.finish()


@contextlib.contextmanager
def reading(fetch: large.Fetch) -> Iterator[None]:
    """Have `fetch` read the value files of what is loaded inside the block."""
    outer, scope.fetch = scope.fetch, fetch
    try:
        yield
    finally:
        scope.fetch = outer


@contextlib.contextmanager
def refusing(refusal: Callable[[Exception], Exception]) -> Iterator[None]:
    """Turn a failure to pickle into `refusal`. An error of the store is no fault of the value's, and passes."""
    try:
        yield
    except DatabaseError:
        raise
    except Exception as error:
        raise refusal(error) from error


def loads(data: bytes, result_of: Callable[[str, int], Any]) -> Any:
    """Load a call's arguments. `result_of` gives the value for each unit among them."""
    outer, scope.result_of = scope.result_of, result_of
    try:
        return large.load(data)
    finally:
        scope.result_of = outer


def reduce_input(unit: Any) -> tuple[Any, ...] | None:
    """How to pickle a unit, or the name of one, if it is among a call's arguments."""
    if scope.inputs is None:
        note_handles([unit.uid])
        return None
    return result, (unit.uid, scope.inputs.setdefault(unit.uid, (len(scope.inputs), unit))[0])


def note_handles(uids: Iterable[str]) -> None:
    if scope.handles is not None:
        scope.handles += uids


def result(uid: str, position: int) -> Any:
    assert scope.result_of is not None
    return scope.result_of(uid, position)


def load_function(stored: Packed) -> tuple[Any, dict[str, Any]]:
    """The function, and the script's variables that came with it. These are also put into `scope.script`."""
    load = large.unpickler(stored.pickle).load
    function, variables = load(), dict[str, Any]()
    while stored.settings is not None and scope.script is not None and (more := load()) is not None:
        scope.script.update(more)
        variables.update(more)
    return function, variables


@contextlib.contextmanager
def in_script(script: dict[str, Any]) -> Iterator[None]:
    """Load a call with these as the script's globals. No class of this process changes."""
    outer = scope.script, scope.class_fills
    scope.script, scope.class_fills = script, None
    try:
        yield
    finally:
        scope.script, scope.class_fills = outer


def pack(code: object, lineage: Lineage | None = None) -> bytes:
    """Pack code in the first release's form, which imports the user's modules from the disk where it is loaded."""
    before, after = own_path()
    pickled = memoryview(dumps(code, released=True))
    return msgspec.msgpack.encode(Packed(packed.python_version(), before + after, pickled, lineage))


def unpack(data: bytes) -> Any:
    """Load what `pack` made."""
    packed.check_python(stored := packed.read_packed(data))
    extend_path(stored)
    return pickle.loads(stored.pickle)


def extend_path(stored: Packed) -> None:
    sys.path[:0] = [entry for entry in map(os.fsdecode, stored.path) if entry not in sys.path]
