"""What every batch launcher must do, as a user who is not root. Slurm and Grid Engine are real; PBS and LSF are not."""

import shlex
import subprocess

import pytest

from pilot import DONE, BadParameter, PilotManager, Session, UnitManager
from tests.clusters.looking import missing_mpi
from tests.servers import grid_engine, lsf, network, pbs, require, slurm
from tests.servers.sshd import SshdOfUser
from tests.support import eventually

_SYSTEMS = {"slurm": slurm.Slurm, "sge": grid_engine.GridEngine, "pbs": pbs.Pbs, "lsf": lsf.Lsf}
_HOLD = {"slurm": "--hold", "sge": "-h", "pbs": "-h", "lsf": "-H"}
# Each submits a script for two nodes with two cores each, for ten minutes.
_BY_HAND = {
    "slurm": "sbatch -N2 --ntasks-per-node=2 -t10 -o job.log",
    "sge": "qsub -pe pairs 4 -l h_rt=600 -S /bin/bash -V -j y -cwd -o job.log",
    "pbs": "qsub -l select=2:ncpus=2 -l place=scatter -l walltime=00:10:00 -o job.log",
    "lsf": "bsub -n 4 -R span[ptile=2] -W 10 -o job.log /bin/bash",
}


@pytest.fixture(scope="module", params=_SYSTEMS)
def site(request):
    require({"slurm": slurm, "sge": grid_engine}.get(request.param, network).missing())
    with _SYSTEMS[request.param]() as started:
        started.resource = request.param
        yield started


@pytest.fixture
def cluster(site):
    yield site
    site.reset()


@pytest.fixture
def user_folder(cluster):
    """Its name would break a script that quotes badly."""
    folder = cluster.user_folder()
    return folder.rename(folder.with_name(f"{folder.name} it's"))


@pytest.fixture
def converse(cluster, script, user_folder):
    """Starts a script of the user. `hear()` gives its next line, and `answer()` lets its `input()` return."""

    class Conversation(subprocess.Popen):
        def hear(self):
            return self.stdout.readline().strip()

        def answer(self):
            print(file=self.stdin, flush=True)

    def start(source, host="login"):
        command = script(f"RESOURCE = {cluster.resource!r}\nif True:{source}", user_folder)
        prefix = [*cluster.on(host, user=True), "env", f"PILOT_HOME={user_folder}/state", "PYTHONUNBUFFERED=1"]
        pipe = subprocess.PIPE
        return Conversation([*prefix, *command], cwd=user_folder, stdin=pipe, stdout=pipe, text=True)

    return start


def test_a_job_of_two_nodes_runs_all_kinds_of_unit_and_is_deleted(cluster, converse):
    require(missing_mpi())
    user = converse("""
        os.environ |= {"ODD": "two\\nlines, '$x'", "BASH_FUNC_greet%%": "() { echo hello; }", "SBATCH_EXPORT": "NONE"}
        os.environ["CUDA_VISIBLE_DEVICES"] = "7"  # the login node's own
        with Session("managed") as session:
            wanted = {"nodes": 2, "cores": 4, "memory": "1G", "runtime": 10, "pre_bootstrap": ["export SET_UP=yes"]}
            manager = manager_with(session, {"resource": RESOURCE, "queue": "debug"} | wanted)
            (pilot,) = manager.get_pilots()
            assert pilot.wait(ACTIVE) == ACTIVE, pilot.reason
            detail = pilot.resource_detail
            assert [(node["cores"], node["memory"], node["gpus"]) for node in detail["nodes"]] == [(2, 1 << 29, [])] * 2
            hosts = [node["host"] for node in detail["nodes"]]

            meet = 'touch $(hostname); until [ $(ls | wc -l) = 2 ]; do sleep 0.1; done; greet; echo "$SET_UP $ODD"'
            os.mkdir("met")
            both = manager.submit_units([{"command": meet, "cores": 2, "cwd": "met"}] * 2)
            assert [unit.result() for unit in both] == ["hello\\nyes two\\nlines, '$x'\\n"] * 2
            assert manager.submit_units({"function": os.getuid}).result() == os.getuid() != 0
            allreduce = {"executable": sys.executable, "arguments": ["-c", ALLREDUCE], "mpi": True, "cores": 4}
            for library in MPI_LIBRARIES.values():
                total, seen = eval(manager.submit_units(allreduce | {"environment": library}).result())
                assert total == 10 and [host for host, *_ in seen] == [host for host in hosts for _ in "01"]

            endless = manager.submit_units([{"command": "echo $$ >>pids; exec sleep 99", "cores": 2, "cwd": "."}] * 2)
            eventually(lambda: os.path.exists("pids") and len(Path("pids").read_text().split()) == 2)
            print(detail["job"])
            assert pilot.wait() in (DONE, FAILED)
            eventually(lambda: not any(is_running(int(pid)) for pid in Path("pids").read_text().split()))
            assert not any(unit.state in (DONE, FAILED, CANCELED) for unit in endless)
            left = [path for path in Path("state").rglob("pilots/*/*") if path.is_file()]
            assert not [path for path in left if b"lines, " in path.read_bytes()]  # The environment is not kept.
            manager.cancel_units()
    """)
    with user:
        cluster.delete(user.hear())
    assert user.returncode == 0 and not cluster.jobs()


