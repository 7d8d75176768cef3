"""Turns a UnitManager's `scheduler` argument into something that the service can make a scheduler from."""

import pkgutil
from typing import Any

from pilot.model.errors import BadParameter
from pilot.model.records import Blob, Value
from pilot.model.scheduler import Scheduler
from pilot.model.states import SCHED_DEFAULT
from pilot.store.blobs import inline_or_blob
from pilot.system import plugins
from pilot.values.pickling import pack


def choose_scheduler(given: Any) -> tuple[str, int | None, Value | None, dict[Blob, bytes]]:
    """Its name and `max_pilots`, and for the user's own class its code, with the blob that holds that."""
    if given is None:
        return SCHED_DEFAULT, None, None, {}
    if isinstance(given, str) and ":" not in given:
        return given, _max_pilots(plugins.load("scheduler", given)), None, {}
    try:
        chosen = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise BadParameter(f"The scheduler {given!r} cannot be imported: {error}.") from None
    if not (isinstance(chosen, type) and issubclass(chosen, Scheduler)):
        raise BadParameter(f"scheduler must be a name, 'module:Class' or a subclass of pilot.Scheduler, not {given!r}.")
    blobs: dict[Blob, bytes] = {}
    try:
        most = _max_pilots(chosen())
        code = inline_or_blob(pack(chosen), blobs, limit=0)
    except Exception as error:
        raise BadParameter(
            f"The scheduler {chosen.__name__} runs in another process, so it must be picklable and need no arguments: "
            f"{error}."
        ) from error
    return given if isinstance(given, str) else chosen.__name__, most, code, blobs


def _max_pilots(scheduler: object) -> int | None:
    most = getattr(scheduler, "max_pilots", None)
    return most if isinstance(most, int) else None
