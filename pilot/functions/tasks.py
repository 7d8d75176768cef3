"""`@task`: a function that can also run as a unit.

Stored pickles hold this module's path, the names of its classes, and the attribute names of a Task.
"""

import functools
import os
import pkgutil
import subprocess
from collections.abc import Callable, Coroutine, Iterable, Mapping
from enum import Enum
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from pilot.client.api.handles import ComputeUnit
from pilot.client.api.sending import send_parts
from pilot.client.connection.connection import Connection
from pilot.client.connection.outbox import Drafts
from pilot.client.describe import lazy
from pilot.client.describe.arguments import uids_of
from pilot.client.describe.hints import Uids, UnitOptions
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import check_function, name_of
from pilot.client.submit.signatures import calls_of, check_signature
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter, suggest
from pilot.values.picklers import is_importable

from .autoreload import follow_reloads
from .context import default_target

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Calls = Iterable[tuple[Any, ...]]  # The positional arguments of each call
_FIELD_OF_METHOD = {
    "afterany": "after_any",
    "afterok": "depends_on",
    "afternotok": "after_failure",
    "after": "after_start",
}
_NOT_OPTIONS = ("function", "args", "kwargs", "executable", "arguments", "command", "kernel")


class CallPolicy(Enum):
    """What a plain call of a task does."""

    LOCALLY = "locally"
    """Run the function in this process. This is the default."""
    DISTRIBUTED = "distributed"
    """Submit the call, and return its unit."""
    DISTRIBUTED_BLOCKING = "distributed_blocking"
    """Submit the call, wait for it, and return its result."""


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the unit fields for a function's calls, and return those that differ from their defaults."""
    if wrong := [name for name in _NOT_OPTIONS if name in options]:
        raise BadParameter(f"{wrong[0]} is not an option here: the function and its call say what to run.")
    return lazy.ComputeUnitDescription.checked(options) if options else {}