def test_the_launcher_tells_refusals_and_states_apart(cluster, converse):
    with converse(f"""
        from pilot.launchers import JobState, Launch, TryLater, launcher_for
        from pilot.model.records import PilotSpec
        from pilot.store.address import Address

        def make(name, avoid=(), **fields):
            spec, folder = PilotSpec(RESOURCE, local=False, **fields), Path("pilots", name).absolute()
            return launcher_for(Launch("s", name, spec, Address("mongodb://login", "db"), folder, avoid))

        def await_state(launcher, job, state):
            return eventually(lambda: (status := launcher.status(job)).state is state and status)

        with pytest.raises(PilotException, match="(?i)queue|partition") as refusal:
            make("wrong", queue="nowhere").launch()
        assert not isinstance(refusal.value, TryLater)
        print("refuse"), input()
        with pytest.raises(TryLater):
            make("early").launch()
        print("accept"), input()

        held = make("held", batch_options=({_HOLD[cluster.resource]!r},))
        assert held.find() is None
        job = held.launch()
        os.remove("pilots/held/job")
        assert make("held").find() == job
        assert "held" in await_state(held, job, JobState.PENDING).reason.lower()

        running = make("running", ("no-such-host",), pre_bootstrap=("touch began; sleep 100",))
        other = running.launch()
        follower = make("follower", after_job=other, pre_bootstrap=("exit 3",))
        last = follower.launch()
        eventually(Path("pilots/running/began").exists)
        await_state(running, other, JobState.RUNNING)
        print(other), input()
        await_state(running, other, JobState.SUSPENDED)
        print("resume"), input()
        await_state(running, other, JobState.RUNNING)
        assert follower.status(last).state is JobState.PENDING
        for launcher, each in ((held, job), (running, other)):
            launcher.cancel(each)
            assert each in await_state(launcher, each, JobState.GONE).reason
        await_state(follower, last, JobState.GONE)
        assert "pre_bootstrap failed: exit 3" in follower.log()
    """) as user:
        assert user.hear() == "refuse"
        with cluster.refusing():
            user.answer()
            assert user.hear() == "accept"
        user.answer()
        with cluster.suspended(user.hear()):
            user.answer()
            assert user.hear() == "resume"
        user.answer()
        user.wait()
    assert user.returncode == 0 and not cluster.jobs()


def test_a_script_in_a_job_uses_its_nodes_and_autoscales_others(cluster, script, user_folder):
    inside = script(
        f"""
        with Session("managed") as session:
            manager = manager_with(session, {{"resource": "allocation"}})
            (pilot,) = manager.get_pilots()
            ranks = manager.submit_units({{"command": "hostname", "mpi": True, "cores": 4}}).result().split()
            assert len(ranks) == 4 and len(set(ranks)) == 2 and 400 < pilot.resource_detail["time_left"] < 600
            other = UnitManager(session)
            other.autoscale({{"resource": {cluster.resource!r}, "cores": 1}}, max_pilots=1)
            variable = "$SLURM_JOB_ID$PBS_JOBID$LSB_JOBID$JOB_ID"
            inner = other.submit_units({{"command": f"echo {{variable}}"}}).result().strip()
            assert inner == other.get_pilots()[0].resource_detail["job"] != sh(f"echo {{variable}}")
        print("all is well")
        """,
        user_folder,
    )
    line = f"PATH=$PATH:{cluster.folder}/bin; cd {shlex.quote(str(user_folder))}\n"
    line += f"PILOT_HOME=$PWD/state exec {shlex.join(inside)}"
    (user_folder / "job.sh").write_text(f"#!/bin/bash\n{line}\n")
    cluster.run("login", *_BY_HAND[cluster.resource].split(), "job.sh", user=True, cwd=user_folder)
    eventually(lambda: not cluster.jobs(), 150)
    assert "all is well" in (said := (user_folder / "job.log").read_text()), said


