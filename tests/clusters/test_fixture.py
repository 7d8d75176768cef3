"""The faults that other tests cause on the cluster are real."""

import subprocess
import sys

import pytest

from tests.support import eventually

_LISTEN = "import socket, time; server = socket.create_server(('', 7000)); print(flush=True); time.sleep(100)"


def test_the_firewall_is_one_way_and_a_killed_node_comes_back(cluster):
    def connect(source, target):
        cluster.run(source, "timeout", "2", "bash", "-c", f": </dev/tcp/{target}/7000")

    servers = [
        subprocess.Popen([*cluster.on(host, user=True), sys.executable, "-c", _LISTEN], stdout=subprocess.PIPE)
        for host in ("login", "n3")
    ]
    assert [server.stdout.readline() for server in servers] == [b"\n", b"\n"]
    with cluster.firewall():
        connect("login", "n3")
        connect("login2", "login")
        with pytest.raises(RuntimeError, match="124"):
            connect("n1", "login")
    connect("n1", "login")

    job = cluster.run("login2", "sbatch", "--parsable", "--no-requeue", "-wn3", "--wrap=sleep 100", user=True).strip()
    eventually(lambda: cluster.jobs() == {job: "RUNNING"})
    cluster.kill_processes("login")
    cluster.kill_node("n3")
    assert [server.communicate() and server.returncode for server in servers] == [-9, -9]
    eventually(lambda: not cluster.jobs())
    cluster.reset()
    assert cluster.run("login", "srun", "-N3", "id", "-un", user=True).split() == ["ada"] * 3
