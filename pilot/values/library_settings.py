"""The process-wide settings of numerical libraries that change what a call computes."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

Changes = dict[str, Any]  # These are the settings of one library that differ from its defaults.


def _torch(torch: Any) -> Changes:
    dtype = torch.get_default_dtype()
    return {} if dtype is torch.float32 else {"dtype": str(dtype).removeprefix("torch.")}


def _sklearn(sklearn: Any) -> Changes:
    defaults = _sklearn_defaults()
    found = sklearn.get_config()
    return {} if found == defaults else {name: value for name, value in found.items() if value != defaults.get(name)}


def _sklearn_defaults() -> Changes:
    """scikit-learn has no public name for them. `set_config` changes only its thread's copy."""
    defaults: Changes = vars(sys.modules["sklearn._config"])["_global_config"]
    return defaults


# For each library: how to read its changes, and how to put them in place of earlier ones.
_LIBRARIES: dict[str, tuple[Callable[[Any], Changes], Callable[[Any, Changes], object]]] = {
    "mpmath": (
        lambda mpmath: {} if mpmath.mp.prec == 53 else {"prec": mpmath.mp.prec},
        lambda mpmath, changes: setattr(mpmath.mp, "prec", changes.get("prec", 53)),
    ),
    "sklearn": (_sklearn, lambda sklearn, changes: sklearn.set_config(**_sklearn_defaults() | changes)),
    "torch": (_torch, lambda torch, changes: torch.set_default_dtype(getattr(torch, changes.get("dtype", "float32")))),
}


def any_loaded() -> bool:
    return not sys.modules.keys().isdisjoint(_LIBRARIES)


def changed_settings() -> dict[str, Changes]:
    """By library, for those that are loaded and do not have their defaults."""
    found = {}
    for name, (read, _) in _LIBRARIES.items():
        try:
            if name in sys.modules and (changes := read(sys.modules[name])):
                found[name] = changes
        except (AttributeError, KeyError):  # Another thread is still importing it, or it is a stand-in.
            continue
    return found


def take_on(new: dict[str, Changes]) -> None:
    """Give the libraries these settings, and otherwise their defaults."""
    present = changed_settings()
    for name, (_, write) in _LIBRARIES.items():
        if new.get(name) != present.get(name):
            try:
                library = import_module(name)
            except ImportError:  # The pilot's host lacks it, so no call can use it.
                continue
            write(library, new.get(name, {}))
