"""What Pilot must know of a batch system: its commands, states and variables."""

import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from pilot.launchers.base import JobStatus, Launch
from pilot.model.records import PilotSpec

from .layout import Layout

MEBIBYTE = 1 << 20
_TIMEOUT = 30


class BatchSystem(ABC):
    """The methods give shell lines and read their output. Only `layout` runs commands itself."""

    title: ClassVar[str]
    job_variable: ClassVar[str]  # It holds the id of the job that a process runs in.
    of_a_job: ClassVar[str]  # This matches the names of the variables that describe one job or task.
    of_the_site: ClassVar[tuple[str, ...]]  # These prefixes mark the variables that choose a cluster.
    job_id: ClassVar[str]  # Its first group finds a job's id in the output of `submit` and `find`.
    temporary_refusal: ClassVar[str]  # This matches a refusal after which a later try may succeed.
    lost_reply: ClassVar[str]  # This matches a failure after which the job may exist.
    unlisted_timeout: ClassVar[float] = 5.0  # A job that has not been listed for this many seconds counts as gone.
    # Whether the system passes the environment to the job and its tasks, writes the log as the job runs, ends all the
    # job's processes and says how the job ended. If not, Pilot's scripts do that.
    manages_jobs: ClassVar[bool] = False
    joins_words: ClassVar[bool] = False  # A shell reads the words that follow a node's `start`, as with rsh.
    node_variable: ClassVar[str] = ""  # It holds the node's name, for a line of `steps` that covers several nodes.

    def current_job(self, environment: Mapping[str, str]) -> str | None:
        return environment.get(self.job_variable) or None

    def outside_any_job(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A job that is submitted from within another must not inherit that job's variables."""
        if self.current_job(environment) is None:
            return dict(environment)
        return {name: value for name, value in environment.items() if not re.match(self.of_a_job, name)}

    def survey(self, spec: PilotSpec) -> str:
        """A shell line whose output `submit` gets as `site`, or nothing."""
        return ""

    @abstractmethod
    def submit(self, launch: Launch, folder: str, script: str, site: str) -> str:
        """A shell line that queues the file `script` under the pilot's uid. It runs in `folder`, which holds that file.

        Raise PilotException if the system cannot be asked for such a job.
        """

    @abstractmethod
    def find(self, name: str) -> str:
        """A shell line that prints the user's job of this name, and fails only if it cannot tell."""

    @abstractmethod
    def listing(self, jobs: Collection[str]) -> str:
        """A shell line that asks about all these jobs at once."""

    @abstractmethod
    def states(self, output: str, failed: bool) -> dict[str, JobStatus] | None:
        """The jobs in both output streams of `listing`, or None if it got no answer. A crashed job is cancelled."""

    @abstractmethod
    def cancel(self, job: str) -> str:
        """A shell line that asks the system to end the job."""

    @abstractmethod
    def layout(self, environment: Mapping[str, str], spec: PilotSpec) -> Layout:
        """What the current job holds. The first node is the one that runs the job's script."""

    def steps(self, layout: Layout, program: list[str]) -> list[list[str]]:
        """The commands that together run `program` once on each node. They add the node's name, if they know it."""
        first, *others = layout.nodes
        quoted = [shlex.quote(word) for word in program] if self.joins_words else program
        return [[*program, first.name], *([*node.start, *quoted, node.name] for node in others)]

    def step_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return dict(environment)


def own_options(spec: PilotSpec) -> list[str]:
    """The user's `batch_options`, as words."""
    return [word for each in spec.batch_options for word in _words(each)]


def _words(option: str) -> list[str]:
    """`--name=any text` is one word; `-C gpu` and `--qos high` are two; `-C gpu --exclusive` is three."""
    if re.match(r"--[\w-]+=|[^-]", option):
        return [option]
    flags = re.split(r"\s+(?=--?[a-zA-Z])", option)
    return [word for flag in flags for word in (_words(flag) if len(flags) > 1 else flag.split(None, 1))]


def flags(pairs: Mapping[str, object], own: Sequence[str] = ()) -> list[str]:
    """Each flag with its value, unless it has none or is among the user's `own`."""
    return [word for flag, value in pairs.items() if value and flag not in own for word in (flag, str(value))]


def gpu_count(spec: PilotSpec) -> int:
    """How many GPUs to ask for. A list of ids names devices that the batch system does not manage."""
    return spec.gpus if isinstance(spec.gpus, int) else 0


def output_of(*command: str) -> str:
    """What a command prints on both streams, or nothing if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout + done.stderr


def seconds_in(text: str) -> float | None:
    """The seconds in `[[[days:]hours:]minutes:]seconds`, or None if it is no such time."""
    if not re.fullmatch(r"\d*(:\d*){0,3}(\.\d+)?", text):
        return None
    parts = zip((1, 60, 3600, 86400), reversed(text.split(":")), strict=False)
    return sum(unit * float(part or 0) for unit, part in parts) or None


def bytes_in(text: str) -> int | None:
    """The bytes in a size such as `512M` or `4gb`, or None if it is no such size."""
    found = re.fullmatch(r"(\d+(?:\.\d*)?)([kmgtp]?)b?", text.lower())
    return int(float(found[1]) * 1024 ** " kmgtp".index(found[2] or " ")) if found else None
