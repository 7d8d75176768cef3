"""The words and variables that start an MPI unit's ranks, each on its own cores and GPUs. No I/O."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_ACROSS_NODES = (
    *("srun", "--overlap", "--whole", "--cpu-bind=none", "--kill-on-bad-exit", "--export=ALL"),
    *("--ntasks={ranks}", "--distribution=arbitrary", "--nodelist={hosts}"),
)
# mpiexec would spread the ranks over any Slurm job that it finds itself in.
_ON_ONE_NODE = ("env", "-u", "SLURM_JOBID", "-u", "SLURM_NODELIST", "mpiexec", "-n", "{ranks}")
_PLACEHOLDER = re.compile(r"\{(ranks|hosts|nodes|cores_per_rank)\}")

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

# mpiexec takes words such as ":" and "-mca" for its own wherever they stand, so the unit's get a "+" in front.
_MARK_WORDS = 'n=$1; shift; words=("${@:n+1}"); exec "${@:1:n}" "${words[@]/#/+}"'
# Arguments: the GPU variable, the number of ranks, "cores/GPUs" for each rank, the program.
_BECOME_RANK = (
    "rank=${OMPI_COMM_WORLD_RANK:-${PMIX_RANK:-${PMI_RANK:-${PALS_RANKID:-$SLURM_PROCID}}}}; "
    '[ -n "$rank" ] || { echo "mpi_launch gave this process no rank" >&2; exit 1; }; '
    "share=${@:rank+3:1}; cores=${share%%/*}; "
    "unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL; "
    'export "$1=${share#*/}" PILOT_RANK=$rank; shift $(($2 + 2)); '
    '[ -z "$cores" ] || taskset -pc $cores $$ >/dev/null; exec -- "${@#+}"'
)


class Share(NamedTuple):
    """An MPI unit's part of one node."""

    host: str
    ranks: int
    cores: Sequence[int]  # This is empty if units run unpinned.
    gpus: Sequence[str]


def part(items: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    """One rank's even part. Where there are fewer items than ranks, neighbours share one."""
    first = rank * len(items) // ranks
    return items[first : max(first + 1, (rank + 1) * len(items) // ranks)]


def launcher(shares: Sequence[Share], threads: int, gpu_variable: str, line: Sequence[str] = ()) -> list[str]:
    """The words before the program. Ranks are numbered in the order of `shares`. `line` is the user's mpi_launch."""
    hosts = [share.host for share in shares for _ in range(share.ranks)]
    values = {"ranks": len(hosts), "hosts": ",".join(hosts), "nodes": len(shares), "cores_per_rank": threads}
    line = line or (_ACROSS_NODES if len(shares) > 1 else _ON_ONE_NODE)
    words = [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in line]
    words += ["bash", "-c", _BECOME_RANK, "rank", gpu_variable, str(len(hosts))]
    words += [
        "/".join(",".join(map(str, part(items, rank, share.ranks))) for items in (share.cores, share.gpus))
        for share in shares
        for rank in range(share.ranks)
    ]
    return ["bash", "-c", _MARK_WORDS, "mpi", str(len(words)), *words]
