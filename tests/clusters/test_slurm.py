"""Pilots on a real Slurm of two nodes, each with 4 CPUs and 2 GPUs."""

import importlib.util
import subprocess

import pytest

from pilot.managed_db import control
from tests.servers import require
from tests.support import eventually


def test_two_nodes_run_commands_functions_gpu_units_and_mpi(on_login):
    require(None if importlib.util.find_spec("mpi4py") else "No mpi4py here: pip install mpi4py")
    on_login("""
        os.environ["CUDA_VISIBLE_DEVICES"] = "7"  # the login node's own
        with Session("managed") as session:
            manager = manager_with(session, {"resource": "slurm", "nodes": 2, "gpus": 4, "runtime": 10})
            commands = manager.submit_units([{"executable": "hostname"}] * 500)
            allreduce = {"executable": sys.executable, "arguments": ["-c", ALLREDUCE]}
            wide, narrow, alone = manager.submit_units([
                allreduce | {"mpi": True, "ranks": 4, "cores": 8, "gpus": 4},
                allreduce | {"mpi": True, "cores": 2},
                allreduce,
            ])
            shown = "echo $(hostname) $CUDA_VISIBLE_DEVICES; echo >>$0; until [ $(wc -l <$0) = 4 ]; do sleep 0.1; done"
            on_gpus = manager.submit_units(
                [{"executable": "bash", "arguments": ["-c", shown, os.path.abspath("met")], "gpus": 1}] * 4
            )
            functions = manager.submit_units([{"function": lambda n: n * n, "args": [n]} for n in range(20)])
            own_srun = manager.submit_units({"command": "srun -N2 -n2 hostname | sort"})
            uneven = manager.submit_units({"command": "echo $PILOT_RANK $(hostname)", "mpi": True, "cores": 5})

            assert {unit.result() for unit in commands} == {"n1\\n", "n2\\n"}
            assert sorted(unit.result() for unit in on_gpus) == ["n1 0\\n", "n1 1\\n", "n2 0\\n", "n2 1\\n"]
            assert [unit.result() for unit in functions] == [n * n for n in range(20)]
            assert eval(wide.result()) == (10, [("n1", "0", "2"), ("n1", "1", "2"), ("n2", "0", "2"), ("n2", "1", "2")])
            assert eval(narrow.result()) in [(3, [(node, "", "1")] * 2) for node in ("n1", "n2")]
            assert eval(alone.result())[0] == 1
            assert own_srun.result().split() == ["n1", "n2"]
            ranks, hosts = zip(*sorted(line.split() for line in uneven.result().splitlines()))
            assert "".join(ranks) == "01234" and hosts == tuple(sorted(hosts)) and set(hosts) == {"n1", "n2"}

            endless = manager.submit_units({"command": "touch up.$$; sleep 99", "mpi": True, "cores": 8})
            endless.wait("Executing")
            eventually(lambda: len(list(Path(endless.sandbox).glob("up.*"))) == 8)
            assert password_sightings(os.environ["PILOT_HOME"], Path(os.environ["SLURM_CONF"]).parent) == []
            ranks = [int(path.suffix[1:]) for path in Path(endless.sandbox).glob("up.*")]
            endless.cancel()
            assert endless.wait() == CANCELED and not any(map(is_running, ranks))

            for agent in session.status()["pilots"][0]["agents"]:
                os.kill(agent["pid"], signal.SIGKILL)
            assert manager.get_pilots()[0].wait(timeout=60) == FAILED
        eventually(lambda: not queued())
    """)


