"""Pilots behind a real sshd."""

import json
import os
import re
import signal
import sys
import time

import psutil
import pytest

from pilot import ACTIVE, DONE, FAILED, BadParameter, PilotManager, Session
from pilot.launchers.ssh.shell import ssh_prefix
from pilot.managed_db import control
from pilot.model.records import PilotSpec
from tests.clusters.looking import password_sightings
from tests.servers import program, require
from tests.servers import sshd as sshd_server
from tests.support import eventually, is_running, manager_with, run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*has no password")


def test_the_tunnel_comes_back_and_a_killed_agent_leaves_nothing(serve_ssh, mongo_url, name, tmp_path):
    sshd = serve_ssh()
    with Session(mongo_url, name=name) as session:
        manager = manager_with(session, {"resource": "ssh://testhost", "cores": 1, "sandbox": "~/sand boxes"})
        (pilot,) = manager.get_pilots()
        unit = manager.submit_units({"command": "echo $HOME; pwd"})
        assert unit.result().splitlines() == [str(sshd.home), unit.sandbox]
        assert unit.sandbox.startswith(f"{sshd.home}/sand boxes/")

        sshd.drop_connections()
        assert manager.submit_units({"executable": "true"}).wait() == DONE
        os.kill(session.status()["service"]["pid"], signal.SIGKILL)
        assert manager.submit_units({"executable": "true"}).wait() == DONE
        assert pilot.state == ACTIVE

        told = tmp_path / "pids"
        line = f"echo $$ >{told}; exec sleep 100"
        unit = manager.submit_units({"command": line, "restartable": False})
        sleeper = int(eventually(lambda: told.exists() and told.read_text()))
        agent_and_supervisor = [each.pid for each in psutil.Process(sleeper).parents()[:2]]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in agent_and_supervisor:
                os.kill(pid, number)
        assert pilot.wait() == FAILED and unit.wait() == FAILED
        assert not is_running(sleeper)
    assert not list(sshd.home.rglob("ticket"))


def test_a_package_that_the_host_lacks_runs_there(serve_ssh, mongo_url, name, tmp_path):
    require(sshd_server.missing(private=True))
    (package := tmp_path / "laptop/analysis").mkdir(parents=True)
    (package / "__init__.py").write_text("from .fit import slope\n")
    (package / "tables.py").write_text("SCALE = 3\n")
    (package / "fit.py").write_text(
        "import os\ndef slope(x):\n    from . import tables\n    return tables.SCALE * x, os.path.exists(__file__)\n"
    )
    serve_ssh(private=package.parent)
    source = f"""
        import analysis, pilot
        with pilot.Session({mongo_url!r}, name={name!r}) as session:
            manager = pilot.UnitManager(session)
            manager.add_pilots(pilot.PilotManager(session).submit_pilots(dict(resource="ssh://testhost", cores=1)))
            print(pilot.task(analysis.slope).distribute_and_wait(2))
    """
    assert run_script(package.parent, source) == "(6, False)\n"


def test_the_tunnel_works_through_a_connection_that_the_user_opened(serve_ssh, mongo_url, name, pilot_home):
    sshd = serve_ssh()
    with open(sshd.config, "a") as config:
        config.write(f"ControlMaster auto\nControlPersist 100\nControlPath {pilot_home}/ssh\n")
    sshd.run("true")
    (sshd.folder / "user_key").unlink()  # as after a second factor, there is no other way in
    with Session(mongo_url, name=name) as session:
        manager = manager_with(session, {"resource": "ssh://testhost"})
        assert manager.submit_units({"executable": "true"}).wait() == DONE
        os.kill(session.status()["service"]["pid"], signal.SIGKILL)
        assert manager.submit_units({"executable": "true"}).wait() == DONE
        (plan,) = pilot_home.rglob("tunnel")
        port = json.loads(plan.read_text())["port"]
    eventually(lambda: all(each.laddr.port != port for each in psutil.net_connections() if each.status == "LISTEN"))


