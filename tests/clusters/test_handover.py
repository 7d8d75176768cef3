"""Sessions that outlast their login node, and the default store inside jobs. All run as the user who is not root."""

import json
import re
from pathlib import Path

import pytest

from tests.servers import network, program
from tests.support import eventually

pytestmark = pytest.mark.timeout(600)
_CAMPAIGN = """
manager = start("night", resource="slurm", nodes=2, cores=8, runtime="{runtime}", idle_timeout=2, max_pilots=1)
line = "sleep 0.35; echo {{0}} $SLURM_JOB_ID >>{folder}/ran; echo $(({{0}} * {{0}}))"
manager.submit_units([{{"command": line.format(n), "estimate": 2}} for n in range({count})])
"""


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setenv("PILOT_LEASE", "10")


@pytest.fixture
def shell(cluster, user_folder):
    def run(line, host="login"):
        command = ["env", f"PILOT_HOME={user_folder}/state", "bash", "-ec", line]
        return cluster.run(host, *command, user=True, cwd=user_folder, timeout=170)

    return run


def ran(folder):
    """The number and the job of each command that has run to its end."""
    return [line.split() for line in (folder / "ran").read_text().splitlines()] if (folder / "ran").exists() else []


def logs(folder):
    found = [*folder.glob("state/sessions/*/service.log"), *folder.glob("state/sessions/*/pilots/*/agent.log")]
    return "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in [*found, *folder.glob("slurm-*.out")])


def await_empty_queue(cluster, folder, seconds=300):
    try:
        eventually(lambda: not cluster.jobs(), seconds)
    except AssertionError:
        pytest.fail(f"{cluster.jobs()}\n{logs(folder)}")


def holder(shell, host="login2"):
    return json.loads(shell("pilot db status --json || true", host))


def test_a_campaign_outlasts_its_login_host_and_a_firewall(cluster, as_user, shell, user_folder):
    as_user(_CAMPAIGN.format(runtime="12s", count=300, folder=user_folder))
    eventually(lambda: ran(user_folder))
    with cluster.firewall():
        cluster.kill_processes("login")
        await_empty_queue(cluster, user_folder)
        assert sorted(int(number) for number, _ in ran(user_folder)) == list(range(300)), logs(user_folder)
        jobs = {job for _, job in ran(user_folder)}
        assert len(jobs) >= 3
        assert not cluster.pids("login")
        assert holder(shell)["state"] == "stopped"

        as_user(
            """
            [manager] = Session(uid="night").get_unit_managers()
            assert [unit.result() for unit in manager.get_units()] == [f"{n * n}\\n" for n in range(300)]
            assert len(UnitManager.reconnect(manager.uid).get_units(state=DONE)) == 300
            """,
            host="login2",
        )
        shown = shell("pilot status night", "login2")
        assert "300 done" in shown.lower()
        assert set(sorted(jobs, key=int)[-3:]) <= set(re.findall(r"slurm job (\d+)", shown)), shown
        assert "night" in shell("pilot sessions", "login2")
        assert "night" in shell("pilot status", "login2")


def test_a_queued_job_brings_the_store_up_and_its_successor_outlasts_its_node(cluster, as_user, shell, user_folder):
    blocker = shell("sbatch --parsable --nodes=3 --exclusive --wrap 'sleep 600'").strip()
    slow = f'#!/bin/sh\ntest "$(hostname)" != login || sleep 3\nexec {program("sbatch")} "$@"\n'
    (user_folder / "sbatch").write_text(slow)  # The script must not end before its first job is queued.
    (user_folder / "sbatch").chmod(0o755)
    as_user(f"""
        os.environ["PATH"] = "{user_folder}:" + os.environ["PATH"]
        manager = start("night", resource="slurm", nodes=1, cores=2, idle_timeout=2, max_pilots=1)
        line = "echo {{}} $SLURM_JOB_ID >>{user_folder}/ran"
        first = manager.submit_units([{{"command": line.format(n)}} for n in range(4)])
        manager.submit_units({{"command": "((PILOT_ATTEMPT > 1)) || {{ touch {user_folder}/go; sleep 600; }}",
                              "depends_on": first}})
    """)
    cluster.kill_processes("login")
    assert len(cluster.jobs()) == 2
    with cluster.refusing():  # The job that is queued still starts, and its successor must be submitted again.
        shell(f"scancel {blocker}", "login2")
        eventually(lambda: (user_folder / "go").exists() and "refused for now" in logs(user_folder), 120)
    eventually(lambda: sorted(cluster.jobs().values()) == ["PENDING", "RUNNING"])
    found = holder(shell)
    assert cluster.jobs()[found["job"]] == "RUNNING"
    assert "Executing" in shell("pilot units night", "login2")

    cluster.kill_node(found["host"])
    await_empty_queue(cluster, user_folder)
    assert sorted(number for number, _ in ran(user_folder)) == list("0123")
    assert json.loads(shell("pilot status night --json"))["units"] == {"Done": 5}, logs(user_folder)


