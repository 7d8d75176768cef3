"""Functions, their arguments and their results, on their way to and from workers."""

import pickle
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from pilot.client.connection import waits
from pilot.client.submit.function_packing import BadCall, name_of
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, UnitFailed
from pilot.model.reasons import label
from pilot.model.work import Work
from pilot.values import pickling, worker_state

if TYPE_CHECKING:
    from .handles import ComputeUnit
    from .session import Session

waits.around_blocking = worker_state.lending
_opening = threading.Lock()


def pickled_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], session: str
) -> tuple[bytes, list[str]]:
    """With the uids of the units among them."""
    if not kwargs and pickling.SCALARS.issuperset(map(type, args)):
        return pickle.dumps((args, {}), 5) if args else b"", []
    inputs: pickling.Inputs = {}
    try:
        data = pickling.dumps((args, kwargs), inputs)
    except Exception as error:
        raise BadCall(
            f"The arguments of {name_of(function)} cannot be sent to a worker: {error}. "
            "Pass plain data, and make such objects inside the function."
        ) from error
    for uid, (_, unit) in inputs.items():
        if hasattr(unit, "_connection") and (other := unit._connection.store.uid) != session:
            raise BadParameter(f"The argument {uid} is a unit of another Session, {other!r}. Pass its result().")
    return data, list(inputs)


def own_session() -> "Session":
    """In a worker, the Session of the unit that it runs."""
    from pilot.launchers.base import AgentTicket

    from .session import Session

    with _opening:
        if worker_state.session is None or worker_state.session._connection.closed:
            ticket = msgspec.msgpack.decode(Path(worker_state.ticket_path or "").read_bytes(), type=AgentTicket)
            worker_state.session = Session._at(ticket.address, ticket.session)
        return worker_state.session


def session_named(uid: str) -> "Session":
    from .session import open_sessions

    if worker_state.ticket_path is not None:
        own_session()
    for session in reversed(open_sessions):
        if session.uid == uid:
            return session
    raise IncorrectState(f"This needs the Session {uid!r}, which is not open here. Use Session(uid={uid!r}).")


def unit_named(session: str, uid: str) -> "ComputeUnit":
    if (unit := session_named(session)._connection.units([uid]).get(uid)) is None:
        raise DoesNotExist(f"The Session {session!r} has no unit {uid!r}.")
    return unit


def reduce_unit(unit: "ComputeUnit") -> tuple[Any, ...]:
    """As an argument it stands for its result. In a closure or a result it stays a unit."""
    if not pickling.scope.active:
        raise BadParameter("A unit cannot be pickled. Pass its uid.")
    return pickling.reduce_input(unit) or (unit_named, (unit._connection.store.uid, unit.uid))


async def awaited(unit: "ComputeUnit") -> Any:
    """Cancelling the wait leaves the unit alone."""
    import asyncio

    from .futures import ending

    await asyncio.wrap_future(ending(unit))
    return unit.result()


def call_fields(unit: "ComputeUnit", work: Work) -> dict[str, Any]:
    """The `function`, `args` and `kwargs` of a unit's description. What cannot be loaded here says so instead."""
    if work.function is None:
        return {}
    try:
        packed = pickling.read_packed(unit._read(work.function))
        if packed.python != pickling.python_version():
            return {"function": _Unavailable(f"it is code for Python {packed.python}")}
        function = pickle.loads(packed.pickle)
        args, kwargs = pickling.loads(work.call, _handle_finder(unit)) if work.call else ((), {})
    except Exception as error:
        return {"function": _Unavailable(f"{type(error).__name__}: {error}")}
    return {"function": function, "args": args, "kwargs": kwargs}


def _handle_finder(unit: "ComputeUnit") -> Callable[[str, int], Any]:
    connection = unit._connection
    return lambda uid, _: (connection.mirror.units if connection.closed else connection.units([uid])).get(uid, uid)


class _Unavailable:
    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"<a function that cannot be loaded here: {self._why}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise IncorrectState(repr(self))


def load_result(unit: "ComputeUnit", data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        error.add_note(f"The result of {label(unit._record)} is stored, but cannot be loaded in this process.")
        raise


def raise_error(unit: "ComputeUnit", data: bytes) -> NoReturn:
    record = unit._record
    try:
        error = pickle.loads(data)
    except Exception as problem:
        failure = f"{label(record)} is Failed: {record.reason}"
        raise UnitFailed(
            f"{failure}. The exception cannot be loaded here ({problem}).\n{unit.stderr}", unit.uid
        ) from None
    raise error
