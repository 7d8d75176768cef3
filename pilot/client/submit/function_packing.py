"""Packs the function of a call, and does so only once while nothing that it refers to can have changed."""

import dis
import inspect
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from msgspec.structs import replace

from pilot.client.connection.connection import Connected, connection_of
from pilot.model.errors import BadParameter
from pilot.model.records import Blob
from pilot.store.blobs import content_blob
from pilot.values import pickling, worker_state

_MOST_KEPT, _MOST_KEPT_BYTES = 256, 1 << 20
_KEPT_SECONDS = 0.5
_UNSET = object()
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")


class BadCall(BadParameter, TypeError):
    """A function, or its arguments, cannot make a unit."""


class Names(NamedTuple):
    """What a function's code, with the code nested in it, mentions."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]  # relative ones begin with dots; `from a import b` gives "a" and "a.b"
    whole: tuple[str, ...]  # variables and attributes that are used other than to take an attribute


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    found: tuple[set[str], ...] = set(), set(code.co_names), set(), set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in _LOADS and instructions[index + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            found[3].add(instruction.argval)
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            found[0].add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            module = "." * level + instruction.argval
            found[2].update([module], (f"{module}{'.' * bool(instruction.argval)}{each}" for each in members or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for names, more in zip(found, names_in(constant), strict=True):
                names.update(more)
    return Names(*(tuple(sorted(names)) for names in found))


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def is_importable(thing: Any) -> bool:
    """Whether another process finds this function or class under its name."""
    module = getattr(thing, "__module__", None) or "__main__"
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found: Any = sys.modules.get(module)
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is thing


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", None) or type(inner).__name__)


def check_function(function: Any) -> None:
    if not callable(function):
        raise BadCall(f"Expected a function, not {function!r:.80}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadCall(f"{name_of(function)} is a generator, which cannot run as a unit. Have it return a list.")


class _Snapshot:
    """The places that a pickled function took its values from, provided that none of those can change in place."""

    def __init__(self, function: Any) -> None:
        self._items: list[tuple[dict[str, Any], str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._seen: set[int] = set()
        self.complete = self._cover(function)

    def holds(self) -> bool:
        for mapping, name, value in self._items:
            if mapping.get(name, _UNSET) is not value:
                return False
        return all(getattr(owner, name, _UNSET) is value for owner, name, value in self._attributes)

    def _cover(self, value: Any) -> bool:
        if type(value) in pickling.SCALARS or value is _UNSET or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if type(value) in (tuple, frozenset):
            return all(map(self._cover, value))
        if isinstance(value, ModuleType):
            self._attributes.append((value, "__spec__", value.__spec__))  # a reload makes a new one
            return value.__name__ in sys.modules and not cloudpickle.list_registry_pickle_by_value()
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
            return True
        if callable(value) and is_importable(value):
            return True
        if not isinstance(value, FunctionType) or value.__dict__:
            return False
        items = [(value.__globals__, name) for name in names_in(value.__code__).globals]
        items += [(value.__kwdefaults__ or {}, name) for name in value.__kwdefaults__ or ()]
        attributes = [(value, "__defaults__"), *((cell, "cell_contents") for cell in value.__closure__ or ())]
        found = [(mapping, name, mapping.get(name, _UNSET)) for mapping, name in items]
        owned = [(owner, name, getattr(owner, name, _UNSET)) for owner, name in attributes]
        self._items += found
        self._attributes += [*owned, (value, "__code__", value.__code__)]
        return all(self._cover(each[2]) for each in (*found, *owned))


class _Reloads:
    """Notices that one of the user's modules was reloaded, as in a notebook. Warm workers have its old code."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._specs: dict[str, object] = {}

    def happened(self) -> bool:
        if len(sys.modules) != len(self._seen):
            names = set(sys.modules)
            for name in names - self._seen:
                path = self._members(name).get("__file__")
                if isinstance(path, str) and name.partition(".")[0] != "pilot" and not pickling.is_installed(path):
                    self._specs[name] = self._members(name).get("__spec__")
            self._seen = names
        earlier, self._specs = self._specs, {name: self._members(name).get("__spec__") for name in list(self._specs)}
        return any(spec is not earlier[name] for name, spec in self._specs.items())

    @staticmethod
    def _members(name: str) -> dict[str, Any]:
        """Without waking a lazy module."""
        module = sys.modules.get(name)
        return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


class _Kept(NamedTuple):
    function: Any  # so that its id is not given to another
    snapshot: _Snapshot
    setting: tuple[str, worker_state.Lineage, list[str]]
    until: float  # so that reloads are looked for now and then
    packed: tuple[Blob, bytes]


_kept: dict[int, _Kept] = {}
_reloads, _looking = _Reloads(), threading.Lock()


def body_of(function: Any) -> tuple[Any, object]:
    """The function itself or a task's, and what to pickle for that: a module knows a task's only as the task."""
    return function.__pilot_function__() if hasattr(type(function), "__pilot_function__") else (function, function)


def packed_function(function: Callable[..., Any], manager: str) -> tuple[Blob, bytes]:
    """Always a blob: however small a function is, a million units should not each hold a copy."""
    kept, now = _kept.get(id(function)), time.monotonic()
    if (
        kept
        and now < kept.until
        and kept.setting == (manager, worker_state.lineage, sys.path)
        and kept.snapshot.holds()
    ):
        return kept.packed
    check_function(function)
    with _looking:
        if _reloads.happened():
            worker_state.lineage = replace(worker_state.lineage, script=os.urandom(8).hex())
    setting, lineage = (manager, worker_state.lineage, sys.path.copy()), worker_state.lineage_under(manager)
    plain, sent = body_of(function)
    snapshot = _Snapshot(plain if sent is plain else None)
    try:
        data = pickling.wrap(pickling.dumps(sent), lineage)
    except Exception as error:
        raise BadCall(
            f"{name_of(function)} cannot be sent to a worker, as it uses something that cannot be pickled: {error}. "
            "Make that inside the function."
        ) from error
    packed = content_blob(data), data
    if snapshot.complete and len(data) <= _MOST_KEPT_BYTES:
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[id(function)] = _Kept(function, snapshot, setting, now + _KEPT_SECONDS, packed)
    return packed


def pickled_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], session: str
) -> tuple[bytes, list[str]]:
    """Return the pickled arguments of a call in `session`, and the uids of the units among them."""
    if not kwargs and pickling.SCALARS.issuperset(map(type, args)):
        return pickle.dumps((args, {}), 5) if args else b"", []
    inputs: pickling.Inputs = {}
    try:
        data = pickling.dumps((args, kwargs), inputs)
    except Exception as error:
        raise BadCall(
            f"The arguments of {name_of(function)} cannot be sent to a worker: {error}. "
            "Pass plain data, and make such objects inside the function."
        ) from error
    for uid, (_, unit) in inputs.items():
        if isinstance(unit, Connected) and (other := connection_of(unit).store.uid) != session:
            raise BadParameter(f"The argument {uid} is a unit of another Session, {other!r}. Pass its result().")
    return data, list(inputs)
