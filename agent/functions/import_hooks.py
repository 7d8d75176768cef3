"""Lets the worker adjust a library that a call may import, without importing it for the calls that do not."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Adjust = Callable[[Any], None]


def when_imported(name: str, adjust: Adjust) -> None:
    """Call `adjust` with a module of the standard library: now if it is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        if not _finder.waiting:
            sys.meta_path.insert(0, _finder)
        _finder.waiting[name] = adjust


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _finder.waiting[module.__name__](module)


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, Adjust] = {}

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or (spec := PathFinder.find_spec(name, path)) is None or spec.origin is None:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


_finder = _Finder()
