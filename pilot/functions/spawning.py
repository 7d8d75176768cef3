"""`@spawn`: submits a function as a unit as soon as it is defined."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator
from types import FunctionType
from typing import Any, Protocol, TypeAlias, TypeVar, Unpack, overload

from pilot.client.api.handles import ComputeUnit
from pilot.client.api.sending import send
from pilot.client.connection.connection import connection_of
from pilot.client.connection.mirror import record_of
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.arguments import uids_of
from pilot.client.describe.hints import Uid, UnitOptions
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import check_function, name_of
from pilot.client.submit.signatures import check_signature
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter

from .context import default_target
from .spaces import TaskName, spawned_units
from .tasks import checked_options

T = TypeVar("T")
Dependencies: TypeAlias = Uid | Iterable["Dependencies"] | None


class SpawnDecorator(Protocol):
    """What `spawn(...)` returns: a decorator that replaces a function with its unit."""

    @overload
    def __call__(self, body: Callable[[], Coroutine[Any, Any, T]], /) -> ComputeUnit[T]: ...
    @overload
    def __call__(self, body: Callable[[], T], /) -> ComputeUnit[T]: ...


@overload
def spawn(
    task_name: TaskName | None = None, dependencies: Dependencies = (), **options: Unpack[UnitOptions]
) -> SpawnDecorator: ...
@overload
def spawn(
    task_name: Callable[[], Coroutine[Any, Any, T]], dependencies: Dependencies = (), **options: Unpack[UnitOptions]
) -> ComputeUnit[T]: ...
@overload
def spawn(
    task_name: Callable[[], T], dependencies: Dependencies = (), **options: Unpack[UnitOptions]
) -> ComputeUnit[T]: ...
def spawn(task_name: Any = None, dependencies: Any = (), **options: Any) -> Any:
    """Submit the decorated function at once, with a copy of the variables that it uses, and bind its name to the unit.

    `task_name` is a name from a TaskSpace, such as `T[i]`. `dependencies` are units, names, slices or lists of them,
    which must be Done first. A unit or name that is the default of a parameter is a dependency too, and arrives as its
    result. `options` are ComputeUnitDescription fields.
    """
    if callable(task_name):
        return spawn(None, dependencies, **options)(task_name)
    if task_name is not None and not isinstance(task_name, TaskName):
        raise BadParameter(f"spawn() takes one name from a TaskSpace, such as T[i], or None; not {task_name!r:.80}.")
    chosen = checked_options(options)
    if parents := uids_of(list(_flatten(dependencies)), "unit, a name from a TaskSpace,"):
        chosen["depends_on"] = [*chosen.get("depends_on", ()), *parents]

    def decorate(body: Callable[..., Any]) -> ComputeUnit:
        check_function(body)
        check_signature(body, (), {})
        earlier = task_name and spawned_units(task_name.space).get(task_name.index)
        if earlier and (record_of(earlier).entry or earlier.uid in connection_of(earlier).mirror.units):
            raise BadParameter(f"{task_name} has been spawned already. Each name stands for one unit.")
        function, args, kwargs = _without_defaults(body)
        template = Template({"function": True, "name": task_name.name if task_name else name_of(body)} | chosen)
        connection, manager = default_target()
        drafts = Drafts()
        Drafter(connection, manager, template, function).add(drafts, args, kwargs, task_name.uid if task_name else None)
        (unit,) = send(connection, drafts)
        if task_name is not None:
            spawned_units(task_name.space)[task_name.index] = unit
        return unit

    return decorate


def _flatten(given: Any) -> Iterator[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        for each in given:
            yield from _flatten(each)
    elif given is not None:
        yield given


def _without_defaults(body: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A copy of the function without defaults, and those defaults as arguments, so that units become results."""
    if not isinstance(body, FunctionType) or not (body.__defaults__ or body.__kwdefaults__):
        return body, (), {}
    call = inspect.signature(body, follow_wrapped=False).bind()
    call.apply_defaults()
    bare = FunctionType(body.__code__, body.__globals__, body.__name__, None, body.__closure__)
    return bare, call.args, call.kwargs
