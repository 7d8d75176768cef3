"""A digest of code and values that is the same in every process, unlike a pickle, which shows hash seeds."""

import copyreg
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pilot.client.connection.mirror import Tracked, record_of
from pilot.model.records import Unit
from pilot.staging.digests import combine as _combine
from pilot.staging.digests import path_digest
from pilot.values import pickling
from pilot.values.code_names import Names, absolute_names, names_in
from pilot.values.own_modules import is_installed
from pilot.values.picklers import is_importable

# Bookkeeping that Python adds to a class, some of it only on first use, and where its source stands.
_INCIDENTAL = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__", "__annotations__"}
    | {"_abc_impl", "_value2member_map_", "__pydantic_parent_namespace__", "__pydantic_core_schema__"}
    | {"__pydantic_validator__", "__pydantic_serializer__", "__signature__"}
)


def fingerprint(value: object, key_of: Callable[[str], str]) -> bytes:
    """The user's own functions and classes count by their code, and installed ones by name. Units count by `key_of`."""
    return _Walk(key_of).digest(value)


def _is_users(module: str | None) -> bool:
    if module is None or module.partition(".")[0] == "pilot":
        return False
    if module == "__main__" or module not in sys.modules:
        return True
    path = getattr(sys.modules[module], "__file__", None)
    return path is not None and not is_installed(path)


def _source_digest(modules: Iterable[str]) -> bytes:
    """Of the user's modules among these and all that they import, whether or not this process has imported them."""
    pending, seen, digests = set(modules), set(), set()
    while pending:
        seen.add(module := pending.pop())
        parent = module.rpartition(".")[0]
        imported = [parent] if parent else []
        for path in _files_of(module):
            digests.add(module.encode() + (digest := path_digest(path)))
            imported += absolute_names(_imports_in(path, digest), module if path.endswith("/__init__.py") else parent)
        pending.update(set(imported) - seen)
    return _combine("modules", sorted(digests))


def _files_of(module: str) -> list[str]:
    package, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(package) if package != "pilot" else None
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    paths = [spec.origin] if spec.has_location and spec.origin and not inner else []
    for folder in spec.submodule_search_locations or () if inner else ():
        paths += [os.path.join(folder, *inner) + ending for ending in (".py", "/__init__.py")]
    return [path for path in paths if not is_installed(path) and os.path.isfile(path)]


@lru_cache(maxsize=4096)
def _imports_in(path: str, version: bytes) -> tuple[str, ...]:
    try:
        with open(path, "rb") as file:
            return names_in(compile(file.read(), path, "exec", dont_inherit=True)).imports
    except (OSError, SyntaxError, ValueError):  # such as a compiled extension
        return ()


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


class _Walk:
    def __init__(self, key_of: Callable[[str], str]) -> None:
        self._key_of = key_of
        self._known: dict[int, tuple[object, bytes]] = {}  # each with its object, so that its id stays its own

    def digest(self, value: Any) -> bytes:
        if type(value) in pickling.SCALARS:
            return marshal.dumps(value, 2)  # later versions mark shared and interned objects
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle %d" % len(self._known)
            self._known[id(value)] = value, self._examine(value)
        return self._known[id(value)][1]

    def _of(self, kind: str, *parts: Any) -> bytes:
        return _combine(kind, map(self.digest, parts))

    def _examine(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            plain = pickling.SCALARS.issuperset(map(type, value))
            return _combine(kind.__name__, [marshal.dumps(value, 2)] if plain else map(self.digest, value))
        if kind in (dict, MappingProxyType):
            keys = sorted(((self.digest(key), key) for key in value), key=lambda pair: pair[0])
            return _combine("dict", (part for digest, key in keys for part in (digest, self.digest(value[key]))))
        if isinstance(value, set | frozenset):
            return _combine(kind.__name__, sorted(map(self.digest, value)))
        if isinstance(value, Tracked) and isinstance(record := record_of(value), Unit):
            return self._of("unit", self._key_of(record.uid))
        if hasattr(kind, "__pilot_fingerprint__"):
            return self._of(kind.__name__, value.__pilot_fingerprint__(self._key_of))
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = value.co_names, value.co_varnames, value.co_freevars
            return self._of("code", value.co_code, value.co_exceptiontable, value.co_consts, counts, names)
        if isinstance(value, ModuleType):
            return self._of("module", value.__name__, _source_digest([value.__name__]))
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, MethodType):
            return self._of("method", value.__func__, value.__self__)
        if isinstance(value, property):
            return self._of("property", value.fget, value.fset, value.fdel)
        wrapped = getattr(value, "__wrapped__", None) if callable(value) or kind is classmethod else None
        if isinstance(wrapped, FunctionType):
            return self._of("wrapper", kind, wrapped, vars(value) if _is_users(kind.__module__) else None)
        return self._reduced(value)

    def _definition(self, value: FunctionType | type) -> bytes:
        if not _is_users(value.__module__) and (isinstance(value, type) or is_importable(value)):
            return self._of("installed", value.__module__, value.__qualname__)
        if isinstance(value, type):
            members = {name: each for name, each in vars(value).items() if name not in _INCIDENTAL}
            return self._of("class", value.__qualname__, value.__bases__, members)
        names, scope = names_in(value.__code__), value.__globals__
        # A library's decorator takes the name of the user's function, but its globals are the library's affair.
        used = {name: scope[name] for name in names.globals if name in scope and _is_users(scope.get("__name__", ""))}
        closure = zip(value.__code__.co_freevars, map(contents, value.__closure__ or ()), strict=True)
        reached = [self._members(name, each, names, ()) for name, each in (*used.items(), *closure)]
        imported = _source_digest(absolute_names(names.imports, scope.get("__package__")))
        defaults = value.__defaults__, value.__kwdefaults__
        return self._of("function", value.__code__, defaults, list(used), reached, imported)

    def _members(self, name: str, value: Any, names: Names, outer: tuple[ModuleType, ...]) -> Any:
        """Of one of the user's modules, only what a function may take from it."""
        if not isinstance(value, ModuleType):
            return value
        if value in outer or not _is_users(value.__name__):
            return "module", value.__name__
        members, inner = vars(value), (*outer, value)
        taken = {each: self._members(each, members[each], names, inner) for each in names.attributes if each in members}
        return taken, value if name in names.whole else None  # whatever it is handed to may take anything

    def _reduced(self, value: Any) -> bytes:
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            try:
                return self._of("pickle", pickling.dumps(value, released=True))
            except Exception:  # such as a lock in a module, which workers import and never receive
                return self._of("opaque", kind)
        if isinstance(reduced, str):
            return self._of("global", getattr(value, "__module__", None), reduced)
        return self._of("object", *reduced[:3], *(list(items or ()) for items in reduced[3:5]))