def test_a_live_login_host_gives_way_to_nodes_that_cannot_reach_it(cluster, as_user, user_folder):
    with cluster.firewall():
        as_user("""
            from pilot.managed_db import control
            with start(resource="slurm", nodes=2, runtime="5m") as manager:
                assert control.status().host == "login"
                units = manager.submit_units([{"executable": "echo", "arguments": [n]} for n in range(10)])
                assert [unit.result(timeout=120) for unit in units] == [f"{n}\\n" for n in range(10)]
                [pilot] = manager.get_pilots()
                assert control.status().job in queued()
            assert pilot.state == CANCELED
        """)
    await_empty_queue(cluster, user_folder)


def test_the_shell_of_salloc_counts_as_the_login_host_that_it_is_on(cluster, shell, user_folder):
    with cluster.firewall(ports="20000-31999"):  # `srun` needs its own ports.
        assert shell("salloc -w n2 pilot run --on allocation --db managed -- hostname") == "n2\n", logs(user_folder)


def test_the_second_of_two_jobs_takes_the_store_over_and_uses_both_its_nodes(cluster, script, shell, user_folder):
    source = """
        from pathlib import Path
        me, other = sys.argv[1:]
        with start(me, database_url="managed", cores=1) as manager:
            assert manager.submit_units({"command": "echo early"}).result() == "early\\n"
            Path(me).touch()
            eventually(Path(other).exists, 120)
            if me == "second":
                eventually(lambda: len(queued()) == 1, 120)
                assert manager.submit_units({"command": "echo late"}).result() == "late\\n"
    """
    command = " ".join(script(source, user_folder))
    shell(f"sbatch --nodelist=n1 --wrap '{command} first second'")
    eventually((user_folder / "first").exists, 120)
    assert holder(shell)["host"] == "n1"
    (user_folder / "lines").write_text(
        "touch on-$(hostname); until test -e on-n2 -a -e on-n3; do sleep 0.1; done\n" * 3
    )
    advised = "--on allocation --db managed"
    commands = f"pilot run --commands <(echo true); pilot run --name wide --commands lines {advised}"
    (user_folder / "second.sh").write_text(f"#!/bin/bash -e\n{command} second first\n{commands}\n")
    shell("sbatch -N2 --nodelist=n2,n3 --output=second.out second.sh")
    await_empty_queue(cluster, user_folder)
    for name, count in (("first", 1), ("second", 2), ("wide", 3)):
        assert json.loads(shell(f"pilot status {name} --json"))["units"] == {"Done": count}, logs(user_folder)
    assert f"only this one will work. To use them all, add: {advised}" in (user_folder / "second.out").read_text()
    assert "The managed store has another" in shell("pilot run --name wide --resume -- true 2>&1")


def test_the_default_store_serves_arrays_and_jobs_side_by_side(cluster, script, shell, user_folder):
    manual = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    [documented] = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH --job-name=factors.*?)```", manual, re.DOTALL)
    (user_folder / "factors.sh").write_text(documented)
    source = """
        from pathlib import Path
        name = os.environ["SLURMD_NODENAME"]
        with Session(name=name) as session:
            assert manager_with(session, {"cores": 1}).submit_units({"command": "hostname"}).result() == f"{name}\\n"
            with Executor(1) as executor:
                assert list(executor.map(abs, [-1, -2])) == [1, 2]
            Path(name).touch()
            eventually(lambda: len(list(Path().glob("n?"))) == 3, 120)
    """
    command = " ".join(script(source, user_folder))
    for node in network.NODES:
        shell(f"sbatch --nodelist={node} --wrap '{command}'")
    shell("sbatch factors.sh")
    await_empty_queue(cluster, user_folder)

    rows = {row["uid"]: row["units"] for row in json.loads(shell("pilot sessions --json"))}
    expected = {node: {"Done": 1} for node in network.NODES} | {f"factors-{n}": {"Done": 20} for n in range(1, 5)}
    assert {name: rows.pop(name, None) for name in expected} == expected, logs(user_folder)
    assert list(rows.values()) == [{"Done": 2}] * 3  # of the Executors
    assert "3019: 3019" in shell("pilot logs factors-3 3019", "login2")
    assert not (user_folder / "state/mongodb").exists()
