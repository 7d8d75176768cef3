"""Unpickles the function, arguments, result and exception of a stored call, for its handle to give out."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from pilot.client.connection.connection import Connection
from pilot.model.errors import IncorrectState, PilotException, UnitFailed
from pilot.model.reasons import label
from pilot.model.records import Unit, Value
from pilot.model.work import Work
from pilot.values import large, pickling
from pilot.values.packed import python_version, read_packed
from pilot.values.scope import scope


def call_fields(
    connection: Connection, work: Work, read: Callable[[Value], bytes], fetch: large.Fetch
) -> dict[str, Any]:
    """Return a description's `function`, `args` and `kwargs`, or a stand-in that says why they cannot be loaded."""
    if work.function is None:
        return {}
    try:
        packed = read_packed(read(work.function))
        if packed.python != python_version():
            return {"function": _Unavailable(f"it is code for Python {packed.python}")}
        with pickling.in_script({"__name__": "__main__"}), pickling.reading(fetch):
            function = pickling.load_function(packed)[0]
            args, kwargs = pickling.loads(work.call, _handle_finder(connection)) if work.call else ((), {})
    except Exception as error:
        return {"function": _Unavailable(f"{type(error).__name__}: {error}")}
    return {"function": function, "args": args, "kwargs": kwargs}


def _handle_finder(connection: Connection) -> Callable[[str, int], Any]:
    return lambda uid, _: (connection.mirror.units if connection.closed else connection.units([uid])).get(uid, uid)


class _Unavailable:
    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"<a function that cannot be loaded here: {self._why}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise IncorrectState(repr(self))


def load_result(unit: Unit, data: bytes, fetch: large.Fetch) -> Any:
    outer, scope.fetch, scope.cached = scope.fetch, fetch, unit.cached
    try:
        return large.load(data)
    except PilotException:
        raise
    except Exception as error:
        error.add_note(f"The result of {label(unit)} is stored, but cannot be loaded in this process.")
        raise
    finally:
        scope.fetch, scope.cached = outer, False


def raise_error(unit: Unit, data: bytes, stderr: Callable[[], str]) -> NoReturn:
    try:
        error = pickle.loads(data)
    except Exception as problem:
        failure = f"{label(unit)} is Failed: {unit.reason}"
        raise UnitFailed(f"{failure}. The exception cannot be loaded here ({problem}).\n{stderr()}", unit.uid) from None
    raise error
