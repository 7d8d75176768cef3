"""A digest of code and values that is the same in every process, unlike a pickle, which shows hash seeds.

Stored outcomes are found by these digests, so whatever the first release told apart correctly keeps its digest. All
that it overlooked is therefore added only where it is present. A cycle's digest counts the objects that were seen
before it, so even a temporary list or tuple is part of the format.
"""

import argparse
import copyreg
import functools
import inspect
import marshal
import sys
from collections.abc import Callable, Generator, ItemsView, Iterable, KeysView, Mapping, ValuesView
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import WeakSet

from pilot.client.connection.mirror import Tracked, record_of
from pilot.model.records import Unit
from pilot.staging.digests import combine
from pilot.values import pickling
from pilot.values.code_names import Names, absolute_names, names_in, used_whole
from pilot.values.picklers import (
    SCRIPT,
    References,
    is_importable,
    is_singledispatch,
    mentions,
    shared_generator_name,
    wrapper_attributes,
)

from .modules import Sources, is_users

# Bookkeeping that Python adds to a class, some of it only on first use, and where its source stands.
_INCIDENTAL = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__", "__annotations__"}
    | {"_abc_impl", "_value2member_map_", "__pydantic_parent_namespace__", "__pydantic_core_schema__"}
    | {"__pydantic_validator__", "__pydantic_serializer__", "__signature__"}
)
_ORDERED_ELSEWHERE = ("__dataclass_fields__", "_member_map_", "_field_defaults")  # other members repeat their order
_OF_SINGLEDISPATCH = ("register", "dispatch", "registry", "_clear_cache")
_SEES_ORDER = frozenset({"vars", "__dict__", "locals", "eval", "exec", "getmembers_static", "__getstate__"})
_SEES_DETAILS = {name: name for name in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")}
_SEES_DETAILS |= {"getdoc": "__doc__"} | dict.fromkeys(("get_type_hints", "get_annotations"), "__annotations__")
_SEES_DETAILS |= {"signature": "__annotations__"}
SEES_ENVIRONMENT = frozenset({"environ", "getenv"})
# Once any code mentions one of these names, more counts everywhere, so the walk must start again.
WIDENING = frozenset({*_SEES_ORDER, *_SEES_DETAILS, *SEES_ENVIRONMENT})
_PICKLE_LIBRARIES = ("pickle", "_pickle", "cloudpickle", "dill", "joblib", "torch")
_ONLY_UNPICKLE = frozenset({"read_pickle", "Unpickler"})
_VIEWS = (WeakSet, KeysView, ValuesView, ItemsView)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_Steps = Generator[Any, bytes, bytes]  # yields values, receives their digests, and returns the whole one's


def fingerprint(value: object, key_of: Callable[[str], str]) -> bytes:
    """Of a unit's fields, in which the order of dicts means nothing. `CallDigest` is for functions and arguments."""
    walk = Walk(key_of, Sources(None))
    walk.counts_order = False
    return walk.digest(value)


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


class AnyOrder:
    """Stands for a dict whose order cannot be seen from this place."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def any_order(value: object) -> object:
    return AnyOrder(value) if type(value) in (dict, MappingProxyType) else value


def sees_keyword_order(function: Any) -> bool:
    """Whether a callable may collect keyword arguments in a dict."""
    if isinstance(function, MethodType | functools.partial):
        return sees_keyword_order(function.__func__ if isinstance(function, MethodType) else function.func)
    return not isinstance(function, FunctionType) or bool(function.__code__.co_flags & inspect.CO_VARKEYWORDS)


class Walk:
    """The user's own functions and classes count by their code, and installed ones by name. Units count by `key_of`.

    `widened` are the names in `WIDENING` that the code mentions. With `sharing`, it counts whether two places hold one
    mutable object or two equal ones.
    """

    def __init__(
        self, key_of: Callable[[str], str], sources: Sources, widened: Iterable[str] = (), sharing: bool = False
    ) -> None:
        self._key_of, self._sources, self._widened = key_of, sources, frozenset(widened)
        self._sees_order = not _SEES_ORDER.isdisjoint(self._widened)
        self._sees_environment = not SEES_ENVIRONMENT.isdisjoint(self._widened)
        self._details = sorted({_SEES_DETAILS[name] for name in self._widened & _SEES_DETAILS.keys()})
        self._known: dict[int, tuple[object, bytes]] = {}  # each with its object, so that its id stays its own
        self._orders: dict[int, bytes] = {}  # of the dicts that have several keys
        self._positions: dict[int, int] = {}  # of the mutable objects whose sharing counts
        self._private = 0 if sharing else 1  # above 0 inside code or a library's object, where sharing is incidental
        self._named: set[int] = set()  # functions that were reached by their own name
        self.counts_order = True
        self.mentioned: set[str] = set()  # all names in the user's code
        self.unseen: References = set()  # what the code may use besides the values that the walk has followed
        self.classes: list[type] = []  # the user's
        self.counted: set[str] = set()  # modules whose source is in the digest
        self.texts: set[str] = set()  # all strings, if the code reads the environment
        self.uses_modules = False  # whether any of the code is in a module of the user's
        self.modules: set[str] = set()  # the modules that the code is in, the script included
        self.unpickles = False  # whether the code loads a pickle, which may name any class of the user's

    def digest(self, value: Any) -> bytes:
        """The walk keeps its own stack, since values may nest deeper than Python's."""
        stack: list[tuple[Any, bool, _Steps]] = []
        known, answer = self._known, b""
        self._named.add(id(value[-1]) if type(value) is tuple and value else 0)  # a key's code ends with its function
        while True:
            if type(value) in pickling.SCALARS:
                answer = marshal.dumps(value, 2)  # later versions mark shared and interned objects
                self.note_texts([value])
            else:
                ordered = type(value) is not AnyOrder or self._sees_order
                value = value.value if type(value) is AnyOrder else value
                if id(value) in known:
                    answer = self._finished(value, ordered)
                    if not self._private and id(value) in self._positions:
                        answer = combine(f"again {self._positions[id(value)]}", [answer])
                else:
                    known[id(value)] = value, b"cycle %d" % len(known)
                    stack.append((value, ordered, self._examine(value)))
                    answer = None  # type: ignore[assignment]  # this starts the generator
            while stack:
                try:
                    value = stack[-1][2].send(answer)
                    break
                except StopIteration as stop:
                    done, ordered, _ = stack.pop()
                    known[id(done)] = done, stop.value
                    answer = self._finished(done, ordered)
                    if not self._private and _is_mutable(done):
                        self._positions[id(done)] = len(self._positions)
            else:
                return answer

    def source_digest(self, modules: Iterable[str]) -> bytes:
        digests = self._sources.digests(modules)
        self.counted.update(digests)
        return combine("modules", sorted(digests.values()))

    def _finished(self, value: object, ordered: bool) -> bytes:
        digest, order = self._known[id(value)][1], self._orders.get(id(value))
        return combine("ordered", [digest, order]) if ordered and order else digest

    def note_texts(self, values: Iterable[object]) -> None:
        if self._sees_environment:
            self.texts.update(each for each in values if type(each) is str)

    def _each(self, values: Iterable[Any]) -> Generator[Any, bytes, list[bytes]]:
        digests = []
        for value in values:
            digests.append((yield value))
        return digests

    def _of(self, kind: str, *parts: Any) -> _Steps:
        return combine(kind, (yield from self._each(parts)))

    def _privately(self, steps: _Steps) -> _Steps:
        self._private += 1
        digest = yield from steps
        self._private -= 1
        return digest

    def _examine(self, value: Any) -> _Steps:
        kind = type(value)
        if kind in (list, tuple):
            return self._sequence(value)
        if kind in (dict, MappingProxyType):
            return self._mapping(value)
        if isinstance(value, set | frozenset):
            return self._set(value)
        if isinstance(value, Tracked) and isinstance(record := record_of(value), Unit):
            return self._of("unit", self._key_of(record.uid))
        if hasattr(kind, "__pilot_fingerprint__"):
            inner = value.__pilot_fingerprint__(self._key_of)
            self._named.update([id(inner)] if id(value) in self._named else [])
            return self._of(kind.__name__, inner, *_if_any(wrapper_attributes(value)))
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, ModuleType):
            if is_users(value.__name__):
                self.unseen |= {(value.__name__, ""), ("", "getattr")}
            return self._of("module", value.__name__, self.source_digest([value.__name__]))
        if isinstance(value, FunctionType | type):
            return self._privately(self._definition(value))
        if isinstance(value, MethodType):
            return self._of("method", value.__func__, value.__self__)
        if isinstance(value, property):
            self._named.update(map(id, (value.fget, value.fset, value.fdel)))
            subclass = (
                [] if kind is property or not is_users(kind.__module__) else [kind, getattr(value, "__dict__", 0)]
            )
            return self._of("property", value.fget, value.fset, value.fdel, *subclass)
        if (generator := shared_generator_name(value)) is not None:  # each worker has its own state
            return self._of("generator", generator)
        if isinstance(value, _VIEWS) and not pickling.SCALARS.issuperset(map(type, value)):
            return self._of("view", kind.__name__, set(value) if isinstance(value, WeakSet) else list(value))
        return self._wrapper(value) or self._reduced(value)

    def _sequence(self, value: list[Any] | tuple[Any, ...]) -> _Steps:
        if pickling.SCALARS.issuperset(map(type, value)):
            self.note_texts(value)
            return combine(type(value).__name__, [marshal.dumps(value, 2)])
        return (yield from self._of(type(value).__name__, *value))

    def _mapping(self, value: Mapping[Any, Any]) -> _Steps:
        items = list(value.items())
        keys = yield from self._each(key for key, _ in items)
        if len(keys) > 1 and self.counts_order:
            self._orders[id(value)] = combine("order", keys)
        parts = []
        for key, (_, item) in sorted(zip(keys, items, strict=True), key=lambda pair: pair[0]):
            parts += [key, (yield item)]
        return combine("dict", parts)

    def _set(self, value: set[Any] | frozenset[Any]) -> _Steps:
        kind, items = type(value), list(value)
        digest = combine(kind.__name__, sorted((yield from self._each(items))))
        if kind not in (set, frozenset):
            return (yield from self._of("set", digest, kind, any_order(object.__getstate__(value))))
        # Numbers have the same hashes in every process, so the order in which they were added shows on a worker too.
        if {int, float}.issuperset(map(type, items)) and (arriving := list(set(items))) != list(set(sorted(items))):  # noqa: C414
            return (yield from self._of("set", digest, arriving))
        return digest

    def _code(self, code: CodeType) -> _Steps:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        names = code.co_names, code.co_varnames, code.co_freevars
        # Only the flags tell `*rest` from `**rest`. The usual names stand for their usual meanings.
        flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if flags else ""
        usual = inspect.CO_VARKEYWORDS if name.startswith(("kw", "opt", "param")) else inspect.CO_VARARGS
        unusual = [flags] if flags and not flags & usual else []
        return self._of("code", code.co_code, code.co_exceptiontable, code.co_consts, counts, names, *unusual)

    def _wrapper(self, value: Any) -> _Steps | None:
        kind = type(value)
        wrapped = getattr(value, "__wrapped__", None) if callable(value) or kind is classmethod else None
        if wrapped is None or isinstance(value, functools.partial):
            return None
        self._named.update([id(wrapped)] if id(value) in self._named else [])
        if is_users(kind.__module__):
            plain = isinstance(wrapped, FunctionType) and not hasattr(kind, "__slots__")
            return self._of("wrapper", kind, wrapped, any_order(vars(value))) if plain else None
        if kind.__module__ in ("builtins", "functools"):
            attributes = wrapper_attributes(value)
            if hasattr(value, "cache_parameters") and value.cache_parameters()["typed"]:
                attributes["typed"] = True
        elif isinstance(wrapped, FunctionType):  # a library's options are plain data, unlike what it has compiled
            public = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
            attributes = {name: each for name, each in public.items() if type(each) in _PLAIN}
        else:
            return None
        return self._of("wrapper", kind, wrapped, attributes or None)

    def _definition(self, value: FunctionType | type) -> _Steps:
        if _is_installed(value):
            return self._of("installed", value.__module__, value.__qualname__)
        self.uses_modules |= (
            value.__module__ != SCRIPT and value.__module__ in sys.modules and is_users(value.__module__)
        )
        self.modules.add(value.__module__)
        return self._class(value) if isinstance(value, type) else self._function(value)

    def _class(self, kind: type) -> _Steps:
        self.classes.append(kind)
        members = {name: each for name, each in vars(kind).items() if name not in _INCIDENTAL}
        self._note_named(members)
        members |= {name: any_order(members[name]) for name in _ORDERED_ELSEWHERE if name in members}
        more: list[object] = [type(kind)] if is_users(type(kind).__module__) else []
        more += _if_any({name: vars(kind).get(name) for name in self._details if not name.endswith("name__")})
        return self._of("class", kind.__qualname__, kind.__bases__, AnyOrder(members), *more)

    def _function(self, function: FunctionType) -> _Steps:
        code, scope = function.__code__, function.__globals__
        names, own = names_in(code), is_users(scope.get("__name__", ""))
        attributes = {name: each for name, each in vars(function).items() if name != "__isabstractmethod__"}
        if is_singledispatch(function):
            attributes["_clear_cache"]()  # calls in this process fill the cache of a `singledispatch` function
            attributes = {name: each for name, each in attributes.items() if name not in _OF_SINGLEDISPATCH}
        # A library's decorator takes the name of the user's function, but its globals are the library's affair.
        used = {name: scope[name] for name in names.globals if name in scope and own}
        closure = dict(zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True))
        if any(each is attributes.get("__wrapped__") for each in closure.values()) or scope is vars(functools):
            attributes.pop("__wrapped__", None)
        self._note_named(used)
        self._named.update([id(function.__dict__.get("__wrapped__"))] if id(function) in self._named else [])
        whole = used_whole(code) if scope is not vars(functools) or "<locals>.dispatch" not in code.co_qualname else ()
        reached = [self._members(name, each, names, whole, ()) for name, each in (*used.items(), *closure.items())]
        imported = self.source_digest(absolute_names(names.imports, scope.get("__package__")))
        if own:
            self.mentioned.update(names.attributes)
            self.unseen |= mentions(function)
            self.unpickles |= _unpickles(names, [*used.values(), *closure.values()])
        details = [name for name in self._details if not (name.endswith("name__") and id(function) in self._named)]
        more = _if_any(attributes), _if_any({name: getattr(function, name) for name in details})
        defaults = function.__defaults__, any_order(function.__kwdefaults__)
        return self._of("function", code, defaults, list(used), reached, imported, *(more if any(more) else ()))

    def _note_named(self, variables: Mapping[str, Any]) -> None:
        found = ((name, each) for name, each in variables.items() if callable(each) or type(each) is classmethod)
        self._named.update(id(each) for name, each in found if getattr(each, "__name__", None) == name)

    def _members(self, name: str, value: Any, names: Names, whole: Iterable[str], outer: tuple[object, ...]) -> Any:
        """Of one of the user's modules, only what a function may take from it."""
        if not isinstance(value, ModuleType):
            return value if name in whole else any_order(value)
        if value in outer or not is_users(value.__name__):
            return "module", value.__name__
        self.uses_modules = True
        self.modules.add(value.__name__)
        members, inner = vars(value), (*outer, value)
        self._note_named(wanted := {each: members[each] for each in names.attributes if each in members})
        taken = {each: self._members(each, member, names, whole, inner) for each, member in wanted.items()}
        # Whatever the module is handed to may take anything from it.
        open_ended = name in names.whole or "__dict__" in names.attributes or "__getattr__" in members
        return AnyOrder(taken), value if open_ended else None

    def _reduced(self, value: Any) -> _Steps:
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            try:
                return self._of("pickle", pickling.dumps(value, released=True))
            except Exception:  # workers make it by importing its module, whose source `CallDigest` adds
                return self._of("opaque", kind)
        own = is_users(kind.__module__)
        if isinstance(reduced, str):
            self.mentioned.update([reduced] if value is vars else [])
            state = [kind, any_order(object.__getstate__(value))] if own else []
            return self._of("global", getattr(value, "__module__", None), reduced, *state)
        parts: list[Any] = list(reduced[:3])
        if kind.__module__.partition(".")[0] == "pandas":  # its indexes pass their attributes as a dict
            parts[1] = tuple(map(any_order, parts[1]))
        if len(parts) == 3:
            parts[2] = _state(value, parts[2], own)
        steps = self._of("object", *parts, *(list(items or ()) for items in reduced[3:5]), *filter(None, reduced[5:]))
        return steps if own or isinstance(value, _CONTAINERS) else self._privately(steps)


