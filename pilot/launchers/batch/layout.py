"""What a batch job holds, in terms that name no batch system. The job's first process writes it, and agents read it."""

from msgspec import Struct

LAYOUT_VARIABLE = "PILOT_LAYOUT"  # It holds the path of the layout's file.
NODE_VARIABLE = "PILOT_NODE"  # It holds the name of the node, if this process is to be that node's agent.
TAG_VARIABLE = "PILOT_NODE_TAG"  # Every process below a node's agent has the same value.


class JobNode(Struct):
    """One node's part of a job. None means that the batch system does not say."""

    name: str
    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None
    start: list[str] = []  # These words run a program on the node, within the job.


class RankStarter(Struct):
    """A batch system's own way to start MPI ranks. Its lines have the placeholders of `mpi_launch`."""

    line: list[str]
    line_with_gpus: list[str]  # It is empty if one line cannot give each node all its GPUs.
    kinds: list[str]  # These are the PMI types that `--mpi=` takes.
    default: str


class Layout(Struct):
    system: str
    nodes: list[JobNode]
    ends: float | None = None  # The end of the wall time, in seconds since the epoch.
    masks_gpus: bool = False  # The system sets a variable such as CUDA_VISIBLE_DEVICES whenever it gives GPUs.
    dropped: str = "$^"  # Units must not see the variables that match this.
    variables: dict[str, str] = {}  # Units get these.
    ranks: RankStarter | None = None
    remote: str = ""  # This program runs a command on another node, with the arguments of `rsh`.
