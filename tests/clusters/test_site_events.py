"""What happens to a cluster's users every day: bad and dead nodes, drained queues and suspended jobs."""

import json
import shutil
import subprocess
import sys

import psutil

from tests.support import eventually

_PILOT = f"{sys.executable} -m pilot"


def command_lines(cluster, host):
    pids = cluster.pids(host)
    return [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]) if each.pid in pids]


def test_a_bad_node_is_set_aside_and_named(on_login):
    on_login(f"""
        def cli(line):
            done = subprocess.run("{_PILOT} " + line, shell=True, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            return done.stdout + done.stderr

        os.environ["PILOT_DB_URL"] = "managed"
        command = "bash -c '[ $(hostname) != n2 ] && sleep 0.3 && echo {{}}'"
        said = cli("run -n bad --range 1-40 --on slurm --nodes 2 -- " + command)
        assert "40 done" in said and "node n2 was set aside" in said, said
        assert "node n2 was set aside" in cli("status bad")
        assert 3 <= cli("export bad --json").count('"bad_nodes": "n2"') < 20
    """)


def test_only_the_units_of_a_dead_agent_and_a_dead_node_move(cluster, script, tmp_path):
    source = f"""
        os.environ["PILOT_LEASE"] = "2"
        with Session("managed") as session:
            manager = manager_with(session, {{"resource": "slurm", "nodes": 3, "cores": 3}})
            wait = "[ $PILOT_ATTEMPT = 2 ] || until [ -e {tmp_path}/open ]; do sleep 0.1; done"
            units = manager.submit_units([{{"command": "touch {tmp_path}/$(hostname); " + wait}}] * 3)
            manager.wait_units(state=EXECUTING)
            (pilot,) = manager.get_pilots()
            os.kill(pilot.resource_detail["nodes"][1]["pid"], signal.SIGKILL)
            eventually(lambda: len(session.status()["pilots"][0]["warnings"]) == 1)
            open("{tmp_path}/ready", "w").close()
            eventually(lambda: len(session.status()["pilots"][0]["warnings"]) == 2)
            open("{tmp_path}/open", "w").close()
            assert manager.wait_units() == [DONE] * 3 and pilot.state == ACTIVE
            hosts = sorted([each.locations[0].node for each in unit.attempts] for unit in units)
            assert hosts == [["n1"], ["n2", "n1"], ["n3", "n1"]], hosts
    """
    with subprocess.Popen([*cluster.on("login"), *script(source)], cwd=tmp_path) as user:
        eventually(lambda: (tmp_path / "ready").exists() or user.poll() is not None, 120)
        cluster.kill_node("n3")
        assert user.wait(150) == 0


def test_a_job_that_has_the_service_ends_itself_though_its_script_has_died(cluster, as_user, user_folder, monkeypatch):
    """Slurm 22.05 keeps such a job on its other nodes until its time limit."""
    monkeypatch.setenv("PILOT_LEASE", "3")
    said = as_user("""
        manager = manager_with(Session("managed"), {"resource": "slurm", "nodes": 2, "cores": 2})
        (pilot,) = manager.get_pilots()
        pilot.wait(ACTIVE)
        print(pilot.resource_detail["nodes"][1]["pid"])
    """)
    cluster.kill_node("n1")
    cluster.kill_processes("login")
    eventually(lambda: any("pilot.service" in line for line in command_lines(cluster, "n2")), 120)
    psutil.Process(int(said)).kill()
    eventually(lambda: not cluster.jobs(), 90)


def test_autoscaling_outlasts_a_drain_and_a_suspension_and_leaves_no_job_behind(on_login, tmp_path):
    on_login(f"""
        os.environ["PILOT_LEASE"] = "1"
        with Session("managed") as session:
            manager = UnitManager(session)
            manager.autoscale({{"resource": "slurm", "cores": 1, "gpus": 1}}, max_pilots=2)
            manager.autoscale({{"resource": "slurm", "nodes": 3, "cores": 12, "idle_timeout": 1}}, max_pilots=2)
            sh("scontrol update PartitionName=debug State=DRAIN")
            try:
                wait = "until [ -e {tmp_path}/open ]; do sleep 0.3; done"
                units = manager.submit_units([{{"command": wait, "cores": 4}}] * 4)
                brief = manager.submit_units({{"executable": "true"}})
                eventually(lambda: "refused for now" in (brief.reason or ""))
            finally:
                sh("scontrol update PartitionName=debug State=UP")
            units[0].wait(EXECUTING)
            pilot = manager.get_pilots(units[0].pilot_id)
            sh("scontrol suspend " + pilot.resource_detail["job"])
            eventually(lambda: pilot.reason == "its job is suspended")
            time.sleep(9)  # longer than the six leases of a silent agent
            sh("scontrol resume " + pilot.resource_detail["job"])
            open("{tmp_path}/open", "w").close()
            assert manager.wait_units() == [DONE] * 5 and all(len(unit.attempts) == 1 for unit in units)
            eventually(lambda: not queued())
            assert not any(each.description.gpus or each.state == FAILED for each in manager.get_pilots())
    """)


