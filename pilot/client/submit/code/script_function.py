"""Pickles a function with the script's variables that it needs, and tells when that pickle is still right."""

import contextlib
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from pilot.values import large, pickling
from pilot.values.code_names import names_in
from pilot.values.own_modules import members
from pilot.values.picklers import SCRIPT, FunctionPickler, References, definition_name, is_importable

from .module_state import BoundedFile, ModuleState

_UNSET = object()


def pickle_function(
    function: object, references: References, state_of: Callable[[References], ModuleState], save: large.Save
) -> bytes:
    """One pickler writes the function and the variables, so that an object which several of them hold stays one."""
    writer = large.Writer(save)
    pickler, script = FunctionPickler(writer, 5, writer.keeps_in_band), members(SCRIPT)
    pickler.references |= references
    written: set[str] = set()
    with pickling.pickling_units(None):
        pickler.dump(function)
        while True:
            state = state_of(pickler.references)
            if not (names := script_names(state.references, script) - written):
                pickler.dump(None)
                return writer.finish()
            written |= names
            pickler.dump({name: value for name, value in list(script.items()) if name in names})


def script_names(references: References, script: dict[str, Any]) -> set[str]:
    names = {name.partition(".")[0] for module, name in references if module == SCRIPT}
    if "" in names:  # A function of the script may take any variable by a computed name.
        names.update(name for name, value in list(script.items()) if not name.startswith("_") and can_travel(value))
    if ("", "__subclasses__") in references:
        kinds = [kind for name in names if isinstance(kind := script.get(name), type)]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        names.update(name for module, name in filter(None, map(definition_name, kinds)) if module == SCRIPT)
    return {*names, "__file__", "__package__"} & script.keys()


def can_travel(value: object) -> bool:
    with contextlib.suppress(Exception):
        FunctionPickler(BoundedFile(), 5).dump(value)
        return True
    return False


class Bindings:
    """The places that a pickled function took its values from. `complete` says that none can change in place."""

    def __init__(self, function: Any, script_names: list[str]) -> None:
        self._items: list[tuple[dict[str, Any], str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._dicts: list[dict[str, Any]] = []  # These are functions' attributes, which must stay empty.
        self._seen: set[int] = set()
        self.complete = self._cover(function) and self._cover_items([(members(SCRIPT), each) for each in script_names])

    def hold(self) -> bool:
        """Whether every place still has the same object."""
        for mapping, name, value in self._items:
            if mapping.get(name, _UNSET) is not value:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
        except ValueError:  # A closure's variable has been deleted.
            return False
        return not any(self._dicts)

    def _cover(self, value: Any) -> bool:
        if type(value) in pickling.SCALARS or value is _UNSET or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if type(value) in (tuple, frozenset):
            return all(map(self._cover, value))
        if isinstance(value, ModuleType):
            return value.__name__ in sys.modules and not cloudpickle.list_registry_pickle_by_value()
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
            return True
        if callable(value) and is_importable(value):
            return True
        if not isinstance(value, FunctionType) or value.__dict__:
            return False
        self._dicts.append(value.__dict__)
        items = [(value.__globals__, name) for name in names_in(value.__code__).globals]
        items += [(value.__kwdefaults__ or {}, name) for name in value.__kwdefaults__ or ()]
        attributes = [(value, "__defaults__"), *((cell, "cell_contents") for cell in value.__closure__ or ())]
        try:
            owned = [(owner, name, getattr(owner, name)) for owner, name in attributes]
        except ValueError:  # A closure's variable has no value yet.
            return False
        self._attributes += [*owned, *((value, name, getattr(value, name)) for name in ("__code__", "__kwdefaults__"))]
        return self._cover_items(items) and all(self._cover(each[2]) for each in owned)

    def _cover_items(self, items: list[tuple[dict[str, Any], str]]) -> bool:
        found = [(mapping, name, mapping.get(name, _UNSET)) for mapping, name in items]
        self._items += found
        return all(self._cover(each[2]) for each in found)