class Task(Generic[P, R]):
    """A function that can also run as a unit, as `@task` returns it.

    A plain call runs it in this process, unless `call_policy` says otherwise. `distribute` and `map` submit calls.
    """

    def __init__(self, function: Callable[P, R], options: dict[str, Any], call_policy: CallPolicy | str) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.call_policy = function, options, call_policy
        self._original: Task[P, R] = self  # Copies refer to the task that can be imported by name.
        self._singleton = False
        self._template: Template | None = None
        self._good_shapes: set[tuple[Any, ...]] = set()  # The argument counts and keywords that fit the signature

    def __repr__(self) -> str:
        return f"<Task {name_of(self.function)}{''.join(f' {name}={value!r}' for name, value in self.options.items())}>"

    @property
    def call_policy(self) -> CallPolicy:
        """What a plain call does. Assign a CallPolicy, its value as text, or None for `LOCALLY`."""
        return self._call_policy

    @call_policy.setter
    def call_policy(self, policy: CallPolicy | str | None) -> None:
        try:
            self._call_policy = CallPolicy.LOCALLY if policy is None else CallPolicy(policy)
        except ValueError:
            choices = suggest(str(policy), (each.value for each in CallPolicy))
            raise BadParameter(f"There is no call_policy {policy!r}. {choices}") from None

    def __get__(self, instance: object, owner: type | None = None) -> "Task[..., R]":
        """Bind a task that is a method to its instance. A copy of the instance is sent with each call."""
        if instance is None or not isinstance(self.function, FunctionType) or not self._is_method():
            return self
        return Task(MethodType(self.function, instance), self.options, self._call_policy)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function as `call_policy` says: by default, in this process."""
        if self._call_policy is CallPolicy.LOCALLY:
            return self.run_locally(*args, **kwargs)
        unit = self.distribute(*args, **kwargs)
        return unit if self._call_policy is CallPolicy.DISTRIBUTED else unit.result()  # type: ignore[return-value]

    def run_locally(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function in this process, whatever `call_policy` says."""
        return self.function(*args, **kwargs)

    # A unit may replace any argument, at any depth. No type can say that, so these methods take any arguments.
    @overload
    def distribute(self: "Task[P, Coroutine[Any, Any, T]]", /, *args: Any, **kwargs: Any) -> ComputeUnit[T]: ...
    @overload
    def distribute(self, /, *args: Any, **kwargs: Any) -> ComputeUnit[R]: ...
    def distribute(self, /, *args: Any, **kwargs: Any) -> ComputeUnit:
        """Submit a call in the background, and return its unit at once.

        A unit among the arguments, at any depth, is a dependency and arrives as its result.
        """
        return self._submit([args], len(args), kwargs)[0]

    @overload
    def distribute_and_wait(self: "Task[P, Coroutine[Any, Any, T]]", /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    def distribute_and_wait(self, /, *args: Any, **kwargs: Any) -> R: ...
    def distribute_and_wait(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a call, wait for it, and return its result. Raises what the function raised, or UnitFailed."""
        return self.distribute(*args, **kwargs).result()

    @overload
    def map(
        self: "Task[P, Coroutine[Any, Any, T]]", /, *iterables: Iterable[Any], **kwargs: Any
    ) -> list[ComputeUnit[T]]: ...
    @overload
    def map(self, /, *iterables: Iterable[Any], **kwargs: Any) -> list[ComputeUnit[R]]: ...
    def map(self, /, *iterables: Iterable[Any], **kwargs: Any) -> list[ComputeUnit]:
        """Submit a call for each item in the background, and return the units in order.

        Several iterables must be equally long, and give one argument each. Every call also gets `kwargs`.
        """
        return [] if (calls := calls_of(iterables)) is None else self._submit(calls, len(iterables), kwargs)

    @overload
    def with_options(self, **options: Unpack[UnitOptions]) -> Self: ...
    @overload
    def with_options(
        self, *, call_policy: CallPolicy | str | None, **options: Unpack[UnitOptions]
    ) -> "TaskWithPolicy[P, R]": ...
    def with_options(self, **options: Any) -> Any:
        """A copy of the task with these unit fields, or `call_policy`, changed. None restores a default."""
        policy = options.pop("call_policy", self._call_policy)
        kept = {name: value for name, value in self.options.items() if name not in options}
        changed = self._copy(kept | checked_options(options))
        changed.call_policy = policy
        return changed

    def wait_for(self, units: Uids | None = None, method: str | None = "afterany") -> Self:
        """A copy of the task whose units start only after `units`.

        `method` is named as in Slurm: they must have ended ("afterany"), be Done ("afterok"), have failed
        ("afternotok") or have started ("after"). "singleton" takes no units, and waits for the earlier units of the
        same name to end.
        """
        method = "afterany" if method is None else method
        if method == "singleton":
            if units:
                raise BadParameter("singleton waits for the earlier units of the same name, so it takes no units.")
            changed = self._copy(self.options)
            changed._singleton = True
            return changed
        if method not in _FIELD_OF_METHOD:
            raise BadParameter(
                f"There is no method {method!r}. {suggest(str(method), [*_FIELD_OF_METHOD, 'singleton'])}"
            )
        if units is None or not (uids := uids_of(units, "unit")):
            raise BadParameter("wait_for() was given no units, so the call would start at once. Leave it out instead.")
        field = _FIELD_OF_METHOD[method]
        return self._copy(self.options | {field: [*self.options.get(field, ()), *uids]})

    def _is_method(self) -> bool:
        """Whether the function was defined in a class body, and not merely assigned to a class attribute."""
        return self.function.__qualname__.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")

    def _copy(self, options: dict[str, Any]) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__.update(self.__dict__, options=options, _template=None)
        return changed

    def _submit(self, calls: Calls, width: int, kwargs: dict[str, Any]) -> list[ComputeUnit]:
        """Submit calls that have `width` positional arguments each."""
        if (shape := (width, *kwargs)) not in self._good_shapes:
            check_signature(self.function, (None,) * width, kwargs)
            self._good_shapes.add(shape)
        connection, manager = default_target()
        return send_parts(connection, self._draft(connection, manager, calls, kwargs), self._singleton)

    def _draft(self, connection: Connection, manager: str, calls: Calls, kwargs: dict[str, Any]) -> Iterable[Drafts]:
        if (template := self._template) is None or template.folder != os.getcwd():
            template = self._template = Template({"function": True, "name": name_of(self.function)} | self.options)
        return Drafter(connection, manager, template, self._original).parts(calls, kwargs)

    def __pilot_function__(self) -> tuple[Callable[..., Any], object]:
        """The function that workers call, and the object to pickle in its place."""
        return self.function, _Named(f"{self._path()}.function") if is_importable(self._original) else self.function

    def __pilot_fingerprint__(self, key_of: Callable[[str], str]) -> object:
        return self.function

    def _path(self) -> str:
        return f"{self.__module__}:{self.__qualname__}"  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        if is_importable(self):
            return pkgutil.resolve_name, (self._path(),)
        state: dict[str, Any] = self.__dict__ | {"_template": None, "_good_shapes": set()}
        if is_importable(self._original):
            state["function"] = state["__wrapped__"] = self.__pilot_function__()[1]
        # The state is restored after the object exists, because a recursive task's function refers to the task.
        return object.__new__, (type(self),), state


if TYPE_CHECKING:

    class TaskWithPolicy(Task[P, R]):
        """To a type checker, a task that was given a `call_policy`, so that a plain call may return a unit."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class _Named:
    """Unpickles as the object with this importable name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


@overload
def task(function: Callable[P, R], /, **options: Unpack[UnitOptions]) -> Task[P, R]: ...
@overload
def task(
    function: Callable[P, R], /, call_policy: CallPolicy | str, **options: Unpack[UnitOptions]
) -> "TaskWithPolicy[P, R]": ...
@overload
def task(**options: Unpack[UnitOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
@overload
def task(
    *, call_policy: CallPolicy | str, **options: Unpack[UnitOptions]
) -> "Callable[[Callable[P, R]], TaskWithPolicy[P, R]]": ...
def task(function: Any = None, /, call_policy: CallPolicy | str = CallPolicy.LOCALLY, **options: Any) -> Any:
    """Make a function a Task, whose calls can run as units. Use it as `@task` or `@task(cores=2)`.

    `options` are ComputeUnitDescription fields for every call. `call_policy` says what a plain call does.
    """
    chosen = checked_options(options)
    Template(chosen | {"function": True})  # This refuses conflicting options now, and not at the first call.

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        check_function(function)
        follow_reloads(Task)
        return Task(function, chosen, call_policy)

    return decorate if function is None else decorate(function)


class _Shell(Task[[Any], str]):
    """A task whose units are commands. They run in the submitter's folder unless they stage files."""

    def _draft(self, connection: Connection, manager: str, calls: Calls, kwargs: dict[str, Any]) -> Iterable[Drafts]:
        drafts = Drafts()
        staged = "input_staging" in self.options or "output_staging" in self.options
        for args in calls:
            command = args[0] if args else kwargs["command"]
            if isinstance(command, list | tuple) and command:
                given = {"executable": command[0], "arguments": command[1:]}
            else:
                given = {"command": command}
            chosen = {"name": "shell"} | ({} if staged else {"cwd": "."}) | self.options
            template = Template(chosen | lazy.ComputeUnitDescription.checked(given))
            Drafter(connection, manager, template, None).add(drafts, (), {})
        return [drafts]


def _run_shell(command: Any) -> str:
    """Run a line with bash, or a list as a program and its arguments, and give its stdout."""
    words = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, errors="replace").stdout


shell = _Shell(_run_shell, {}, CallPolicy.LOCALLY)
"""A task that runs a line of bash, or a list of a program and its arguments. Its result is the stdout."""
