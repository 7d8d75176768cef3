"""Collects the variables of the user's modules that a call can reach, since the script may have changed them."""

import builtins
import contextlib
import enum
import functools
import gc
import io
import logging
import os
import pathlib
import pickle
import re
import sys
import time
import warnings
from abc import ABCMeta
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from pilot.system import linux
from pilot.values import pickling
from pilot.values.code_names import names_in
from pilot.values.own_modules import is_own, members
from pilot.values.packed import Path, Variable
from pilot.values.picklers import (
    ANY_LOADED_MODULE,
    SCRIPT,
    References,
    VariablePickler,
    definition_name,
    is_importable,
    is_singledispatch,
    mentions,
    shared_generator_name,
    wrapper_attributes,
)
from pilot.values.secrets import ConcealingPickler, Secrets, secrets_in_environment

from .assignments import assigned_by_script
from .sources import may_be_unloaded_own, mentioned_in_unloaded

MOST_VARIABLE_BYTES = 16 << 20
# Code that mentions one of these may take any variable of a module that it holds.
_BY_COMPUTED_NAME = {("", name) for name in ("getattr", "vars", "globals", "eval", "exec", "__dict__", "getmembers")}
BY_COMPUTED_IMPORT = {("", name) for name in ("import_module", "__import__", "resolve_name")}
_UNCHANGING = (ModuleType, re.Pattern, pathlib.PurePath, enum.Enum, logging.Logger, range, CodeType)
_MOST_SEARCHED = 2000  # This many objects are searched inside one that is not sent.
_CLOCK_SKEW = 60.0  # A file server's clock may differ from this host's by this many seconds.


class _TooLarge(Exception):
    pass


class _Changed(Exception):
    pass


class BoundedFile(io.BytesIO):
    """Stops a pickler as soon as a variable proves too large to send."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_VARIABLE_BYTES:
            raise _TooLarge
        return super().write(data)


class _Comparison(io.BytesIO):
    """Takes a pickler's output, and stops it where that differs from an earlier pickle. Large arrays are not copied."""

    def __init__(self, earlier: bytes) -> None:
        self._earlier, self._position = earlier, 0

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        if not self._earlier.startswith(view, self._position):
            raise _Changed
        self._position += len(view)
        return len(view)


