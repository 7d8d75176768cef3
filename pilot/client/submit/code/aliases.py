"""Finds the script's variables that share objects with others, and so would miss a change if they travelled apart."""

import gc
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType

from pilot.values.own_modules import is_own, members
from pilot.values.picklers import SCRIPT
from pilot.values.pickling import SCALARS

from .script_function import can_travel

_MOST_OBJECTS = 10_000  # for each variable, nearest first


def aliases_of(names: Collection[str]) -> set[str]:
    """The script's other variables that hold a mutable object which one of these holds too."""
    held = {name: _mutable_objects(value) for name, value in list(members(SCRIPT).items()) if name[:2] != "__"}
    shared = set[int]().union(*(held.get(name, ()) for name in names))
    found = (name for name, objects in held.items() if name not in names and not shared.isdisjoint(objects))
    return {name for name in found if can_travel(members(SCRIPT).get(name))}


def _mutable_objects(value: object) -> set[int]:
    seen, mutable, pending = {id(value)}, set[int](), [value]
    for each in pending:
        kind = type(each)
        if kind in SCALARS or issubclass(kind, ModuleType):
            continue
        if kind.__hash__ is None or _is_users(kind) or (each is value and kind not in (tuple, frozenset)):
            mutable.add(id(each))
        for part in islice(_parts(each), _MOST_OBJECTS - len(pending)):
            if id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return mutable


def _parts(value: object) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType and isinstance(value, FunctionType):
        return (value.__defaults__, value.__kwdefaults__, value.__closure__) if _is_users(value) else ()
    if issubclass(kind, type):
        return list(vars(value).values()) if _is_users(value) else ()
    if issubclass(kind, dict | list | tuple | set | deque | partial | MethodType | CellType) or _is_users(kind):
        return [part for part in gc.get_referents(value)[:_MOST_OBJECTS] if part is not kind]
    return ()


def _is_users(definition: object) -> bool:
    module = getattr(definition, "__module__", None)
    return module == SCRIPT or (isinstance(module, str) and module != "builtins" and is_own(module))
