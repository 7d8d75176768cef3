"""`@actor`: a class whose objects can live in processes of their own, and serve calls there.

Stored pickles hold this module's path, and the names and attributes of `Starter` and `_ClassMember`.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from pilot.client.api import unit_waits
from pilot.client.api.actor_handle import ActorHandle
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.hints import UnitOptions
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import BadCall
from pilot.client.submit.signatures import check_signature
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter
from pilot.model.records import ActorPart
from pilot.values.own_modules import members

from .context import default_target
from .tasks import checked_options

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
C = TypeVar("C")
_MOST_REPLICAS = 10_000
_REFUSED = {
    "scratch": "its calls would not run in that folder",
    "cache": "what it returns may depend on its state",
    "checkpoint_signal": "its constructor runs again wherever it resumes",
    "estimate": "it runs until it is stopped",
}
_OF_THE_HANDLE = ("stop", "replicas")


class Starter(Generic[T]):
    """An actor class with unit fields, as `with_options` returns it."""

    def __init__(self, kind: type[T], options: dict[str, Any]) -> None:
        self._kind, self._options = kind, options

    def start(self, /, *args: Any, replicas: int = 1, **kwargs: Any) -> ActorHandle[T]:
        """Submit the actor, and return its handle without waiting for the constructor, which gets the arguments.

        With `replicas`, that many processes each run the constructor, and each call goes to a free one.
        """
        if isinstance(replicas, bool) or not isinstance(replicas, int) or not 1 <= replicas <= _MOST_REPLICAS:
            raise BadParameter(f"replicas must be a whole number from 1 to {_MOST_REPLICAS}, not {replicas!r}.")
        kind, (connection, manager) = self._kind, default_target()
        check_signature(kind, args, kwargs)
        part = ActorPart(connection.new_unit_uid(), replicas, "", self._options.get("name", ""), _methods_of(kind))
        fields = {"name": kind.__name__} | self._options
        drafter = Drafter(connection, manager, Template(fields | {"function": True, "actor": part}), kind)
        drafts = Drafts()
        for uid in part.replica_uids:
            drafter.add(drafts, args, kwargs, uid)
        drafts.derived.clear()  # The uids are new, so the service need not look for them.
        unit_waits.wait_for_pilot_sizes(connection, manager, drafts.units)
        connection.submit(drafts)
        return ActorHandle(connection, manager, part, fields, kind)

    def with_options(self, **options: Unpack[UnitOptions]) -> "Starter[T]":
        """A copy with these unit fields changed. None restores a default."""
        kept = {name: value for name, value in self._options.items() if name not in options}
        return Starter(self._kind, _checked(kept | checked_options(options)))


class ActorClass(Protocol[P, T]):
    """To a type checker, a class that `@actor` has been applied to."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make an ordinary object in this process."""

    def start(self, /, *args: Any, replicas: int = 1, **kwargs: Any) -> ActorHandle[T]:
        """Submit the actor, and return its handle."""

    def with_options(self, **options: Unpack[UnitOptions]) -> Starter[T]:
        """The class with these unit fields changed, for `start`."""


class _ClassMember:
    """Gives a class `start` or `with_options`. Its objects keep a method of their own that has the same name."""

    def __init__(self, name: str, options: dict[str, Any], own: Any) -> None:
        self.name, self.options, self.own = name, options, own

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return getattr(Starter(owner, self.options), self.name)
        if self.own is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return self.own.__get__(instance, owner) if hasattr(self.own, "__get__") else self.own


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if wrong := [name for name in _REFUSED if name in options]:
        raise BadParameter(f"An actor takes no {wrong[0]}, since {_REFUSED[wrong[0]]}. Leave it out.")
    Template(options | {"function": True})  # This refuses conflicting options now, and not at the start.
    return options


def _own_member(kind: type, name: str) -> Any:
    member = inspect.getattr_static(kind, name, None)
    return member.own if isinstance(member, _ClassMember) else member


def _methods_of(kind: type) -> tuple[str, ...]:
    names = [name for name in dir(kind) if not name.startswith("_")]
    found = {name: member for name in names if (member := _own_member(kind, name)) is not None}
    methods = [name for name, each in found.items() if callable(each) or isinstance(each, classmethod)]
    if clashing := [name for name in _OF_THE_HANDLE if name in methods]:
        raise BadParameter(f"{kind.__name__}.{clashing[0]} would be hidden by the handle's own. Rename the method.")
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return (*methods, "__call__") if is_callable else tuple(methods)


@overload
def actor(kind: Callable[P, C], /, **options: Unpack[UnitOptions]) -> ActorClass[P, C]: ...
@overload
def actor(**options: Unpack[UnitOptions]) -> Callable[[Callable[P, C]], ActorClass[P, C]]: ...
def actor(kind: Any = None, /, **options: Any) -> Any:
    """Let a class run as an actor, with `Class.start(...)`. Use it as `@actor` or `@actor(gpus=0.5, name="model")`.

    `options` are ComputeUnitDescription fields for the actor's process. `timeout` and `retries` hold for the
    constructor and for each call. A plain `Class(...)` still makes an ordinary object.
    """
    chosen = _checked(checked_options(options))

    def decorate(kind: Any) -> type:
        if not isinstance(kind, type):
            raise BadCall(f"@actor takes a class, not {kind!r:.80}. For a function, use @task.")
        _methods_of(kind)
        if isinstance(vars(kind).get("start"), _ClassMember) or members(kind.__module__).get(kind.__name__) is kind:
            # This is `actor(Class)` on a class that is in use already, and must stay as it is.
            kind = types.new_class(kind.__name__, (kind,), None, lambda body: body.update(__module__=__name__))
        for name in ("start", "with_options"):
            setattr(kind, name, _ClassMember(name, chosen, _own_member(kind, name)))
        return kind  # type: ignore[no-any-return]

    return decorate if kind is None else decorate(kind)
