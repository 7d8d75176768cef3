"""What the present thread is pickling or loading. Reducers and the functions that pickles name read it here."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pilot.model.records import Blob

Inputs = dict[str, tuple[int, Any]]  # Each uid maps to a position, and to a unit or the name of one.


class _Scope(threading.local):
    active = False  # Pilot is pickling, so a unit may travel as a handle
    inputs: Inputs | None = None  # This collects the units among the arguments being pickled.
    handles: list[str] | None = None  # This collects the uids of the units that are pickled as handles.
    result_of: Callable[[str, int], Any] | None = None  # This is set while arguments are loaded.
    script: dict[str, Any] | None = None  # The script's functions get these globals when a call is loaded.
    class_fills: list[Callable[[], object]] | None = None  # These set the classes of the call being loaded again.
    paths: list[Any] | None = None  # This collects the Input and Output paths among the arguments being pickled.
    cached = False  # A cached result is being loaded, and the script may have defined its classes again since.
    files: Any = None  # These are the ValueFiles of the Session for which arguments are being pickled.
    fetch: Callable[[Blob], memoryview] | None = None  # This reads value files, except in a worker's own Session.


scope = _Scope()


@contextlib.contextmanager
def collecting(kind: Literal["paths", "handles"]) -> Iterator[list[Any]]:
    """Yield a new list, which is `scope.paths` or `scope.handles` inside the block."""
    outer, found = getattr(scope, kind), list[Any]()
    setattr(scope, kind, found)
    try:
        yield found
    finally:
        setattr(scope, kind, outer)


def script_globals() -> dict[str, Any]:
    assert scope.script is not None
    return scope.script


def script_variable(name: str) -> Any:
    return script_globals()[name]
