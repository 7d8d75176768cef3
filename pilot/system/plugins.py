"""Finds schedulers and launchers by their entry points."""

from functools import cache
from typing import Any

from pilot.model.errors import BadParameter, suggest


@cache
def _entry_points() -> Any:
    """The entry points of all groups at once, since each search reads the metadata of all installed packages."""
    from importlib.metadata import entry_points  # slow to import, and agents never need it

    return entry_points()


@cache
def installed(kind: str) -> dict[str, Any]:
    """The entry points by name. Another package's overrides Pilot's own, which may have been added after it."""
    points = _entry_points().select(group=f"pilot.{kind}s")
    return {point.name: point for point in sorted(points, key=lambda point: not point.module.startswith("pilot."))}


def load(kind: str, name: str) -> Any:
    if name not in installed(kind):
        raise BadParameter(f"There is no {kind} {name!r}. {suggest(name, installed(kind))}")
    return installed(kind)[name].load()
