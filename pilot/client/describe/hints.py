"""Type hints for what users may give: every description field, in every form that it accepts.

The descriptions document the fields and check their values. A new field goes there and into one TypedDict here.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol, SupportsFloat, TypeAlias, TypedDict

from .directives import UnitFile


class HasUid(Protocol):
    """A handle, a manager, a Session or a name from a TaskSpace."""

    @property
    def uid(self) -> str: ...


Duration: TypeAlias = float | str | timedelta
"""Seconds, a timedelta, or text such as "90s", "1h 30m" or "01:30:00"."""
Size: TypeAlias = float | str
"""Bytes, or text such as "512M" or "4G"."""
Path: TypeAlias = str | bytes | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
Text: TypeAlias = Path | SupportsFloat
"""Text, or a path or number that becomes text."""
Texts: TypeAlias = Text | Iterable[Text]
Uid: TypeAlias = str | HasUid
Uids: TypeAlias = Uid | Iterable[Uid]
Directive: TypeAlias = str | os.PathLike[str] | UnitFile | Mapping[str, object]
"""A path, "source > target", `unit.file(name)`, or a dict with `source`, `target` and `action`."""
Directives: TypeAlias = Directive | Iterable[Directive]
BatchOptions: TypeAlias = str | Iterable[Text] | Mapping[str, Text | None]


class UnknownFieldOrBadValue:
    """No value has this type. mypy shows its name when a dict literal does not match the fields."""


UntypedFields: TypeAlias = Mapping[str, UnknownFieldOrBadValue]
"""Matches a `dict[str, Any]`, such as parsed JSON, but no dict literal, so that a literal's keys are still checked."""


class PilotOptions(TypedDict, total=False):
    """The fields of a `ComputePilotDescription` that `start` takes. Its `name` is the Session's."""

    resource: str | None
    cores: int | None
    memory: Size | None
    gpus: int | Iterable[int | str] | None
    slots_per_gpu: int | None
    gpu_memory: Size | None
    runtime: Duration | None
    idle_timeout: Duration | None
    nodes: int | None
    queue: Text | None
    project: Text | None
    batch_options: BatchOptions | None
    tags: Texts | None
    sandbox: Path | None
    cleanup: bool | None
    python: Path | None
    pre_bootstrap: Texts | None
    access_schema: Literal["local", "ssh"] | None
    scratch: Path | None


class PilotFields(PilotOptions, total=False):
    """The fields of a `ComputePilotDescription` as a dict. None selects a field's default."""

    name: Text | None


class UnitChanges(TypedDict, total=False):
    """The fields of a `ComputeUnitDescription` that may change while a unit waits."""

    priority: int | None
    cores: float | None
    memory: Size | None
    memory_limit: Size | None
    memory_growth: float | None
    gpus: float | None
    gpu_slots: int | None
    gpu_memory: Size | None
    gpu_optional: bool | None
    ranks: int | None
    timeout: Duration | None
    estimate: Duration | None
    grace: Duration | None
    retries: int | None
    restartable: bool | None
    pilot: Uid | None
    tags: Texts | None


class UnitOptions(UnitChanges, total=False):
    """The fields of a `ComputeUnitDescription` that do not say what to run, as `task` and `spawn` take them."""

    environment: Mapping[str, Text] | None
    expand: bool | None
    isolate: bool | None
    pre_exec: Texts | None
    post_exec: Texts | None
    mpi: bool | None
    cwd: Path | None
    stdin: Path | None
    stdout: Path | None
    stderr: Path | None
    cleanup: bool | None
    input_staging: Directives | None
    output_staging: Directives | None
    depends_on: Uids | None
    after_any: Uids | None
    after_failure: Uids | None
    after_start: Uids | None
    checkpoint_signal: int | str | None
    checkpoint_before: Duration | None
    name: Text | None
    metadata: Any
    cache: bool | str | None
    keep_result: bool | None
    inputs: Paths | None
    outputs: Paths | None
    container: Path | None
    scratch: bool | None


class UnitFields(UnitOptions, total=False):
    """The fields of a `ComputeUnitDescription` as a dict. None selects a field's default."""

    executable: Path | None
    arguments: Texts | None
    command: str | None
    function: Callable[..., Any] | None
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    kernel: str | None
