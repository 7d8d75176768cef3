"""Pilot: get hold of resources once, and run thousands of commands and functions inside them."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from . import released  # noqa: F401 (it makes the released module paths importable)

__version__ = "0.2.0"

# These names load only their own module, so that the `pilot` command starts quickly, and a script or worker without
# descriptions never imports Pydantic.
_LIGHT = {
    **dict.fromkeys(("BadParameter", "DatabaseError", "DoesNotExist", "IncorrectState"), ".model.errors"),
    **dict.fromkeys(("PilotException", "StagingError", "Stalled", "UnitFailed"), ".model.errors"),
    **dict.fromkeys(("FINAL", "State"), ".model.states"),
    **dict.fromkeys(("ACTIVE", "CANCELED", "DONE", "EXECUTING", "FAILED", "SCHEDULING", "UNSCHEDULED"), ".constants"),
    **dict.fromkeys(("COPY", "LINK", "MOVE", "TRANSFER", "PENDING_ACTIVE", "PENDING_EXECUTION"), ".constants"),
    **dict.fromkeys(("Hold", "PilotView", "Scheduler", "UnitView", "WaitingUnits"), ".model.scheduler"),
    **dict.fromkeys(("ComputePilot", "ComputeUnit"), ".client.api.handles"),
    "Overview": ".client.views.overview",
    **dict.fromkeys(("Session", "PilotManager", "UnitManager", "list_sessions"), ".client.api.session"),
    "compact_store": ".client.api.session",
    "enqueue": ".client.api.standing",
    "start": ".client.api.starting",
    **dict.fromkeys(("task", "shell", "Task", "CallPolicy"), ".functions.tasks"),
    **dict.fromkeys(("batch", "default_manager", "finish", "set_nesting_limit"), ".functions.context"),
    "reserve": ".functions.reservations",
    "TaskSpace": ".functions.spaces",
    "actor": ".functions.actors",
    "Executor": ".functions.executor",
    "put": ".functions.putting",
    "spawn": ".functions.spawning",
    **dict.fromkeys(("Input", "Output"), ".values.paths"),
}

if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in _LIGHT:
            globals()[name] = getattr(import_module(_LIGHT[name], __name__), name)
        # `from pilot import store` asks for the attribute first, and must not load the whole client for that.
        elif (name == "__all__" or not name.startswith("_")) and find_spec(f"{__name__}.{name}") is None:
            api = import_module(".api", __name__)
            globals().update({each: getattr(api, each) for each in (*api.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
