"""A sentinel such as `MISSING = object()` is compared with `is`, so it travels as the name of its variable."""

import contextlib
import linecache
import re
import sys
from functools import lru_cache
from importlib import import_module

from .own_modules import is_own, members


@lru_cache(maxsize=256)
def place_of(sentinel: object) -> tuple[str, str] | None:
    """The module and the variable for which the sentinel was made. Other variables may hold it too."""
    places = [
        (module, name)
        for module in list(sys.modules)
        for name, value in (list(members(module).items()) if module == "__main__" or is_own(module) else ())
        if value is sentinel
    ]
    # A notebook has no file in which to look for the definition.
    in_script = places if len(places) == 1 and places[0][0] == "__main__" else []
    return next(filter(_is_defined_at, places), in_script[0] if in_script else None)


def _is_defined_at(place: tuple[str, str]) -> bool:
    definition = re.compile(rf"\s*{re.escape(place[1])}\s*(:[^=]*)?=\s*object\(\)")
    return any(map(definition.match, linecache.getlines(members(place[0]).get("__file__") or "")))


def sentinel_at(module: str, name: str) -> object:
    """This process's own sentinel, or a new object if it has none."""
    with contextlib.suppress(ImportError, AttributeError):
        if type(found := getattr(import_module(module), name)) is object:
            return found
    return object()
