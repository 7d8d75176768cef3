"""`@task`: a function that can also run as a unit."""

import functools
import inspect
import os
import pkgutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from pilot.client.api.handles import ComputeUnit
from pilot.client.connection.connection import Connection
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.arguments import uids_of
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import BadCall, check_function, is_importable, name_of
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter, suggest

from .context import default_target, send

P = ParamSpec("P")
R = TypeVar("R")
Calls = Iterable[tuple[Any, ...]]  # the positional arguments of each
_METHODS = {"afterany": "after_any", "afterok": "depends_on", "afternotok": "after_failure", "after": "after_start"}
_NOT_OPTIONS = ("function", "args", "kwargs", "executable", "arguments", "command", "kernel")


class CallPolicy(Enum):
    """What a plain call of a task does."""

    LOCALLY = "locally"
    DISTRIBUTED = "distributed"
    DISTRIBUTED_BLOCKING = "distributed_blocking"


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if wrong := [name for name in _NOT_OPTIONS if name in options]:
        raise BadParameter(f"{wrong[0]} is not an option here: the function and its call say what to run.")
    return ComputeUnitDescription.checked(options) if options else {}


class Task(Generic[P, R]):
    def __init__(self, function: Callable[P, R], options: dict[str, Any], call_policy: CallPolicy | str) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.call_policy = function, options, call_policy
        self._original: Task[P, R] = self  # the one that its module knows by name
        self._singleton = False
        self._template: Template | None = None
        self._good_shapes: set[tuple[Any, ...]] = set()

    def __repr__(self) -> str:
        return f"<Task {name_of(self.function)}{''.join(f' {name}={value!r}' for name, value in self.options.items())}>"

    @property
    def call_policy(self) -> CallPolicy:
        return self._call_policy

    @call_policy.setter
    def call_policy(self, policy: CallPolicy | str | None) -> None:
        try:
            self._call_policy = CallPolicy.LOCALLY if policy is None else CallPolicy(policy)
        except ValueError:
            choices = suggest(str(policy), (each.value for each in CallPolicy))
            raise BadParameter(f"There is no call_policy {policy!r}. {choices}") from None

    def __get__(self, instance: object, owner: type | None = None) -> "Task[..., R]":
        """As a method, it is bound to its instance, which travels with it."""
        if instance is None or not isinstance(self.function, FunctionType) or not self._is_method():
            return self
        return Task(MethodType(self.function, instance), self.options, self._call_policy)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        if self._call_policy is CallPolicy.LOCALLY:
            return self.run_locally(*args, **kwargs)
        unit = self.distribute(*args, **kwargs)
        return unit if self._call_policy is CallPolicy.DISTRIBUTED else unit.result()

    def run_locally(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def distribute(self, /, *args: Any, **kwargs: Any) -> ComputeUnit:
        """Submit a call in the background. Units among the arguments arrive as their results."""
        return self._submit([args], len(args), kwargs)[0]

    def distribute_and_wait(self, /, *args: Any, **kwargs: Any) -> R:
        return self.distribute(*args, **kwargs).result()  # type: ignore[no-any-return]

    def map(self, /, *iterables: Iterable[Any], **kwargs: Any) -> list[ComputeUnit]:
        """A unit for each item, or for each row of several equally long iterables. All calls get `kwargs`."""
        try:
            rows = [each if isinstance(each, Sequence) else list(each) for each in iterables]
        except TypeError as error:
            raise BadCall(f"map() takes iterables: {error}.") from error
        if len(lengths := {len(each) for each in rows}) != 1:
            raise BadCall(f"map() takes one or more iterables of one length, not of lengths {sorted(lengths)}.")
        return self._submit(zip(*rows, strict=True), len(rows), kwargs) if rows[0] else []

    def with_options(self, **options: Any) -> Self:
        """A copy with other description fields. None restores a default."""
        policy = options.pop("call_policy", self._call_policy)
        kept = {name: value for name, value in self.options.items() if name not in options}
        changed = self._copy(kept | checked_options(options))
        changed.call_policy = policy
        return changed

    def wait_for(self, units: Any = None, method: str | None = "afterany") -> Self:
        """A copy whose units wait for others. The methods are Slurm's; "singleton" needs no units."""
        method = "afterany" if method is None else method
        if method == "singleton":
            if units:
                raise BadParameter("singleton waits for the earlier units of the same name, so it takes no units.")
            changed = self._copy(self.options)
            changed._singleton = True
            return changed
        if method not in _METHODS:
            raise BadParameter(f"There is no method {method!r}. {suggest(str(method), [*_METHODS, 'singleton'])}")
        if units is None or not (uids := uids_of(units, "unit")):
            raise BadParameter("wait_for() was given no units, so the call would start at once. Leave it out instead.")
        field = _METHODS[method]
        return self._copy(self.options | {field: [*self.options.get(field, ()), *uids]})

    def _is_method(self) -> bool:
        """Whether it was defined in a class, rather than put there."""
        return self.function.__qualname__.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")

    def _copy(self, options: dict[str, Any]) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__.update(self.__dict__, options=options, _template=None)
        return changed

    def _submit(self, calls: Calls, width: int, kwargs: dict[str, Any]) -> list[ComputeUnit]:
        """Each call has `width` positional arguments."""
        if (shape := (width, *kwargs)) not in self._good_shapes:
            check_signature(self.function, (None,) * width, kwargs)
            self._good_shapes.add(shape)
        connection, manager = default_target()
        units: list[ComputeUnit] = []
        for drafts in self._draft(connection, manager, calls, kwargs):
            if units:
                connection.settle()  # or the service would meet all the parts at once, and need the memory for that
            if self._singleton:
                drafts.singletons = [unit.uid for unit in drafts.units]
            units += send(connection, drafts)
        return units

    def _draft(self, connection: Connection, manager: str, calls: Calls, kwargs: dict[str, Any]) -> Iterable[Drafts]:
        if (template := self._template) is None or template.folder != os.getcwd():
            template = self._template = Template({"function": True, "name": name_of(self.function)} | self.options)
        return Drafter(connection, manager, template, self._original).parts(calls, kwargs)

    def __pilot_function__(self) -> tuple[Callable[..., Any], object]:
        """Its function, and what to pickle for that."""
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
        # The state comes second, since a recursive task's function refers to the task.
        return object.__new__, (type(self),), state


class _Named:
    """Loads as the object with this name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def check_signature(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)  # a decorator may supply arguments
    except ValueError:  # some built-ins have none
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BadCall(f"{name_of(function)}{signature} cannot be called like this: {error}.") from None


@overload
def task(function: Callable[P, R], /, **options: Any) -> Task[P, R]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Any = None, /, call_policy: CallPolicy | str = CallPolicy.LOCALLY, **options: Any) -> Any:
    """Make a function a task. The options are fields of ComputeUnitDescription, and `call_policy`."""
    chosen = checked_options(options)
    Template(chosen | {"function": True})  # so that options which do not go together are refused here

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        check_function(function)
        return Task(function, chosen, call_policy)

    return decorate if function is None else decorate(function)


class _Shell(Task[[Any], str]):
    """Its units are commands, which run in the submitter's folder unless they stage files."""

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
            template = Template(chosen | ComputeUnitDescription.checked(given))
            Drafter(connection, manager, template, None).add(drafts, (), {})
        return [drafts]


def _run_shell(command: Any) -> str:
    """Run a line with bash, or a list as a program and its arguments, and give its stdout."""
    words = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, errors="replace").stdout


shell = _Shell(_run_shell, {}, CallPolicy.LOCALLY)
