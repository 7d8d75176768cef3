"""The words and variables that start an MPI unit's ranks, each on its own cores and GPUs. No I/O."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pilot.launchers.batch.layout import Layout

T = TypeVar("T")

_START, _RANK = (os.path.join(os.path.dirname(__file__), name) for name in ("mpi_start.sh", "mpi_rank.sh"))
_PLACEHOLDER = re.compile(r"\{(ranks|hosts|nodes|cores_per_rank)\}")
# mpi_rank.sh sets variables that make a library fail where it would run as rank 0 of 1. Its message then has these.
# MPICH 5 does not name the variable, but gives an error without a text at the start of its initialization.
_WRONG_LIBRARY = {
    rb"not_launched_for_open_mpi": "Open MPI",
    rb"MPIR_CVAR_NOLOCAL|MPII_Init_thread\(\d+\)\.*: *\n\(unknown\)\(\)": "MPICH or a library built on it",
}

# The pilot has counted and chosen the cores. As variables, these settings do no harm to another kind of MPI.
DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "I_MPI_PIN": "0",
}


class Share(NamedTuple):
    """An MPI unit's part of one node."""

    name: str  # The batch system's name for the node.
    host: str
    ranks: int
    cores: Sequence[int]  # This is empty if units run unpinned.
    gpus: Sequence[str]


def part(items: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    """One rank's even part. Where there are fewer items than ranks, neighbours share one."""
    first = rank * len(items) // ranks
    return items[first : max(first + 1, (rank + 1) * len(items) // ranks)]


def launcher(
    shares: Sequence[Share], threads: int, gpu_variable: str, program: str, line: Sequence[str], job: Layout | None
) -> list[str]:
    """The words before the program. Ranks are numbered in the order of `shares`. `line` is the user's mpi_launch.

    The library is known only after the unit's `pre_exec`, so mpi_start.sh makes the choice among the lines.
    """
    names = [share.name for share in shares for _ in range(share.ranks)]
    values = {"ranks": len(names), "hosts": ",".join(names), "nodes": len(shares), "cores_per_rank": threads}
    starter = job and job.ranks
    system_line = (starter.line_with_gpus if any(share.gpus for share in shares) else starter.line) if starter else ()

    def filled(words: Sequence[str]) -> list[str]:
        return [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in words]

    rank = ["bash", _RANK, gpu_variable, str(len(names))] + [
        "/".join([*(",".join(map(str, part(each, rank, share.ranks))) for each in (share.cores, share.gpus)), host])
        for share in shares
        for host in [share.host if len(shares) > 1 else ""]
        for rank in range(share.ranks)
    ]
    settings = {
        "program": [program],
        "ranks": [str(len(names))],
        "places": [f"{share.name}:{share.ranks}" for share in shares],
        "own_line": filled(line),
        "system_line": filled(system_line),
        "kinds": starter.kinds if starter else [],
        "default_kind": [starter.default if starter else ""],
        "remote": [job.remote if job else ""],
        "rank_words": [str(len(rank))],
    }
    assignments = "".join(f"pilot_{name}=({shlex.join(words)}); " for name, words in settings.items())
    return ["bash", "-c", f"{assignments}. {shlex.quote(_START)}", "mpi", *rank]


def wrong_library(stderr: bytes) -> str | None:
    """The reason, if the ranks were stopped since each would have run alone."""
    library = next((name for mark, name in _WRONG_LIBRARY.items() if re.search(mark, stderr)), None)
    return library and (
        f"its program uses {library}, but was launched for another MPI library, so each rank would have run alone. "
        "Put the mpiexec of its library first on PATH, for example in `pre_exec`, or mend `mpi_launch`"
    )
