"""What users ask for. Every value is checked as it is given."""

import copy
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, TypeGuard

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pilot.model.errors import BadParameter, DoesNotExist, suggest

from . import fields as f

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def _is_fields(given: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(given, Mapping) and all(isinstance(name, str) for name in given)


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, defer_build=True)
    _defaults: ClassVar[dict[str, Any]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._defaults = {name: field.get_default(call_default_factory=True) for name, field in cls.model_fields.items()}

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if fields is not None and not _is_fields(fields):
            raise BadParameter(f"{type(self).__name__} takes keywords or a dict of them, not {_brief.repr(fields)}.")
        given = {**fields, **more} if fields else more
        try:
            super().__init__(
                **{name: value for name, value in given.items() if value is not None or name not in self._defaults}
            )
        except ValidationError as error:
            raise self._refusal(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self._require(name)
        if value is None:
            self.__dict__[name] = copy.copy(self._defaults[name])
            self.model_fields_set.discard(name)
            return
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise self._refusal(error) from None

    def __getitem__(self, name: str) -> Any:
        self._require(name)
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self.chosen().items())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike Pydantic's own, it checks `update`."""
        copied = super().model_copy(deep=deep)
        for name, value in (update or {}).items():
            copied[name] = value
        return copied

    def keys(self) -> list[str]:
        return list(self._defaults)

    def get(self, name: str, default: Any = None) -> Any:
        return self.__dict__.get(name, default)

    def as_dict(self) -> dict[str, Any]:
        return dict(self.__dict__)

    def chosen(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = self._defaults
        return {
            name: value
            for name, value in self.__dict__.items()
            if value is not (default := defaults[name]) and (default is None or value != default)
        }

    @classmethod
    def checked(cls, given: object) -> dict[str, Any]:
        """A private copy of the chosen fields of a description or a dict."""
        if isinstance(given, cls):
            chosen = given.chosen()
            # Lists and dicts can be changed in place, which no check has seen yet.
            containers = {name: value for name, value in chosen.items() if isinstance(value, list | dict)}
            return chosen | {name: cls._check_field(name, value) for name, value in containers.items()}
        if _is_fields(given):
            return cls(given).chosen()
        raise BadParameter(f"Expected a {cls.__name__} or a dict of its fields, not {_brief.repr(given)}.")

    @classmethod
    def _check_field(cls, name: str, value: Any) -> Any:
        check = next((each.func for each in cls.model_fields[name].metadata if hasattr(each, "func")), copy.copy)
        try:
            return check(value)
        except ValueError as error:
            raise BadParameter(f"{cls.__name__}.{name} cannot be {_brief.repr(value)}: {error}.") from None

    @classmethod
    def restored(cls, chosen: Mapping[str, Any]) -> Self:
        """A description of values that were checked when they were stored."""
        return cls.model_construct(**chosen)

    @classmethod
    def _require(cls, name: str) -> None:
        if name not in cls._defaults:
            raise DoesNotExist(f"{cls.__name__} has no field {name!r}. {suggest(str(name), cls._defaults)}")

    @classmethod
    def _refusal(cls, error: ValidationError) -> BadParameter:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if name not in cls._defaults:
            return BadParameter(f"{cls.__name__} has no field {name!r}. {suggest(name, cls._defaults)}")
        why = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return BadParameter(f"{cls.__name__}.{name} cannot be {_brief.repr(first['input'])}: {why.rstrip('.')}.")


class ComputePilotDescription(Description):
    """The resources to get hold of. `runtime` is in minutes."""

    resource: f.Word = "localhost"
    cores: f.Positive | None = None
    memory: f.Size | None = None
    gpus: f.Devices = None
    slots_per_gpu: f.Positive = 1
    gpu_memory: f.Size | None = None
    runtime: f.Minutes | None = None
    idle_timeout: f.Duration | None = None
    nodes: f.Positive | None = None
    queue: f.Word | None = None
    project: f.Word | None = None
    batch_options: f.BatchOptions = Field(default_factory=list)
    name: f.Label | None = None
    tags: f.Labels = Field(default_factory=list)
    sandbox: f.Word | None = None
    cleanup: bool = False
    python: f.Word | None = None
    pre_bootstrap: f.Texts = Field(default_factory=list)
    access_schema: Literal["local", "ssh"] | None = None


class ComputeUnitDescription(Description):
    """One piece of work: an `executable`, a `command`, a `function` or a `kernel`."""

    executable: f.Word | None = None
    arguments: f.Texts = Field(default_factory=list)
    environment: f.Environment = Field(default_factory=dict)
    expand: bool = False
    command: f.Word | None = None
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = Field(default_factory=dict)
    isolate: bool = False
    kernel: f.Label | None = None
    pre_exec: f.Texts = Field(default_factory=list)
    post_exec: f.Texts = Field(default_factory=list)
    cores: f.Amount = 1
    memory: f.Size = 0
    memory_limit: f.Size | None = None
    gpus: f.Amount = 0
    gpu_slots: f.Count = 0
    gpu_memory: f.Size = 0
    gpu_optional: bool = False
    mpi: bool = False
    ranks: f.Positive | None = None
    cwd: f.Word | None = None
    stdin: f.Word | None = None
    stdout: f.Word | None = None
    stderr: f.Word | None = None
    cleanup: bool = False
    input_staging: f.Directives = Field(default_factory=list)
    output_staging: f.Directives = Field(default_factory=list)
    depends_on: f.Uids = Field(default_factory=list)
    after_any: f.Uids = Field(default_factory=list)
    after_failure: f.Uids = Field(default_factory=list)
    after_start: f.Uids = Field(default_factory=list)
    retries: f.Count = 0
    timeout: f.TimeLimit | None = None
    restartable: bool = True
    checkpoint_signal: f.Signal | None = None
    checkpoint_before: f.TimeLimit | None = None
    name: f.Label | None = None
    priority: f.Priority = 0
    estimate: f.Duration | None = None
    pilot: f.Uid | None = None
    tags: f.Labels = Field(default_factory=list)
    metadata: f.Metadata = Field(default_factory=dict)
    cache: bool | str = False
    keep_result: bool = True
