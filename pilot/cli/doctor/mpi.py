"""Proves that an MPI unit's ranks form one world. With the wrong launcher, each runs alone as rank 0 of 1."""

import re

from .findings import Finding

# Each rank prints its rank, the world's size, and a sum that needs a message from every rank.
_IN_C = r"""#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
  int rank, size, own, sum;
  char host[256] = "";
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  own = rank + 1;
  MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  gethostname(host, 255);
  printf("rank %d of %d sum %d on %s\n", rank, size, sum, host);
  return MPI_Finalize();
}"""
_IN_PYTHON = r"""import os, socket
from mpi4py import MPI
world = MPI.COMM_WORLD
line = f"rank {world.rank} of {world.size} sum {world.allreduce(world.rank + 1)} on {socket.gethostname()}\n"
os.write(1, line.encode())"""
# It prints each way that exists there. An MPI library may have `mpicc` and no headers, or the node no compiler.
_FIND_WAYS = """printf %s "$1" >world.c; mpicc world.c -o world >&2 && echo mpicc
"$2" -c 'import mpi4py' && echo mpi4py; true"""
_MEND = (
    "Have the launcher suit the MPI library: set SLURM_MPI_TYPE (see `srun --mpi=list`) in `pre_bootstrap`, or "
    "`mpi_launch` in the resource config."
)


def search_command(python: str) -> dict[str, object]:
    """The fields of a unit that builds the C program in its sandbox, and prints the names of the usable programs."""
    return {"executable": "bash", "arguments": ["-c", _FIND_WAYS, "doctor", _IN_C, python]}


def programs(python: str, sandbox: str) -> dict[str, dict[str, object]]:
    """The fields of a unit for each name that the search may print."""
    return {
        "mpicc": {"executable": f"{sandbox}/world"},
        "mpi4py": {"executable": python, "arguments": ["-c", _IN_PYTHON]},
    }


def judge(way: str, ranks: int, output: str, failure: str | None) -> Finding:
    """`failure` is the reason of a unit that is not Done."""
    lines = re.findall(r"rank (\d+) of (\d+) sum (\d+) on (\S+)", output)
    wanted = [(rank, ranks, ranks * (ranks + 1) // 2) for rank in range(ranks)]
    if failure is not None:
        return Finding("MPI", "problem", f"{ranks} ranks of a program ({way}) failed: {failure}", _MEND)
    if sorted(tuple(map(int, line[:3])) for line in lines) == wanted:
        hosts = ", ".join(sorted({line[3] for line in lines}))
        return Finding("MPI", "ok", f"{ranks} ranks on {hosts} form one world ({way})")
    seen = ", ".join(sorted({f"rank {rank} of {size}" for rank, size, _, _ in lines})) or "nothing"
    return Finding("MPI", "problem", f"{ranks} ranks ({way}) do not form one world: they say {seen}", _MEND)
