"""Tells the user's own modules, which travel with a call, from installed ones, which a pilot's host must have."""

import os
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any

INSTALLED_VARIABLE = "PILOT_INSTALLED"


@lru_cache(maxsize=1 << 14)
def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python or an installed package, and not to the user's own code."""
    in_standard = (path + os.sep).startswith(os.path.dirname(os.__file__) + os.sep)
    return in_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def never_travels(module: str) -> bool:
    """True for Pilot, the script itself and the packages that `$PILOT_INSTALLED` lists, wherever their files are."""
    listed = os.environ.get(INSTALLED_VARIABLE, "").replace(",", " ").split()
    return module.partition(".")[0] in ("pilot", "__main__", "__mp_main__", *listed)


def members(module: str) -> dict[str, Any]:
    """A loaded module's variables, or none. A lazily loaded module is not made to load."""
    found = sys.modules.get(module)
    return object.__getattribute__(found, "__dict__") if issubclass(type(found), ModuleType) else {}


def own_locations(module: str) -> list[str]:
    """The source file of a loaded module of the user's, or the folders of a namespace package. Otherwise nothing."""
    variables = members(module)
    if isinstance(path := variables.get("__file__"), str):
        paths = [path] if path.endswith(".py") and not is_installed(path) else []
    elif getattr(variables.get("__spec__"), "submodule_search_locations", None):
        paths = [each for each in variables.get("__path__", ()) if os.path.isabs(each) and not is_installed(each)]
    else:
        return []
    return paths if paths and not never_travels(module) else []


def is_own(module: str) -> bool:
    """Whether a module is loaded, and is the user's."""
    return bool(own_locations(module))