def test_a_host_without_pilot_or_without_entry_says_what_to_do(serve_ssh, mongo_url, name):
    serve_ssh()
    with Session(mongo_url, name=name) as session:
        bare, locked = PilotManager(session).submit_pilots(
            [{"resource": "ssh://testhost", "python": "/bin/false"}, {"resource": "ssh://nobody@testhost"}]
        )
        assert bare.wait() == FAILED
        assert re.search(
            r"pip wheel .* && ssh testhost 'cat > (\S+) && /bin/false -m pip install ./\1' < \1", bare.reason
        )
        assert locked.wait() == FAILED and "Permission denied" in locked.reason


def test_slurm_over_ssh_reaches_a_managed_store_that_stays_on_loopback(cluster, serve_ssh, mongo_url, name, pilot_home):
    sshd = serve_ssh(cluster=cluster)
    wanted = {"resource": "slurm+ssh://testhost", "nodes": 2, "cores": 4, "python": sys.executable}
    with Session(mongo_url, name=name) as session, pytest.raises(BadParameter, match="has no password"):
        PilotManager(session).submit_pilots(wanted)
    with Session("managed") as session:
        manager = manager_with(session, wanted)
        everywhere = {"command": "echo $(hostname) $(taskset -p $$ | cut -d: -f2)", "mpi": True, "cores": 4}
        places = manager.submit_units(everywhere).result().splitlines()
        assert sorted(place.split()[0] for place in places) == ["n1", "n1", "n2", "n2"]
        assert len(set(places)) == 4 or len(os.sched_getaffinity(0)) < 2
        sshd.drop_connections()
        assert manager.submit_units(everywhere).wait() == DONE
        assert not control.status().exposed
        assert password_sightings(pilot_home, sshd.folder, cluster.folder) == []
    assert not cluster.jobs()


def test_a_job_outlasts_a_broken_link_to_its_cluster(cluster, serve_ssh, tmp_path, monkeypatch):
    monkeypatch.setenv("PILOT_LEASE", "1")
    sshd = serve_ssh(cluster=cluster)
    refuse = f"type filter hook input priority 0; tcp dport {sshd.port} reject with tcp reset;"
    with Session("managed") as session:
        manager = manager_with(session, {"resource": "slurm+ssh://testhost", "cores": 1, "python": sys.executable})
        (pilot,) = manager.get_pilots()
        unit = manager.submit_units({"command": f"cd {tmp_path}; echo >>ran; until [ -e cut ]; do sleep 0.1; done"})
        eventually((tmp_path / "ran").exists)
        cluster.run("login", program("nft"), f"table ip down {{ chain inbound {{ {refuse} }}; }}")
        try:
            (tmp_path / "cut").touch()
            eventually(lambda: "cannot be reached for now" in (pilot.reason or ""))
            time.sleep(8)  # longer than the six leases of a silent agent
        finally:
            cluster.run("login", program("nft"), "delete table ip down")
        assert unit.wait() == DONE and (tmp_path / "ran").read_text() == "\n"
        assert manager.submit_units({"command": "true"}).wait() == DONE and pilot.state == ACTIVE


def test_resource_urls():
    def tail(resource, **fields):
        return [word for word in ssh_prefix(PilotSpec(resource, **fields))[2:] if not word.startswith("-o")]

    assert tail("ssh://Big-Iron") == ["Big-Iron"]
    assert tail("slurm+ssh://ada@[::1]:22", user_id="other") == ["-l", "ada", "-p", "22", "::1"]
    assert tail("ssh://host", user_id="ada", user_key="/key") == ["-l", "ada", "-i", "/key", "host"]
    for wrong in ("ssh", "ssh://", "ssh://-V", "ssh://ada:secret@host", "ssh://host:port", "ssh://host/path"):
        with pytest.raises(BadParameter, match=r"\[user@\]host") as refusal:
            tail(wrong)
        assert "secret" not in str(refusal.value)
