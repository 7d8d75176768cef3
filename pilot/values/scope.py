"""What the present thread is pickling or loading. Reducers and the functions that pickles name read it here."""

import threading
from collections.abc import Callable
from typing import Any

Inputs = dict[str, tuple[int, Any]]  # by uid: its position, and a unit or the name of one


class _Scope(threading.local):
    active = False  # Pilot is pickling, so a unit may travel as a handle
    inputs: Inputs | None = None  # while arguments are pickled: the units among them
    result_of: Callable[[str, int], Any] | None = None  # while arguments are loaded
    script: dict[str, Any] | None = None  # while a call is loaded: the globals of the script's functions
    class_fills: list[Callable[[], object]] | None = None  # while a worker loads a call: what sets its classes again


scope = _Scope()


def script_globals() -> dict[str, Any]:
    assert scope.script is not None
    return scope.script


def script_variable(name: str) -> Any:
    return script_globals()[name]
