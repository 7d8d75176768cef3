"""Runs a batch of joblib's calls in a worker."""

import contextlib
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def run_batch(calls: list[Call], nesting_level: int) -> list[Any]:
    """Return the results of the calls. A `Parallel` inside them submits to this unit's manager.

    Importing joblib takes longer than starting a worker, so it is set up only if the calls have brought it along.
    """
    with contextlib.ExitStack() as stack:
        if (joblib := sys.modules.get("joblib")) is not None:
            import_module("pilot.integrations.joblib")
            stack.enter_context(joblib.parallel_config("pilot", nesting_level=nesting_level))
        return [function(*args, **kwargs) for function, args, kwargs in calls]
