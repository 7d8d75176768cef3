"""The command line on the login node of a real Slurm."""

import sys

import pytest

from tests.servers import require, slurm


def test_a_sweep_runs_on_slurm(tmp_path):
    require(slurm.missing())
    with slurm.Slurm() as cluster:

        def pilot(*arguments):
            return cluster.run("login", sys.executable, "-m", "pilot", *arguments, cwd=tmp_path, timeout=150)

        assert "partitions for --queue" in pilot("doctor")
        sweep = ["--range", "1-4", "-k", "--", "sh", "-c", "echo {} $(hostname | cut -c1) $PWD"]
        with pytest.raises(RuntimeError, match="--db managed"):
            pilot("run", "--on", "slurm", *sweep)
        options = ["--db", "managed", "--name", "night", "--on", "slurm", "--nodes", "2", "--runtime", "10m"]
        with pytest.raises(RuntimeError, match=r"(?is)exited with 2.*partition"):
            pilot("run", *options, "--queue", "no-such-queue", *sweep)
        assert pilot("run", *options, *sweep) == "".join(f"{n} n {tmp_path}\n" for n in range(1, 5))