class ModuleState:
    """`references` grows to all that the given ones lead to, the script's variables included."""

    def __init__(self, references: References) -> None:
        self.references = set(references)
        self.classes: list[type] = []
        self.left_behind: set[str] = set()  # These modules have a variable, other than a lock, that cannot be sent.
        self._variables: dict[int, Variable] = {}  # The keys are the values' ids.
        self._mutable: list[tuple[object, bytes, Secrets]] = []
        self._secrets: Secrets | None = None
        self._unloaded: set[str] = set()
        self._mappings: dict[int, tuple[Any, list[object]]] = {}  # By owner: a live view of its values, and a copy.
        self._attributes: list[tuple[object, str, object]] = []
        self._visited: dict[int, object] = {}
        self.reached: References = set()  # These variables were looked for.
        while pending := sorted(self._wanted() - self.reached):
            self.reached.update(pending)
            for module, name in pending:
                self._watch(sys.modules[module], variables := members(module))
                if name in variables:
                    self._visit((module, name), variables[name], (module, name))
        self.variables = list(self._variables.values())
        self.assigned = assigned_by_script(self.variables)
        self.size, self.module_count = sum(len(each[1]) for each in self.variables), len(sys.modules)

    @property
    def reaches_any_module(self) -> bool:
        return bool(self.references & BY_COMPUTED_IMPORT) or ANY_LOADED_MODULE in self.references

    def is_current(self) -> bool:
        """Whether collecting the variables again would give the same."""
        try:
            for present, values in self._mappings.values():
                if len(present) != len(values) or (values and not all(map(is_, present, values))):
                    return False
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for value, pickled, secrets in self._mutable:
                _dump(value, _Comparison(pickled), secrets)
        except Exception:  # A value differs or cannot be pickled, or another thread has changed a module meanwhile.
            return False
        return True

    def _wanted(self) -> References:
        references = self.references
        # A module that the call is the first to import may use the variables of those that the script has loaded.
        while (
            unloaded := {module for module, name in references if not name and may_be_unloaded_own(module)}
            - self._unloaded
        ):
            self._unloaded |= unloaded
            references.update(*map(mentioned_in_unloaded, unloaded))
        if self.reaches_any_module:
            references.update((module, "") for module in list(sys.modules) if is_own(module))
        if ("", "__subclasses__") in references:
            for kind in self.classes:
                references.update(filter(None, map(definition_name, type.__subclasses__(kind))))
        wanted: References = set()
        for module, name in references:
            if module and is_own(module):
                wanted.add((module, name.partition(".")[0]))
                for each in () if name else list(members(module)):
                    if not each.startswith("__") and (("", each) in references or references & _BY_COMPUTED_NAME):
                        wanted.add((module, each))
        return wanted

    def _visit(self, path: Path, value: Any, name: tuple[str, str]) -> None:
        """A worker makes a definition by importing its module, so only its parts are sent. Other values go whole."""
        defined_here = callable(value) or isinstance(value, classmethod)
        defined_here = defined_here and definition_name(value) == name
        if not defined_here or (isinstance(value, FunctionType) and value.__globals__ is members(SCRIPT)):
            self._add(path, value)
        elif self._visited.setdefault(id(value), path) is not path:
            return
        elif isinstance(value, type):
            self._visit_class(path, value, name)
        elif isinstance(value, FunctionType) and is_own(value.__globals__.get("__name__", "")):
            self._visit_function(path, value, name)
        elif (wrapped := getattr(value, "__wrapped__", None)) is not None:
            self._visit((*path, "__wrapped__"), wrapped, name)
            self._refer_to_code_in(value)
            self.references.update(filter(None, [definition_name(type(value))]))
            self._watch(value, getattr(value, "__dict__", {}))
            for key, attribute in wrapper_attributes(value).items():
                self._visit((*path, key), attribute, name)
            if is_singledispatch(value):
                position = value.register.__code__.co_freevars.index("registry")
                registry = value.register.__closure__[position].cell_contents
                self._add((*path, "register", "__closure__", position, "cell_contents"), registry)

    def _visit_class(self, path: Path, kind: type, name: tuple[str, str]) -> None:
        self.classes.append(kind)
        self.references.update(filter(None, map(definition_name, (*kind.__bases__, type(kind)))))
        self._watch(kind, vars(kind))
        for key, member in list(vars(kind).items()):
            inner, inner_name = (*path, key), (name[0], f"{name[1]}.{key}")
            if isinstance(member, property | functools.cached_property):
                for part in ("fget", "fset", "fdel", "func"):
                    if definition_name(function := getattr(member, part, None)) == inner_name:
                        self._visit((*inner, part), function, inner_name)
            elif isinstance(member, FunctionType) and member.__code__.co_filename == "<string>":
                continue  # A dataclass has generated it.
            elif isinstance(member, FunctionType | classmethod | staticmethod) or definition_name(member) == inner_name:
                self._visit(inner, member, inner_name)
            elif hasattr(member, "__get__") and not key.startswith("__"):
                self._refer_to_code_in(member)
            elif type(kind) in (type, ABCMeta) and not key.startswith(("__", "_abc_")):
                self._add(inner, member)  # Another metaclass, such as Enum's, looks after its members itself.

    def _visit_function(self, path: Path, function: FunctionType, name: tuple[str, str]) -> None:
        self._refer_to_globals_of(function)
        self._watch(function, vars(function))
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self._attributes.append((function, part, value := getattr(function, part)))
            if value is not None and (part != "__code__" or _may_be_edited(function.__code__.co_filename)):
                self._add((*path, part), value)
        for position, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self._attributes.append((cell, "cell_contents", value := cell.cell_contents))
                self._visit((*path, "__closure__", position, "cell_contents"), value, name)
        for key, value in list(vars(function).items()):
            self._visit((*path, key), value, name)

    def _refer_to_code_in(self, holder: object) -> None:
        """An object that is not sent may hold the user's functions and classes, whose variables must be sent."""
        found, seen = [holder], {id(holder)}
        for value in found:
            if isinstance(value, type):
                self.references.update(name for name in [definition_name(value)] if name and is_own(name[0]))
                continue
            home = value.__globals__ if isinstance(value, FunctionType) else {}
            if isinstance(value, FunctionType) and is_own(home.get("__name__", "")):
                self._refer_to_globals_of(value)
            for each in gc.get_referents(value)[:_MOST_SEARCHED]:
                skipped = each is home or each is vars(builtins) or isinstance(each, (ModuleType, logging.Logger))
                if not skipped and gc.is_tracked(each) and id(each) not in seen and len(found) < _MOST_SEARCHED:
                    seen.add(id(each))
                    found.append(each)

    def _refer_to_globals_of(self, function: FunctionType) -> None:
        module = function.__globals__["__name__"]
        self.references |= mentions(function) | {(module, each) for each in names_in(function.__code__).globals}

    def _watch(self, owner: object, mapping: Any) -> None:
        self._mappings.setdefault(id(owner), (mapping.values(), list(mapping.values())))

    def _add(self, path: Path, value: Any) -> None:
        # Equal numbers and texts may be one object by chance, so they are not taken for one variable.
        key = id(path) if type(value) in pickling.SCALARS else id(value)
        if key in self._variables:
            self._variables[key][0].append(path)
            return
        if _left_behind.get(path) == _mark(value):
            self._refer_to_code_in(value)
            self.left_behind.add(str(path[0]))
            return
        try:
            pickled, references, secrets = self._pickled(value)
        except Exception as error:
            _leave_behind(path, value, error)
            self._refer_to_code_in(value)
            self.left_behind.update([] if type(value).__module__ in ("_thread", "threading") else [str(path[0])])
            return
        self._variables[key] = [path], pickled
        self.references |= references
        if _is_flat(value):  # Looking at a table's items is many times quicker than pickling it again.
            views: list[Any] = [value.keys(), value.values()] if isinstance(value, dict) else [value]
            self._mappings.update((id(view), (view, list(view))) for view in views)
        elif not _is_unchanging(value):
            self._mutable.append((value, pickled, secrets))

    def _pickled(self, value: object) -> tuple[bytes, References, Secrets]:
        """The pickle, what it refers to, and the secrets that were left out of it."""
        if self._secrets is None:
            self._secrets = secrets_in_environment()
        references, pickled = _dump(value, file := BoundedFile(), {}), file.getvalue()
        if secrets := {name: secret for name, secret in self._secrets.items() if secret in pickled}:
            _dump(value, file := BoundedFile(), secrets)
        return file.getvalue(), references, secrets


