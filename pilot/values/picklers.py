"""Pilot's picklers, which build on cloudpickle.

A result is self-contained: it carries copies of the script's functions and classes that it needs. A call is not: its
pickler notes what it refers to, so that the script's and the modules' variables can be sent once beside it.
"""

import functools
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any, NewType, cast

import cloudpickle

from pilot import released

from .arrays import reduce_array
from .classes import reduce_class
from .code_names import imports_of, names_in
from .exceptions import reduce_exception
from .own_modules import is_own
from .scope import script_globals, script_variable
from .sentinels import place_of, sentinel_at

SCRIPT = "__main__"
# What a call refers to. ("lib", "f") is a variable of a module, ("lib", "") is the module itself, and ("", "f") is a
# name that some code mentions, which may be a variable of any module that the call refers to.
References = set[tuple[str, str]]
ANY_LOADED_MODULE = "", "sys.modules"

_SHARED_GENERATORS = {"Random": "random", "RandomState": "numpy.random"}
_ARRAYS = ("ndarray", "Tensor")
_OUTER_FRAMES, _INNER_FRAMES = 10, 50
_LruCache = type(functools.cache(abs))
_SINGLE_DISPATCH = cast(FunctionType, functools.singledispatch(abs)).__code__


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the name of the code's file, which tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)


def _reduce_traceback(trace: TracebackType) -> Any:
    """A long traceback loses its middle, since pickle takes several levels of recursion for each frame."""
    from tblib.pickling_support import pickle_traceback  # Only a failed call needs it.

    entries = [trace]
    while (inner := entries[-1].tb_next) is not None:
        entries.append(inner)
    if len(entries) > _OUTER_FRAMES + _INNER_FRAMES:
        trace = entries[-_INNER_FRAMES]
        for entry in reversed(entries[:_OUTER_FRAMES]):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return pickle_traceback(trace)


def _reduce_cached_property(member: "functools.cached_property[Any]") -> tuple[Any, ...]:
    """It holds a lock, which cannot be pickled."""
    return type(member), (member.func,), {"attrname": member.attrname}


class ReleasedPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes only what the first release can load."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: _reduce_code, TracebackType: _reduce_traceback, functools.cached_property: _reduce_cached_property}
    )

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        # cloudpickle takes `d.values()` for a use of the module `pilot.values`, which a released worker lacks.
        reduced = super()._dynamic_function_reduce(function)
        if modules := reduced[2][1].get("_cloudpickle_submodules"):
            modules[:] = [each for each in modules if released.may_be_pickled(each.__name__)]
        return reduced


class ResultPickler(ReleasedPickler):
    """Writes a self-contained pickle whose loading changes nothing in the process that reads it."""

    in_call = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            if is_singledispatch(value) and not is_importable(value):  # Its cache holds weak references.
                return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register_all
            return self._function(value)
        if kind.__name__ in _ARRAYS:
            return reduce_array(value)
        if kind is object and (place := place_of(value)) is not None:
            return self._sentinel(*place)
        if kind is MethodType and getattr(value, "__name__", None) == "get_ipython":
            raise TypeError("it contains a %magic or a !command, and a worker has no IPython (use os or subprocess)")
        if kind is NewType and not is_importable(value):
            return NewType, (value.__name__, value.__supertype__)
        if issubclass(kind, type):
            reduced = super().reducer_override(value)
            by_value = reduced is not NotImplemented and len(reduced) > 2
            return reduce_class(value, reduced, self.in_call) if by_value else reduced
        if issubclass(kind, BaseException):
            return reduce_exception(value)
        if kind is _LruCache and not is_importable(value):
            return _lru_cache, (value.__wrapped__, value.cache_parameters()), wrapper_attributes(value) or None
        # A copy of the process-wide generator would give every worker the same draws.
        if (module := shared_generator_name(value)) is not None:
            return _shared_generator, (module,)
        return NotImplemented

    def _function(self, function: FunctionType) -> Any:
        return super().reducer_override(function)

    def _sentinel(self, module: str, name: str) -> Any:
        return sentinel_at, (module, name)


