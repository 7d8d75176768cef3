"""What the tests' scripts use to look at the cluster."""

import subprocess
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
