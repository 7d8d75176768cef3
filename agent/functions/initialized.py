"""Keeps what an Executor's initializer has set up in a worker, although each call brings the script's variables."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from pilot.values import classes
from pilot.values.own_modules import is_own, members
from pilot.values.packed import Path, Variable

_UNSET = object()


class Initialized:
    """The variables that the initializer uses or sets belong to the worker, as they do in the standard pool."""

    def __init__(self, initializer: Callable[[], object], names: Iterable[str], variables: list[Variable]) -> None:
        """Run the initializer, which came with these `names` of the script and `variables` of the user's modules."""
        self._script = members("__main__")
        before, folder = _bindings(), os.getcwd()
        initializer()
        after = _bindings()
        changed = {
            path for path in before.keys() | after.keys() if before.get(path, _UNSET) is not after.get(path, _UNSET)
        }
        self.names = {*names, *(name for module, name in changed if module == "__main__")}
        self._paths: set[Path] = {*changed, *(path for paths, _ in variables for path in paths)}
        self.folder = None if os.getcwd() == folder else os.getcwd()
        classes.keep_members()

    def load(self, load: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """Load a function, and undo what that does to the worker's variables."""
        script = self._script
        kept = {name: script.get(name, _UNSET) for name in self.names}
        try:
            function = load()
            own: Any = next((value for name, value in kept.items() if script.get(name) is function), None)
        finally:
            for name, value in kept.items():
                script[name] = value
                if value is _UNSET:
                    del script[name]
        # The initializer may have left something in the function's attributes, closure or cache.
        return own if (code := _code_of(own)) is not None and code == _code_of(function) else function

    def without_kept(self, variables: list[Variable]) -> list[Variable]:
        """Those of the modules' variables that still follow the script."""
        return [each for each in variables if self._paths.isdisjoint(each[0])]


def _bindings() -> dict[tuple[str, str], object]:
    modules = ["__main__", *filter(is_own, list(sys.modules))]
    return {(module, name): value for module in modules for name, value in members(module).items()}


def _code_of(function: object) -> object:
    return getattr(getattr(function, "__wrapped__", function), "__code__", None)
