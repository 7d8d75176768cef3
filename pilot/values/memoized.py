"""Empties a worker's `functools` caches when the script has changed a variable that they were filled from.

The script's own `cache_clear()` cannot reach a worker, which would go on answering with the variable's earlier value.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from .code_names import names_in
from .own_modules import is_own, members

_Cache = type(functools.cache(abs))
_MOST_ITEMS = 1000  # A longer collection holds data, and is not searched for functions.


def clear_caches_that_use(names: Collection[str]) -> None:
    """Only these caches are emptied, since another may hold a loaded model, or a registry that an import has filled."""
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for module in filter(is_own, list(sys.modules)):
        for name, value in _definitions(members(module), module):
            by_name[name].append(value)
    for cache in [each for values in by_name.values() for each in values if type(each) is _Cache]:
        if cache.cache_info().currsize and any(name in names for name in _names_reached(cache, by_name)):
            cache.cache_clear()


def _definitions(variables: dict[str, Any], module: str) -> Iterator[tuple[str, Any]]:
    """A module's variables, and the members of its classes."""
    for name, value in list(variables.items()):
        yield name, value
        if issubclass(type(value), type) and value.__module__ == module:
            yield from ((key, _function_of(member)) for key, member in vars(value).items())


def _function_of(member: Any) -> Any:
    kind = type(member)
    return member.fget if kind is property else member.__func__ if kind in (staticmethod, classmethod) else member


def _names_reached(start: object, by_name: dict[str, list[Any]]) -> Iterator[str]:
    """The names that the code behind `start` mentions. A name stands for every definition that has it."""
    pending: list[Any] = [start]
    seen: dict[int, object] = {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)], kind = value, type(value)
        if kind is FunctionType:
            names = names_in(value.__code__)
            for name in (*names.globals, *names.attributes):
                yield name
                pending += by_name.get(name, ())
            pending += *_cell_contents(value), value.__defaults__, value.__kwdefaults__
        elif kind is _Cache:
            pending.append(value.__wrapped__)
        elif kind is functools.partial:
            pending.append(value.func)
        elif kind in (dict, list, tuple) and len(value) <= _MOST_ITEMS:
            pending += value.values() if kind is dict else value
        elif is_own((owner := value if issubclass(kind, type) else kind).__module__):
            # Special methods such as `__init__` run without being named.
            pending += (each for base in owner.__mro__ for key, each in vars(base).items() if key.endswith("__"))


def _cell_contents(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The cell is empty.
            continue