def _dump(value: object, file: io.BytesIO, secrets: Secrets) -> References:
    pickler = ConcealingPickler(file, secrets) if secrets else VariablePickler(file, 5)
    with pickling.pickling_units(None):
        pickler.dump(value)
    return pickler.references


def _is_flat(value: Any) -> bool:
    """Whether this is a dict, list or set whose items cannot change in place."""
    parts = (value, value.values()) if type(value) is dict else (value,) if type(value) in (list, set) else ()
    return bool(parts) and all(pickling.SCALARS.issuperset(map(type, each)) for each in parts)


def _is_unchanging(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_unchanging, value))  # type: ignore[call-overload]
    if isinstance(value, BuiltinFunctionType):  # A method such as `TABLE.get` is pickled with its object.
        return _is_unchanging(value.__self__) or shared_generator_name(value.__self__) is not None
    plain = type(value) in pickling.SCALARS or isinstance(value, _UNCHANGING)
    return plain or (callable(value) and is_importable(value))


_left_behind: dict[Path, object] = {}  # These values were too large, and are not pickled again for each call.


def _mark(value: object) -> object:
    """An id is not enough, since a large value may shrink, and its id may pass to a small one."""
    return id(value), type(value), sys.getsizeof(value), getattr(value, "shape", None)


def _leave_behind(path: Path, value: object, error: Exception) -> None:
    """A worker keeps what its own import gives. That is right for a lock or an open file, but may not be for data."""
    if too_large := isinstance(error, _TooLarge):
        _left_behind[path] = _mark(value)
    is_data = too_large or isinstance(value, dict | list) or is_own(type(value).__module__)
    if is_data or assigned_by_script([([path], b"")]):
        why = f"takes more than {MOST_VARIABLE_BYTES >> 20} MiB" if too_large else f"cannot be pickled ({error})"
        name = ".".join(key for key in path if isinstance(key, str) and key not in ("__closure__", "cell_contents"))
        if name not in _told:
            _told.add(name)
            text = (
                f"{name} {why}, so a worker has the value that its own import of {path[0]} gives. If the script has "
                "changed it, pass it as an argument."
            )
            try:
                warnings.warn(text, stacklevel=1)
            except UserWarning:  # The script makes warnings errors, but this call is most likely right.
                print(f"pilot: {text}", file=sys.stderr)


_told: set[str] = set()


def _may_be_edited(path: str) -> bool:
    """Whether a file has changed since this process began, so that its functions here may differ from its source."""
    try:
        return os.stat(path).st_ctime > _process_start() - _CLOCK_SKEW
    except OSError:
        return False


@functools.cache
def _process_start() -> float:
    return time.time() - linux.steady_time() + linux.processes([os.getpid()])[0].started