def test_a_workstation_autoscales_jobs_over_ssh(cluster, monkeypatch):
    with SshdOfUser(cluster) as sshd, Session("managed") as session:
        monkeypatch.setenv("PATH", str(sshd.bin), prepend=":")
        wanted = {"resource": f"{cluster.resource}+ssh://{network.USER}@{sshd.host}", "nodes": 2, "cores": 4}
        with pytest.raises(BadParameter, match=r"(?i)queue|partition"):
            PilotManager(session).submit_pilots(wanted | {"queue": "nowhere"})
        assert not cluster.jobs()
        manager = UnitManager(session)
        manager.autoscale(wanted | {"idle_timeout": 1}, max_pilots=1)
        ranks = manager.submit_units({"command": "echo $(id -un)@$(hostname)", "mpi": True, "cores": 4}).result()
        assert len(ranks.split()) == ranks.count(f"{network.USER}@n") == 4 and len(set(ranks.split())) == 2
        assert manager.get_pilots()[0].wait() == DONE
        eventually(lambda: not cluster.jobs())


@pytest.mark.parametrize("site", ["sge"], indirect=True)
def test_grid_engine_is_asked_for_the_totals_though_it_counts_by_the_slot(cluster, as_user):
    source = """
        from pilot.launchers import Launch, launcher_for
        from pilot.model.records import PilotSpec
        from pilot.store.address import Address

        def asked(*options, **fields):
            spec, folder = PilotSpec("sge", local=False, batch_options=("-h", *options), **fields), Path.cwd() / "p"
            job = launcher_for(Launch("s", "p", spec, Address("mongodb://login", "db"), folder)).launch()
            return sh(f"qstat -j {job} | sed -nE 's/^(hard resource_list|parallel environment): *//p'").split("\\n")
    """
    as_user(
        source
        + """
        assert asked(cores=4, gpus=1) == ["gpu=0.25", "smp range: 4"]
        assert asked(nodes=2, cores=4, gpus=2) == ["gpu=0.5", "pairs range: 4"]
        assert asked(nodes=1, memory=1 << 30) == ["mem_free=256M", "whole range: 4"]
        assert asked("-pe mpi 8", memory=1 << 30) == ["mem_free=128M", "mpi range: 8"]
        assert asked("-l virtual_free=1M") == ["virtual_free=1M"]
        for too_much in ({"seconds": 7200}, {"memory": 1 << 32}, {"gpus": 3}, {"nodes": 4, "cores": 8}):
            with pytest.raises(PilotException, match="No queue of Grid Engine can ever run"):
                asked(**too_much)
        assert len(sh("qstat").splitlines()[2:]) == 5
        assert "pilot doctor --on sge" in sh("pilot doctor; true")

        with Session("managed") as session:
            manager = manager_with(session, {"resource": "sge", "cores": 3, "gpus": 1})
            (pilot,) = manager.get_pilots()
            assert pilot.wait(ACTIVE) == ACTIVE
            assert "gave the job 1 GPUs on n" in pilot.stderr  # The fixture has no devices.
        """
    )
    with cluster.memory_only_measured():
        as_user(source + '\n        assert asked(cores=2, memory=1 << 20) == ["mem_free=1M", "mpi range: 2"]')


@pytest.mark.parametrize("site", ["sge"], indirect=True)
def test_a_campaign_finishes_over_successive_jobs_and_a_qdel(cluster, as_user, user_folder):
    """Each job can finish four units. The first is then deleted, and the second reaches its wall time."""
    cluster.run("login2", "touch", user_folder / "jobs", user=True)
    as_user(
        """
        manager = UnitManager(Session("managed", name="campaign"))
        manager.autoscale({"resource": "sge", "cores": 2, "runtime": "25s", "idle_timeout": 1}, max_pilots=1)
        # Each takes a while, since a unit that is cut off would fail if it had run for nearly all of its job's time.
        line = "echo $JOB_ID >>jobs; [ $(sort -u jobs | wc -l) -gt {} ] || sleep 99; "
        line += "sleep 2; echo $PILOT_UNIT_ID >>finished"
        manager.submit_units([{"command": line.format(index // 4), "cwd": "."} for index in range(12)])
        """,
        host="login2",  # where qconf is refused
    )
    jobs = user_folder / "jobs"
    eventually(lambda: len(jobs.read_text().split()) >= 6, 60)
    cluster.delete(jobs.read_text().split()[0])
    eventually(lambda: len(set(jobs.read_text().split())) >= 3, 120)
    as_user(
        """
        manager = Session("managed", uid="campaign").get_unit_managers()[0]
        assert manager.wait_units() == [DONE] * 12, [unit.reason for unit in manager.get_units()]
        assert set(Path("finished").read_text().split()) == set(manager.list_units())
        eventually(lambda: all(pilot.state in (DONE, FAILED, CANCELED) for pilot in manager.get_pilots()))
        deleted, timed_out, *_ = manager.get_pilots()
        assert "was killed" in deleted.reason and timed_out.state == DONE, (deleted.reason, timed_out.reason)
        """,
        host="login2",
    )
    assert not cluster.jobs()
