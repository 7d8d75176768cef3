"""What a worker process knows of the unit that it runs. Elsewhere these keep their defaults."""

import contextlib
import os
import sys
from collections.abc import Callable

from msgspec import Struct

from pilot.model.records import Blob

from .script_settings import ScriptSettings


class Lineage(Struct, frozen=True, array_like=True):
    """Where a call comes from. The units that it submits inherit this."""

    # A worker serves one script, or it would run that script's calls with another's version of a module.
    script: str
    manager: str = ""
    nesting: int = 0  # This many units lie between the script and the caller.
    nesting_limit: int = 32
    optimize: int = 0  # This is the script's `-O` level.


lineage = Lineage(os.urandom(8).hex(), optimize=sys.flags.optimize)
settings: ScriptSettings | None = None  # Those of the running call's script.
snapshot: tuple[Blob, bytes] | None = None  # The one from which this worker imports the user's modules.
ticket_path: str | None = None  # In a worker, this is the path of its agent's ticket.
fetch: Callable[[Blob], memoryview] | None = None  # This maps a value file of the worker's Session.
lender: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
# Waits until the units that this worker has submitted are stored. It is set once the worker opens its Session.
await_submissions: Callable[[], None] | None = None


def lending() -> contextlib.AbstractContextManager[object]:
    """Let other units use the cores of the running one meanwhile."""
    return lender()


def lineage_under(manager: str) -> Lineage:
    """For the calls that this process submits to a manager."""
    nesting = lineage.nesting + (ticket_path is not None)
    if nesting > lineage.nesting_limit:
        raise RecursionError(
            f"Units are submitting units {nesting} levels deep, above the limit of {lineage.nesting_limit}. "
            "If that is meant, call pilot.set_nesting_limit() in the script."
        )
    return Lineage(lineage.script, manager, nesting, lineage.nesting_limit, lineage.optimize)
