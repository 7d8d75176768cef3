"""The fields that describe a pilot and a unit.

Each is declared as `Attribute[what it holds, what it accepts]`. The first type comes from `fields.py` and checks the
value. The second must match the field's entry in `hints.py`.
"""

# A default is a plain value, which mypy would compare with Attribute itself.
# mypy: disable-error-code="assignment, arg-type"

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from pydantic import Field

from . import fields as f
from . import hints as h
from .base import Attribute, Description


class ComputePilotDescription(Description):
    """The resources that a pilot should get hold of, as keywords or as a dict of them.

    None selects a field's default. A value that is refused raises BadParameter.
    """

    resource: Attribute[f.NonEmptyText, str] = "localhost"
    """Where it runs: "slurm", "sge", "pbs", "lsf", "allocation", "ssh://HOST" or the label of a resource config.

    A batch system on another host is named as in "slurm+ssh://HOST". Default: "localhost".
    """
    cores: Attribute[f.Positive | None, int] = None
    """The number of cores, in total over its nodes. Default: all that it is allowed to use."""
    memory: Attribute[f.Size | None, h.Size] = None
    """Memory in bytes, or text such as "64G", in total over its nodes. Default: all that it is allowed to use."""
    gpus: Attribute[f.Devices, int | Iterable[int | str]] = None
    """A number of GPUs, which must be there, or a list of device ids, which is trusted. Default: all visible."""
    slots_per_gpu: Attribute[f.Positive, int] = 1
    """How many slots each GPU has, for units that ask for `gpu_slots`. Default: 1."""
    gpu_memory: Attribute[f.Size | None, h.Size] = None
    """The memory of each GPU, in bytes or as text such as "16G". Default: detected."""
    runtime: Attribute[f.Minutes | None, h.Duration] = None
    """Its wall time in minutes, or as a timedelta or text such as "2h". Default: no limit."""
    idle_timeout: Attribute[f.Duration | None, h.Duration] = None
    """Seconds without work after which it ends, or text such as "10m". Default: 60, or 300 in a batch system.

    A local pilot also stays while a script is attached.
    """
    nodes: Attribute[f.Positive | None, int] = None
    """The number of nodes to ask a batch system for."""
    queue: Attribute[f.NonEmptyText | None, h.Text] = None
    """The batch system's queue or partition."""
    project: Attribute[f.NonEmptyText | None, h.Text] = None
    """The account that the batch system charges."""
    batch_options: Attribute[f.BatchOptions, h.BatchOptions] = Field(default_factory=list)
    """Further flags for the batch system, as a list, a line or a dict."""
    name: Attribute[f.Label | None, h.Text] = None
    """A name by which a unit's `pilot` field can choose it."""
    tags: Attribute[f.Labels, h.Texts] = Field(default_factory=list)
    """Labels by which a unit's `tags` field can choose it."""
    sandbox: Attribute[f.NonEmptyText | None, h.Path] = None
    """The folder that holds its units' sandboxes. Default: the Session's folder."""
    cleanup: Attribute[bool, bool] = False
    """Whether to remove the sandboxes of its Done units when it ends. Default: False."""
    python: Attribute[f.NonEmptyText | None, h.Path] = None
    """The interpreter that runs its agent. Default: this one."""
    pre_bootstrap: Attribute[f.Texts, h.Texts] = Field(default_factory=list)
    """Shell lines to run before its agent starts, such as "module load python"."""
    access_schema: Attribute[Literal["local", "ssh"] | None, Literal["local", "ssh"]] = None
    """How to reach the resource: "local" if this script runs on its host, or "ssh". Default: as `resource` says."""
    scratch: Attribute[f.NonEmptyText | None, h.Path] = None
    """The folder on each node's own disk for units with `scratch`. Variables in it, as in "$TMPDIR", expand there.

    Default: the node's folder for temporary files.
    """

    if TYPE_CHECKING:

        def __init__(
            self, fields: h.PilotFields | h.UntypedFields | None = None, /, **more: Unpack[h.PilotFields]
        ) -> None: ...