def test_the_command_line_sizes_a_job_for_its_units(cluster, tmp_path):
    def cli(line, **variables):
        settings = [f"{name}={value}" for name, value in {"PILOT_DB_URL": "managed", **variables}.items()]
        command = [*cluster.on("login"), "env", *settings, "bash", "-c", f"{_PILOT} {line}"]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=100)

    refused = cli("run --on slurm --cores 4 --pilot-cores 2 -- true")
    assert refused.returncode == 2 and "No job was queued" in refused.stderr and not cluster.jobs()
    imageless = cli("run --on slurm --queue no-such --set container=absent.sif -- true")  # sbatch is never asked.
    assert imageless.returncode == 2 and "absent.sif does not exist" in imageless.stderr, imageless.stderr
    first = cli(f"run -n sized --on slurm --cores 4 --gpus 1 --memory 200M -- test -e {tmp_path}/mended")
    assert first.returncode == 1 and "1 failed" in first.stderr, first.stderr
    (tmp_path / "mended").touch()
    assert (again := cli("retry sized --memory 900M")).returncode == 0, again.stderr
    pilots = json.loads(cli("status sized --json").stdout)["pilots"]
    assert [(each["cores"], each["gpus"], each["memory"] >> 20) for each in pilots] == [(4, 1, 200), (4, 1, 900)]
    assert "--on allocation" in cli("run -- true", SLURM_JOB_NUM_NODES=2).stderr


def test_a_job_that_was_given_up_is_shown_and_cancelled_before_its_unit_runs_again(on_login, tmp_path):
    shims = tmp_path / "shims"
    shims.mkdir()
    for name in ("squeue", "scancel"):
        (shims / name).write_text(f'#!/bin/sh\n[ -e {tmp_path}/cut ] && exit 1\nexec {shutil.which(name)} "$@"\n')
        (shims / name).chmod(0o755)
    (shims / "sitecustomize.py").write_text(
        "import sys\nif 'pilot.service' in sys.orig_argv:\n"
        "    from pilot.service.rules import pilots\n    pilots.STOP_GRACE = pilots.KILL_GRACE = 1\n"
    )
    on_login(f"""
        os.environ.update(PATH="{shims}:" + os.environ["PATH"], PYTHONPATH="{shims}")
        with Session("managed") as session:
            manager = UnitManager(session)
            manager.autoscale({{"resource": "slurm", "cores": 1}}, max_pilots=1)
            line = "[ $PILOT_ATTEMPT = 2 ] || {{ touch {tmp_path}/began; sleep 300; }}"
            unit = manager.submit_units({{"executable": "flock", "arguments": ["-n", "{tmp_path}/lock", "-c", line]}})
            eventually(lambda: unit.state == EXECUTING and os.path.exists("{tmp_path}/began"))
            (first,) = manager.get_pilots()
            open("{tmp_path}/cut", "w").close()
            os.kill(first.resource_detail["nodes"][0]["pid"], signal.SIGSTOP)  # It hears of no Stop order.
            first.cancel()
            assert first.wait() == CANCELED and "may still run" in session.status()["pilots"][0]["warnings"][0]
            assert [each.state for each in eventually(lambda: manager.get_pilots()[1:])] == ["Launching"]
            os.remove("{tmp_path}/cut")
            assert unit.wait() == DONE, unit.reason
            assert not session.status()["pilots"][0]["warnings"] and first.resource_detail["job"] not in queued()

            import psutil
            agent = psutil.Process(manager.get_pilots(unit.pilot_id).resource_detail["nodes"][0]["pid"])
            agent.parent().parent().kill()  # Slurm's signals would no longer reach what is below this process.
            eventually(lambda: not is_running(agent.pid), 20)
    """)
