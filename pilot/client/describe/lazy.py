"""The description classes, imported on first use. They need Pydantic, which is half of a script's start."""

import contextlib
from typing import TYPE_CHECKING, Any

from .quantities import parse_duration, parse_size

__all__ = ["ComputePilotDescription", "ComputeUnitDescription", "checked_command", "checked_pilot"]

if TYPE_CHECKING:
    from .descriptions import ComputePilotDescription, ComputeUnitDescription
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import descriptions

        return globals().setdefault(name, getattr(descriptions, name))


def checked_pilot(given: object) -> dict[str, Any]:
    """Do as `ComputePilotDescription.checked` does. A dict with at most a plain number of cores needs no Pydantic."""
    if type(given) is dict and all(name == "cores" and type(n) is int and 0 < n < 10**6 for name, n in given.items()):
        return dict(given)
    from .descriptions import ComputePilotDescription

    return ComputePilotDescription.checked(given)


def checked_command(given: object) -> dict[str, Any]:
    """Do as `ComputeUnitDescription.checked` does. A dict of everyday fields and values needs no Pydantic."""
    if type(given) is dict:
        with contextlib.suppress(ValueError):
            fields = {name: _everyday(name, value) for name, value in given.items()}
            return {name: value for name, value in fields.items() if (value != 1 if name == "cores" else value)}
    from .descriptions import ComputeUnitDescription

    return ComputeUnitDescription.checked(given)


def _everyday(name: str, value: object) -> object:
    """The checked value. Raises ValueError for all that is not plainly valid, which the full check then judges."""
    match name, value:
        case "executable" | "cwd" | "name", str(text) if _is_plain(text) and text.strip():
            return text
        case "arguments" | "depends_on", list(items) if len(items) < 1000 and all(map(_is_plain, items)):
            return list(items)
        case "environment", dict(variables) if not variables:
            return {}
        case "priority" | "retries", int(number) if type(number) is int and 0 <= number < 10**6:
            return number
        case "cores" | "gpus", float(amount) if 0 <= amount < 10**6:
            return int(amount) if amount.is_integer() else amount
        case "memory" | "gpu_memory", str(text):
            return parse_size(text)
        case "timeout" | "estimate", str(text) if 0 < (seconds := parse_duration(text)) < 10**8:
            return seconds
    raise ValueError(name)


def _is_plain(text: object) -> bool:
    return type(text) is str and len(text) < 1000 and text.isascii() and "\0" not in text