class ComputeUnitDescription(Description):
    """One piece of work and what it needs, as keywords or as a dict of them.

    Set exactly one of `executable`, `command`, `function` and `kernel`. None selects a field's default. A value that
    is refused raises BadParameter.
    """

    executable: Attribute[f.FileName | None, h.Path] = None
    """The program to run. It is started without a shell."""
    arguments: Attribute[f.Arguments, h.Texts] = Field(default_factory=list)
    """Arguments for the `executable` or `kernel`. They arrive unchanged, and numbers and paths become text."""
    environment: Attribute[f.Environment, Mapping[str, h.Text]] = Field(default_factory=dict)
    """Variables to add to the environment that the pilot was started in."""
    expand: Attribute[bool, bool] = False
    """Whether to replace `$VAR` and `${VAR}` in `arguments` and `environment`. Default: False."""
    command: Attribute[f.NonEmptyText | None, str] = None
    """A line for bash to run."""
    function: Attribute[Callable[..., Any] | None, Callable[..., Any]] = None
    """A Python function to call in a worker process."""
    args: Attribute[tuple[Any, ...], Sequence[Any]] = ()
    """Positional arguments for the `function`. A unit among them is a dependency, and arrives as its result."""
    kwargs: Attribute[dict[str, Any], Mapping[str, Any]] = Field(default_factory=dict)
    """Keyword arguments for the `function`. A unit among them is a dependency, and arrives as its result."""
    isolate: Attribute[bool, bool] = False
    """Whether the `function` gets a fresh worker process instead of a reused one. Default: False."""
    kernel: Attribute[f.Label | None, str] = None
    """The name of a program in the pilot's resource config."""
    pre_exec: Attribute[f.Texts, h.Texts] = Field(default_factory=list)
    """Bash lines to run before the program, or before a function's worker. A line that fails, fails the unit."""
    post_exec: Attribute[f.Texts, h.Texts] = Field(default_factory=list)
    """Bash lines to run after the program, even if that failed. A line that fails, fails the unit."""
    cores: Attribute[f.Amount, float] = 1
    """The number of cores to book and pin it to. It may be a fraction or 0. Default: 1."""
    memory: Attribute[f.Size, h.Size] = 0
    """The memory to book, in bytes or as text such as "4G". Only `memory_limit` limits its use. Default: 0."""
    memory_limit: Attribute[f.Size | None, h.Size] = None
    """The memory use above which it is killed, in bytes or as text such as "4G". Default: no limit."""
    gpus: Attribute[f.Amount, float] = 0
    """The number of whole GPUs to book, or a fraction of one. Default: 0."""
    gpu_slots: Attribute[f.Count, int] = 0
    """The number of slots to book on one GPU; see the pilot's `slots_per_gpu`. Default: 0."""
    gpu_memory: Attribute[f.Size, h.Size] = 0
    """The memory to book on each of its GPUs, in bytes or as text such as "2G". Default: 0."""
    gpu_optional: Attribute[bool, bool] = False
    """Whether to run without a GPU when none is free. Default: False."""
    mpi: Attribute[bool, bool] = False
    """Whether to start the program with MPI. Default: False."""
    ranks: Attribute[f.Positive | None, int] = None
    """The number of MPI ranks. Default: `cores`."""
    cwd: Attribute[f.NonEmptyText | None, h.Path] = None
    """The folder to run in. A relative path starts from the submitter's folder.

    Default: its sandbox for a command, and the submitter's folder for a function.
    """
    stdin: Attribute[f.FileName | None, h.Path] = None
    """A file to read standard input from, relative to `cwd`. Default: no input."""
    stdout: Attribute[f.FileName | None, h.Path] = None
    """A file to write standard output to, relative to `cwd`. Default: STDOUT in its sandbox."""
    stderr: Attribute[f.FileName | None, h.Path] = None
    """A file to write standard error to, relative to `cwd`. Default: STDERR in its sandbox."""
    cleanup: Attribute[bool, bool] = False
    """Whether to remove its sandbox once it is Done. Default: False."""
    input_staging: Attribute[f.Directives, h.Directives] = Field(default_factory=list)
    """Files to bring in before it runs: paths, "source > target", dicts, or another unit's `file(name)`."""
    output_staging: Attribute[f.Directives, h.Directives] = Field(default_factory=list)
    """Files to bring back after it has run: paths, "source > target", or dicts. Sources may have wildcards."""
    depends_on: Attribute[f.Uids, h.Uids] = Field(default_factory=list)
    """Units or uids that must be Done first. If one fails or is cancelled, this unit is Canceled."""
    after_any: Attribute[f.Uids, h.Uids] = Field(default_factory=list)
    """Units or uids that must have ended first, in any state."""
    after_failure: Attribute[f.Uids, h.Uids] = Field(default_factory=list)
    """Units or uids that must have Failed first. If one ends otherwise, this unit is Canceled."""
    after_start: Attribute[f.Uids, h.Uids] = Field(default_factory=list)
    """Units or uids that must have started first. If one never can, this unit is Canceled."""
    retries: Attribute[f.Count, int] = 0
    """How many more tries it gets after failures of its own. Default: 0."""
    timeout: Attribute[f.TimeLimit | None, h.Duration] = None
    """The longest that one try may take, in seconds or as text such as "5m". Default: no limit."""
    restartable: Attribute[bool, bool] = True
    """Whether it may run again after its pilot is lost. Default: True."""
    checkpoint_signal: Attribute[f.Signal | None, int | str] = None
    """A signal, such as "USR1", that it gets before its pilot ends. It then runs again in the same sandbox."""
    checkpoint_before: Attribute[f.TimeLimit | None, h.Duration] = None
    """Seconds before the pilot's end at which `checkpoint_signal` is sent, or text such as "5m".

    Default: 60, or a quarter of a short pilot's runtime.
    """
    name: Attribute[f.Label | None, h.Text] = None
    """Your own name for it, shown in listings. A task's units are named after its function."""
    priority: Attribute[f.Priority, int] = 0
    """Units with a higher priority go first. Default: 0."""
    estimate: Attribute[f.Duration | None, h.Duration] = None
    """Its expected run time, in seconds or as text such as "10m".

    An estimate lets it backfill, and keeps it off pilots that are about to end.
    """
    pilot: Attribute[f.Uid | None, h.Uid] = None
    """The only pilot that it may run on, as a handle, uid or name. Default: any of its manager's."""
    tags: Attribute[f.Labels, h.Texts] = Field(default_factory=list)
    """Tags that its pilot must have."""
    metadata: Attribute[f.Metadata, Any] = Field(default_factory=dict)
    """Any JSON value of your own, up to 256 KiB. A dict's keys become columns of `records()`."""
    cache: Attribute[bool | str, bool | str] = False
    """Whether to reuse the outcome of equal work instead of running. Text gives your own key. Default: False."""
    keep_result: Attribute[bool, bool] = True
    """If False, its result is deleted once the units that need it have ended. Default: True."""
    grace: Attribute[f.Duration | None, h.Duration] = None
    """The time from SIGTERM to SIGKILL when it is stopped, in seconds or as text such as "1m". Default: 3 s.

    In a function, SIGTERM raises SystemExit, so that `finally` blocks run.
    """
    memory_growth: Attribute[f.Factor, float] = 1
    """After a try that ran out of memory, the next has `memory` and `memory_limit` times this. Default: 1.

    They grow up to what a pilot has. The further tries are those that `retries` allows.
    """
    inputs: Attribute[f.Paths, h.Paths] = Field(default_factory=list)
    """Files or folders that it reads where they are. It waits for the earlier units that have them as `outputs`.

    Their contents count for `cache`. An `Input` among its arguments is added to them.
    """
    outputs: Attribute[f.Paths, h.Paths] = Field(default_factory=list)
    """Files or folders that it writes where they are. It fails unless it writes each of them.

    With `cache`, it runs again unless they are as it left them. An `Output` among its arguments is added to them.
    """
    container: Attribute[f.Image | None, h.Path] = None
    """The path of an Apptainer image in which it runs. A function runs on the image's `python3`. Default: none."""
    scratch: Attribute[bool, bool] = False
    """Whether it runs in a folder on its node's own disk, which is removed afterwards. Default: False.

    `input_staging` fills that folder, and only what `output_staging` names is kept.
    """

    if TYPE_CHECKING:

        def __init__(
            self, fields: h.UnitFields | h.UntypedFields | None = None, /, **more: Unpack[h.UnitFields]
        ) -> None: ...
