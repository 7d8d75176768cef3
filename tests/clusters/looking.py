"""What the tests' scripts use to look at the cluster."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from pilot.managed_db import control

ALLREDUCE = """
import os, socket
from mpi4py import MPI
world = MPI.COMM_WORLD
total = world.allreduce(world.rank + 1)
seen = world.gather((socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]))
if world.rank == 0:
    print(repr((total, seen)))
"""

_TOOLS = (Path(__file__).parents[2] / ".tools").resolve()
# The variables that make a unit use each library, as `module load` would. mpi4py works with all three.
MPI_LIBRARIES = {"Open MPI 4": {}} | {
    name: {"PATH": f"{_TOOLS / folder}/bin:{os.environ['PATH']}", "MPI4PY_LIBMPI": f"{_TOOLS / folder}/lib/libmpi.so"}
    for name, folder in (("Open MPI 5", "openmpi"), ("MPICH", "mpich"))
}


def missing_mpi():
    """Why MPI_LIBRARIES cannot be used here, or None."""
    if not all((_TOOLS / folder / ".complete").exists() for folder in ("openmpi", "mpich")):
        return "No MPICH and Open MPI 5 here: make .tools/mpich .tools/openmpi"
    return None if find_spec("mpi4py") else "No mpi4py here: pip install mpi4py"


def sh(line):
    return subprocess.run(line, shell=True, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def queued():
    return sh("squeue --noheader --format=%i").split()


def password_sightings(*folders):
    """The command lines, environments and files that hold the managed store's password, but for its own keeping."""
    password = urlsplit(control.url()).password
    processes = (each.info for each in psutil.process_iter(["cmdline", "environ"]))
    found = [each["cmdline"] for each in processes if password in str(each)]
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        is_private_keeping = path.name.endswith(("ticket", "password")) and not path.stat().st_mode & 0o077
        if not is_private_keeping and "mongodb/data" not in str(path) and password.encode() in path.read_bytes():
            found.append(path)
    return found