class CallPickler(ResultPickler):
    """Writes arguments and modules' variables, and notes in `references` what they need beside them.

    The script's functions are bound to the globals that the call is loaded into, and those at its top go by name.
    """

    in_call = True

    def __init__(self, file: Any, protocol: int, buffer_callback: Callable[[Any], bool] | None = None) -> None:
        super().__init__(file, protocol, buffer_callback)
        self.references: References = set()
        self._script = vars(sys.modules[SCRIPT])

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:  # After `from os import environ`, a copy would put the environment into the store.
            return getattr, (os, "environ")
        if isinstance(value, ModuleType):
            self._refer(value.__name__, "")
        elif type(value).__name__ == "StoredValue" and hasattr(type(value), "__pilot_references__"):
            self.references |= value.__pilot_references__()
        elif callable(value) and (name := definition_name(value)) is not None:
            if name[0] != SCRIPT:
                self._refer(*name)
            elif self._script.get(name[1]) is value and self._goes_by_name(name[1]):
                return script_variable, (name[1],)
        return super().reducer_override(value)

    def _sentinel(self, module: str, name: str) -> Any:
        if module != SCRIPT:
            return super()._sentinel(module, name)
        return (script_variable, (name,)) if self._goes_by_name(name) else NotImplemented

    def _refer(self, module: str, name: str) -> None:
        if is_own(module):
            self.references.add((module, name))

    def _goes_by_name(self, name: str) -> bool:
        self.references.add((SCRIPT, name))
        return True

    def _function(self, function: FunctionType) -> Any:
        if function.__globals__ is self._script and is_importable(function):
            # The script has wrapped a module's function under that function's name, which means the original elsewhere.
            reduced = self._dynamic_function_reduce(function)
        elif (reduced := super()._function(function)) is NotImplemented:
            return reduced
        self.references |= mentions(function)
        make, (code, home, *more), state, *rest = reduced
        return make, (code, self._globals_of(function, state[1]["__globals__"]) or home, *more), state, *rest

    def _globals_of(self, function: FunctionType, used: dict[str, Any]) -> object:
        """What to pickle in place of a function's globals, if anything. What is left in `used` is pickled with it."""
        if function.__globals__ is not self._script:
            return None
        named = self._script.keys() & names_in(function.__code__).globals  # cloudpickle misses those in text.
        self.references.update((SCRIPT, name) for name in (*used, *named))
        used.clear()
        return _ScriptGlobals()


class FunctionPickler(CallPickler):
    """Writes a call's function, and the script's definitions and variables, which it alone carries by value."""

    def _goes_by_name(self, name: str) -> bool:
        return not super()._goes_by_name(name)

    def _globals_of(self, function: FunctionType, used: dict[str, Any]) -> object:
        return super()._globals_of(function, used.copy())


class VariablePickler(CallPickler):
    """Writes a module's variable. A closure in it keeps its module's real globals, not a copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise pickle.PicklingError("it holds an open file")  # cloudpickle would send its text in a StringIO.
        return super().reducer_override(value)

    def _globals_of(self, function: FunctionType, used: dict[str, Any]) -> object:
        module = function.__globals__.get("__name__", "")
        if not is_own(module) or vars(sys.modules[module]) is not function.__globals__:
            return super()._globals_of(function, used)
        self.references.update((module, name) for name in used)
        used.clear()
        return _ModuleGlobals(module)


class _ScriptGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return script_globals, ()


class _ModuleGlobals:
    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (sys.modules[self._module],)


def mentions(function: FunctionType) -> References:
    """The names in a function's code and the modules that it imports."""
    names, module = names_in(function.__code__), function.__globals__.get("__name__", "")
    found = {("", name) for name in names.attributes} | {(name, "") for name in imports_of(function)}
    computes_names = not {"globals", "eval", "exec"}.isdisjoint(names.globals)
    computes_names |= not {"__globals__", "f_globals"}.isdisjoint(names.attributes)
    if computes_names and (module == SCRIPT or is_own(module)):
        found |= {(module, ""), ("", "globals")}
    if "sys" in names.globals and "modules" in names.attributes:
        found |= {ANY_LOADED_MODULE, *([(module, "")] if "__name__" in names.globals else [])}
    return found


def definition_name(value: object) -> tuple[str, str] | None:
    """The module and qualified name of a function, a class or an object that wraps a function."""
    try:
        module, name = value.__module__, value.__qualname__  # type: ignore[attr-defined]
    except Exception:  # A proxy's `__getattr__` may raise anything.
        return None
    return (module, name) if isinstance(module, str) and isinstance(name, str) else None


def is_importable(thing: Any) -> bool:
    """Whether another process finds this function or class under its name."""
    module = getattr(thing, "__module__", None) or SCRIPT
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == SCRIPT or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found: Any = sys.modules.get(module)
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is thing


def wrapper_attributes(wrapper: object) -> dict[str, Any]:
    """What the user has set on a task or another wrapper of a function. Other libraries' wrappers give none."""
    module, found = type(wrapper).__module__, dict(getattr(wrapper, "__dict__", {}))
    if "__wrapped__" not in found:
        return {}
    if module.startswith("pilot."):
        return {name: each for name, each in found.items() if name[0] != "_" and name not in ("function", "options")}
    if module != "functools" and not is_own(module):
        return {}
    return {name: each for name, each in found.items() if not name.startswith("__") and name != "cache_parameters"}


def shared_generator_name(value: object) -> str | None:
    """The module whose process-wide random generator this is, if it is one."""
    module = _SHARED_GENERATORS.get(type(value).__name__, "")
    return module if module in sys.modules and value is _shared_generator(module) else None


def is_singledispatch(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__code__ is _SINGLE_DISPATCH


def _lru_cache(function: FunctionType, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register_all(dispatcher: Any, registry: dict[type, FunctionType]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _shared_generator(module: str) -> object:
    return import_module(module).shuffle.__self__