def test_refusals_pending_reasons_and_pilots_that_cannot_start(on_login):
    on_login("""
        with Session("managed") as session:
            pilots = PilotManager(session)
            with pytest.raises(BadParameter, match="Invalid partition name"):
                pilots.submit_pilots({"resource": "slurm", "queue": "no such; queue"})
            with pytest.raises(BadParameter, match="inside a Slurm job"):
                pilots.submit_pilots({"resource": "allocation"})
            too_long = pilots.submit_pilots({"resource": "slurm", "runtime": "2h"})
            eventually(lambda: too_long.reason == "PartitionTimeLimit")
            too_long.cancel()
            assert too_long.wait() == CANCELED and not queued()

            manager = UnitManager(session)
            manager.autoscale({"resource": "slurm", "pre_bootstrap": ["echo no such module; false"]}, max_pilots=1)
            unit = manager.submit_units({"executable": "true"})
            with pytest.raises(Stalled, match="(?s)3 pilots in a row.*FAILED.*no such module"):
                manager.wait_units()
            assert len(manager.get_pilots()) == 3 and not queued()
            unit.cancel()
    """)


def test_a_script_inside_a_job_uses_its_nodes_and_submits_another(cluster, script, tmp_path):
    inside = script("""
        with Session("managed") as session:
            outer, shape = os.environ["SLURM_JOB_ID"], "echo $SLURM_JOB_ID $(hostname) $CUDA_VISIBLE_DEVICES"
            manager = manager_with(
                session, {"resource": "allocation", "name": "here"}, {"resource": "slurm", "cores": 1, "name": "new"}
            )
            spread = manager.submit_units({"command": shape, "mpi": True, "ranks": 2, "cores": 6, "gpus": 2})
            assert sorted(spread.result().splitlines()) == [f"{outer} n1 0", f"{outer} n2 0"]
            inner = manager.submit_units({"command": "echo $SLURM_JOB_ID; env", "pilot": "new"}).result()
            assert inner.split()[0] != outer and "SLURM_CONF=" in inner
            assert "SLURM_JOB_NUM_NODES=1" in inner and "CUDA_VISIBLE_DEVICES=\\n" in inner
            assert "SLURM_JOB_GPUS" not in inner and "SLURM_JOB_ACCOUNT=outer" not in inner
            # Its end is the job's, two minutes from the start, though the pilot has no runtime.
            with pytest.raises((BadParameter, Stalled)):
                (long := manager.submit_units({"executable": "true", "estimate": "3m", "pilot": "here"})).wait()
            manager.cancel_units()
        print("all is well")
    """)
    shape = ["-N2", "--ntasks-per-node=1", "-c3", "--gres=gpu:1", "--time=2", "--account=outer", "--output=job.log"]
    job = cluster.run("login", "sbatch", "--parsable", *shape, "--wrap", " ".join(inside), cwd=tmp_path).strip()
    eventually(lambda: job not in cluster.jobs(), 150)
    assert "all is well" in (tmp_path / "job.log").read_text(), (tmp_path / "job.log").read_text()


def test_a_node_cut_off_from_the_store_for_30_seconds_loses_nothing(cluster, script, tmp_path):
    source = """
        with Session("managed") as session:
            manager = manager_with(session, {"resource": "slurm", "nodes": 2})
            step = {"command": "echo $PILOT_UNIT_ID >>ran; until [ -e go ]; do sleep 0.2; done; hostname"}
            units = manager.submit_units([step | {"cwd": os.getcwd(), "restartable": False}] * 8)
            manager.wait_units(state="Executing")
            units += manager.submit_units([step | {"cwd": os.getcwd()}] * 24)
            print("running", flush=True)
            assert [unit.result() for unit in units].count("n2\\n") >= 4
            assert sorted(Path("ran").read_text().split()) == sorted(unit.uid for unit in units)
            assert manager.get_pilots()[0].state == ACTIVE
            assert manager.submit_units({"executable": "true", "mpi": True, "cores": 8}).wait() == DONE
    """
    with subprocess.Popen([*cluster.on("login"), *script(source)], cwd=tmp_path, stdout=subprocess.PIPE) as user:
        try:
            assert user.stdout.readline() == b"running\n"
            cluster.cut("n2", port := control.status().port)
            try:
                (tmp_path / "go").touch()
                with pytest.raises(subprocess.TimeoutExpired):
                    user.wait(30)
            finally:
                cluster.restore("n2", port)
            assert user.wait(100) == 0
        finally:
            user.kill()
