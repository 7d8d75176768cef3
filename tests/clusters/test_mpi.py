"""MPI units on a local pilot."""

import json
import os
import sys

import pytest

from pilot import FAILED, UnitFailed
from pilot.agent.commands.mpi import part
from tests.servers import lacking, require
from tests.support import manager_with

_SHOW = """
import json, os, sys
seen = [os.environ["CUDA_VISIBLE_DEVICES"], sorted(os.sched_getaffinity(0)), sys.argv[1:]]
json.dump(seen, open(os.environ["PILOT_RANK"], "w"))
"""


def test_each_rank_has_its_own_cores_and_gpus_and_the_exact_arguments(session, tmp_path):
    require(lacking(["mpiexec"], "openmpi-bin"))
    manager = manager_with(session, {"cores": 2, "gpus": ["a", "b", "c", "d"]})
    arguments = ["", ":", "-mca", "a b", "$HOME", "'\"", "+\n", "--"]
    unit = {"executable": sys.executable, "arguments": ["-c", _SHOW, *arguments], "cwd": tmp_path}
    manager.submit_units(unit | {"mpi": True, "cores": 2, "gpus": 4}).result()
    gpus, cores, given = zip(*(json.loads((tmp_path / rank).read_text()) for rank in "01"), strict=True)
    assert gpus == ("a,b", "c,d") and given == (arguments, arguments)
    assert len(os.sched_getaffinity(0)) < 2 or (len(cores[0]) == len(cores[1]) == 1 and cores[0] != cores[1])

    around = {"pre_exec": ["echo before; export WORD=x"], "post_exec": ["echo after"], "mpi": True, "ranks": 3}
    assert manager.submit_units(around | {"command": "echo $WORD"}).result().split() == ["before", *"xxx", "after"]
    failing = manager.submit_units({"command": "((PILOT_RANK)) && exit 3; sleep 100", "mpi": True, "cores": 2})
    assert failing.wait() == FAILED and failing.exit_code == 3
    with pytest.raises(UnitFailed):
        manager.submit_units({"executable": "no-such-program", "mpi": True}).result()


def test_a_resource_config_sets_the_launch_line_and_a_kernel_asks_for_mpi(session):
    line = ["env", "PMI_RANK=1", "TOLD={ranks} {nodes} {cores_per_rank} {other}"]
    kernels = {"show": {"executable": "printenv", "mpi": True}}
    session.add_resource_config({"site": {"cores": 4, "mpi_launch": line, "kernels": kernels}})
    manager = manager_with(session, {"resource": "site"})
    unit = manager.submit_units({"kernel": "show", "arguments": ["TOLD", "PILOT_RANK"], "cores": 4, "ranks": 2})
    assert unit.result() == "2 1 2 {other}\n1\n"


@pytest.mark.parametrize(
    ("items", "parts"), [("abcd", ["ab", "cd"]), ("abc", ["a", "bc"]), ("ab", ["a", "a", "b", "b"]), ("", ["", ""])]
)
def test_ranks_share_evenly(items, parts):
    assert [part(items, rank, len(parts)) for rank in range(len(parts))] == parts
