"""The command line on a real Slurm and sshd."""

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

        across = ["--pilot-gpus", "4", "--max-pilots", "1", "--ranks", "2", "--cores", "2", "--gpus", "4"]
        show = ["sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"]
        places = pilot("run", "--db", "managed", "--on", "slurm", "--nodes", "2", *across, "--", *show)
        assert sorted(places.splitlines()) == ["n1 0,1", "n2 0,1"]


def test_a_sweep_runs_over_ssh(cli, mongo_url, serve_ssh):
    server = serve_ssh()
    sweep = ["--range", "1-2", "-k", "--", "sh", "-c", "echo {} $HOME"]
    shown = cli("run", "--db", mongo_url, "--on", "ssh://testhost", *sweep).stdout
    assert shown == f"1 {server.home}\n2 {server.home}\n"