_PLAIN = pickling.SCALARS | {tuple, list, dict, set, frozenset}
_CONTAINERS = (SimpleNamespace, argparse.Namespace, Mapping, list, tuple)


def _unpickles(names: Names, used: list[Any]) -> bool:
    if not _ONLY_UNPICKLE.isdisjoint(names.attributes):
        return True
    origins = [each.__name__ for each in used if isinstance(each, ModuleType)]
    origins += [each.__module__ or "" for each in used if isinstance(each, FunctionType | BuiltinFunctionType)]
    has_library = any(each.partition(".")[0] in _PICKLE_LIBRARIES for each in (*origins, *names.imports))
    return has_library and not {"load", "loads"}.isdisjoint(names.attributes)


def _if_any(found: dict[str, Any]) -> list[object]:
    return [found] if found else []


def _state(value: Any, state: Any, own: bool) -> Any:
    """An object's pickled state, marked where the order of its attributes shows only to code that asks for it."""
    if type(value) is functools.partial:
        function, arguments, keywords, attributes = state
        return function, arguments, keywords if sees_keyword_order(function) else any_order(keywords), attributes
    if type(value).__module__.startswith(("numpy.random", "pandas.core.internals")):  # their dicts hold no data
        return _any_order_within(state)
    custom = any(getattr(type(value), name) is not getattr(object, name) for name in ("__getstate__", "__reduce__"))
    if isinstance(value, SimpleNamespace | argparse.Namespace) or (custom and (own or isinstance(value, Mapping))):
        return state
    return tuple(map(any_order, state)) if type(state) is tuple else any_order(state)


def _any_order_within(state: Any) -> Any:
    if type(state) is dict:
        return AnyOrder({name: _any_order_within(each) for name, each in state.items()})
    return type(state)(map(_any_order_within, state)) if type(state) in (tuple, list) else state


def _is_installed(value: FunctionType | type) -> bool:
    """A class that a library's factory has made for the user may bear the library's name, but cannot be imported."""
    if is_users(value.__module__):
        return False
    if isinstance(value, type):
        return value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE or is_importable(value)
    return is_importable(value) and value.__globals__.get("__name__") != SCRIPT


def _is_mutable(value: object) -> bool:
    hashing: object = type(value).__hash__
    return hashing is None or (hashing is object.__hash__ and not callable(value) and is_users(type(value).__module__))
