"""The description classes, imported on first use. They need Pydantic, which is half of a script's start."""

from typing import TYPE_CHECKING, Any

__all__ = ["ComputePilotDescription", "ComputeUnitDescription", "checked_pilot"]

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
