"""`pilot join` and `pilot doctor --on` on a real Slurm."""

import json
import subprocess
import sys
from importlib.util import find_spec

from pilot.cli.doctor.mpi import judge
from tests.servers import lacking, require


def test_a_hand_written_job_joins_with_both_its_nodes(on_login):
    on_login("""
        def meet(mine):
            import socket
            open(f"here-{mine}", "w").close()
            while not os.path.exists(f"here-{1 - mine}"):
                time.sleep(0.05)
            return socket.gethostname()

        def submit(options):
            with open("job.sh", "w") as script:
                script.write("#!/bin/bash\\n#SBATCH -N2 --ntasks-per-node=2 -t 10 -o job-%j.out\\n")
                script.write(f"{sys.executable} -m pilot join campaign --db managed {options}\\necho status $?\\n")
            return sh("sbatch --parsable job.sh")

        with Session("managed", name="campaign") as session:
            manager = UnitManager(session)
            pair = manager.submit_units([{"function": meet, "args": [each], "cores": 2} for each in (0, 1)])
            across = manager.submit_units({"executable": "hostname", "mpi": True, "cores": 4})
            job = submit("--idle-timeout 2")
            eventually(lambda: not queued(), 150, "the job's end")
            said = open(f"job-{job}.out").read()
            assert "with 4 cores on n1, n2" in said and "no work for 2 s" in said and "status 0" in said, said
            assert sorted(unit.result() for unit in pair) == ["n1", "n2"]
            assert sorted(across.result().split()) == ["n1", "n1", "n2", "n2"]
            (pilot,) = manager.get_pilots()
            assert (pilot.state, pilot.resource_detail["job"]) == (DONE, job)

            unit = manager.submit_units({"executable": "sleep", "arguments": [1000]})
            job = submit("")
            eventually(lambda: unit.state == EXECUTING, 100)
            assert password_sightings(os.environ["PILOT_HOME"], ".") == []
            sh(f"scancel {job}")
            eventually(lambda: unit.state not in (EXECUTING, PENDING_EXECUTION) and not queued(), 100)
            assert unit.state not in FINAL, unit.reason
            unit.cancel()
    """)


def doctor(cluster, *options):
    command = [*cluster.on("login"), sys.executable, "-m", "pilot", "doctor", "--json", "--on", "slurm", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, cwd="/")
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)
    assert done.returncode == any(each["result"] == "problem" for each in findings) and not cluster.jobs()
    return findings


def test_doctor_proves_a_cluster_and_leaves_no_job(cluster):
    findings = doctor(cluster, "--pilot-gpus", "2")
    assert {each["check"] for each in findings} == {"pilot", "store", "folder", "files", "Python", "GPUs", "MPI"}
    assert {each["result"] for each in findings} == {"ok"}, findings
    details = "\n".join(each["detail"] for each in findings)
    assert "shared by n1, n2" in details and "4 ranks on n1, n2 form one world" in details

    (waiting,) = doctor(cluster, "--batch-options=--hold", "--timeout", "1")
    assert waiting["result"] == "problem" and "has not started" in waiting["detail"]


def test_doctor_finds_ranks_that_each_run_alone(pilot_home, tmp_path):
    (launch := tmp_path / "launch").write_text('for rank in 0 1; do SLURM_PROCID=$rank "$@"; done')
    (config := pilot_home / "config/pilot/resources.toml").parent.mkdir(parents=True)
    config.write_text(f'[site]\nresource = "localhost"\nmpi_launch = ["bash", "{launch}"]\n')
    require(lacking(["mpiexec"], "openmpi-bin") or (None if find_spec("mpi4py") else "pip install mpi4py"))
    command = [sys.executable, "-m", "pilot", "doctor", "--on", "site", "-j", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 1 and "do not form one world: they say rank 0 of 1" in done.stdout, done


def test_only_one_whole_world_passes():
    assert judge("mpicc", 2, "rank 1 of 2 sum 3 on b\nrank 0 of 2 sum 3 on a\n", None).result == "ok"
    alone = judge("mpicc", 2, "rank 0 of 1 sum 1 on a\nrank 0 of 1 sum 1 on b\n", None)
    assert alone.result == "problem" and "rank 0 of 1" in alone.detail
    for output in ("", "rank 0 of 2 sum 3 on a\n", "rank 0 of 2 sum 3 on a\n" * 2):
        assert judge("mpicc", 2, output, None).result == "problem"
