"""Finds schedulers and launchers by their entry points."""

from functools import cache
from typing import Any

from pilot.model.errors import BadParameter, suggest


@cache
def installed(kind: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and agents never need it

    return {point.name: point for point in entry_points(group=f"pilot.{kind}s")}


def load(kind: str, name: str) -> Any:
    if name not in installed(kind):
        raise BadParameter(f"There is no {kind} {name!r}. {suggest(name, installed(kind))}")
    return installed(kind)[name].load()
