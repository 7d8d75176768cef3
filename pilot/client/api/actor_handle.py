"""The handle of an actor, and those of its methods."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, Unpack

from msgspec.structs import replace
from typing_extensions import TypeVar

from pilot.client.connection import stalls, waits
from pilot.client.connection.mirror import record_of
from pilot.client.describe import lazy
from pilot.client.describe.hints import UnitOptions
from pilot.client.submit.drafts import Template, chosen_fields
from pilot.client.submit.signatures import calls_of, check_signature
from pilot.client.submit.submission import Drafter
from pilot.model import messages
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, suggest
from pilot.model.records import ActorPart
from pilot.model.states import FINAL
from pilot.model.work import decode_work
from pilot.values.actor_calls import call_method

from .handles import ComputeUnit, SessionConnection
from .sending import send_parts

T = TypeVar("T", default=Any, covariant=True)
INHERITED = ("name", "timeout", "retries", "restartable", "keep_result")  # An actor's calls take these fields from it.
_CALL_FIELDS = (
    *("name", "metadata", "timeout", "retries", "keep_result", "inputs", "outputs", "stdout", "stderr", "cleanup"),
    *("depends_on", "after_any", "after_failure", "after_start"),
)


class ActorHandle(Generic[T]):
    """An actor, as `start` and `UnitManager.get_actor` return it. `T` is its class.

    Each public method of the class is an ActorMethod here. A handle may be passed to tasks and to other actors.
    A `with` block ends by stopping the actor.
    """

    def __init__(
        self,
        connection: SessionConnection,
        manager: str,
        part: ActorPart,
        fields: Mapping[str, Any],
        kind: type[T] | None = None,
    ) -> None:
        self._connection, self._manager, self._part, self._kind = connection, manager, part, kind
        self._fields = {name: fields[name] for name in INHERITED if name in fields}
        self._stopped = False

    def __repr__(self) -> str:
        return f"<ActorHandle {self._part.uid} {self._fields['name']!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._part.uid == self._part.uid

    def __hash__(self) -> int:
        return hash(self._part.uid)

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *self._part.methods}

    def __getattr__(self, name: str) -> "ActorMethod":
        if name.startswith("_") and name != "__call__":
            raise AttributeError(name)
        if name not in self._part.methods:
            raise AttributeError(
                f"The actor {self._fields['name']!r} has no method {name!r}, and only methods can be reached through "
                f"its handle. {suggest(name, self._part.methods)}"
            )
        method = vars(self)[name] = ActorMethod(self, name, {})
        return method

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"Setting {name} on a handle would not change the actor. Give its class a method for that."
            )
        super().__setattr__(name, value)

    @property
    def replicas(self) -> list[ComputeUnit]:
        """The units that run its constructor and then serve its calls. Their tries show each restart and its cause."""
        connection, uids = self._connection, self._part.replica_uids
        known = connection.mirror.units if connection.closed else connection.units(uids)
        return [known[uid] for uid in uids if uid in known]

    def stop(self, wait: bool = True, cancel: bool = False) -> None:
        """Take no more calls, and end the actor's processes once the earlier calls have ended.

        `cancel` cancels those calls. `wait` waits until the processes are gone, unless one of them is the caller.
        """
        connection, self._stopped = self._connection, True
        if connection.closed and connection.mirror.session.closed:
            return
        connection.request(messages.StopActor(self._part.uid, bool(cancel)))
        if wait and not self._is_caller():
            stall = partial(stalls.stalled_actor, connection, self._manager, self._part.uid)
            waits.wait_for_each(connection, self.replicas, lambda record: record.state in FINAL, None, stall)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop(wait=error is None)

    def _is_caller(self) -> bool:
        caller = self._connection.lookup(uid) if (uid := self._connection.spawner()) else None
        return caller is not None and caller.needs.actor is not None and caller.needs.actor.uid == self._part.uid


class ActorMethod:
    """A method of an actor. Its calls are units, which run in the actor's process in the order of submission."""

    def __init__(self, actor: ActorHandle, name: str, options: dict[str, Any]) -> None:
        self._actor, self._name, self._options = actor, name, options
        self._template: Template | None = None
        self._good_shapes: set[tuple[Any, ...]] = set()  # The argument counts and keywords that fit the signature

    def __repr__(self) -> str:
        return f"<ActorMethod {self._name} of {self._actor!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._actor, self._name, self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Raise TypeError: the method runs in the actor's process, so it must be called through `distribute`."""
        raise TypeError(f"{self._name} runs in its actor. Use {self._name}.distribute() or distribute_and_wait().")

    def distribute(self, /, *args: Any, **kwargs: Any) -> ComputeUnit:
        """Submit a call in the background, and return its unit at once. A unit as an argument arrives as its result."""
        return self._submit([args], len(args), kwargs)[0]

    def distribute_and_wait(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a call, wait for it, and return its result. Raises what the method raised, or UnitFailed."""
        return self.distribute(*args, **kwargs).result()

    def map(self, /, *iterables: Iterable[Any], **kwargs: Any) -> list[ComputeUnit]:
        """Submit a call for each item, as `Task.map` does, and return the units in order."""
        return [] if (calls := calls_of(iterables)) is None else self._submit(calls, len(iterables), kwargs)

    def with_options(self, **options: Unpack[UnitOptions]) -> "ActorMethod":
        """A copy whose calls have these unit fields, such as `timeout` or `depends_on`. Resources are the actor's."""
        checked = lazy.ComputeUnitDescription.checked(options)
        if wrong := [name for name in checked if name not in _CALL_FIELDS]:
            why = "it may depend on the actor's state" if wrong[0] == "cache" else "it runs in its actor, in order"
            raise BadParameter(f"An actor's call takes no {wrong[0]}, since {why}. It takes {', '.join(_CALL_FIELDS)}.")
        return ActorMethod(self._actor, self._name, self._options | dict.fromkeys(options) | checked)

    def _submit(self, calls: Iterable[tuple[Any, ...]], width: int, kwargs: dict[str, Any]) -> list[ComputeUnit]:
        actor = self._actor
        if actor._stopped:
            raise IncorrectState(f"The actor {actor._fields['name']!r} has been stopped. Start another.")
        if (shape := (width, *kwargs)) not in self._good_shapes:
            self._check_signature(width, kwargs)
            self._good_shapes.add(shape)
        if (template := self._template) is None or template.folder != os.getcwd():
            part = ActorPart(actor._part.uid, actor._part.replicas, self._name)
            fields = actor._fields | {"name": f"{actor._fields['name']}.{self._name}"} | self._options
            chosen = {name: value for name, value in fields.items() if value is not None}
            template = self._template = Template(chosen | {"function": True, "cores": 0, "actor": part})
        drafter = Drafter(actor._connection, actor._manager, template, call_method)
        return send_parts(actor._connection, drafter.parts(calls, kwargs))

    def _check_signature(self, width: int, kwargs: dict[str, Any]) -> None:
        """Only the process that has started the actor has its class. Elsewhere a bad call fails when it runs."""
        if (kind := self._actor._kind) is not None:
            takes_self = inspect.isfunction(inspect.getattr_static(kind, self._name))
            check_signature(getattr(kind, self._name), (None,) * (width + takes_self), kwargs)


def find_actor(connection: SessionConnection, manager: str, name: str) -> ActorHandle:
    """The manager's actor that was given this name, and has not been stopped."""
    connection.refresh()
    names = {named: uid for uid, named in connection.mirror.managers[manager].replicas.items() if named}
    if not isinstance(name, str) or name not in names:
        hint = suggest(str(name), names) if names else "An actor is found by the name= that it was started with."
        raise DoesNotExist(f"{manager} has no actor named {name!r:.80} that is starting or running. {hint}")
    record = record_of(connection.units([names[name]])[names[name]])
    assert record.needs.actor is not None
    fields = chosen_fields(record, decode_work(connection.read(record, record.work)))
    return ActorHandle(connection, manager, record.needs.actor, fields)


def reduce_actor(load: Callable[..., ActorHandle], actor: ActorHandle) -> tuple[Any, ...]:
    """Pickle a handle as a call of `load` with its Session's uid, its manager, its ActorPart and its fields."""
    return load, (actor._connection.store.uid, actor._manager, replace(actor._part, name=""), actor._fields)
