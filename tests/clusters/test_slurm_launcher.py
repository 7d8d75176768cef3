"""What the Slurm launcher asks for, and what it makes of a controller that answers badly."""

import itertools
import shlex
import shutil
from types import SimpleNamespace

import pytest

from pilot.agent.node.allocation import find_allocation
from pilot.launchers import JobState, JobStatus, Launch, launcher_for
from pilot.launchers.batch.slurm import sbatch_options
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec
from pilot.store.address import Address
from tests.support import eventually

G = 1 << 30


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ""),
        ({"nodes": 2}, "--nodes=2 --exclusive --mem=0"),
        ({"nodes": 2, "batch_options": ("--mem-per-gpu=1G",)}, "--nodes=2 --exclusive --mem-per-gpu=1G"),
        ({"nodes": 2, "batch_options": ("-c 4",)}, "--nodes=2 -c 4"),
        (
            {"nodes": 2, "cores": 7, "gpus": 4, "memory": 4 * G},
            "--nodes=2 --ntasks-per-node=4 --gpus-per-node=2 --mem=2048",
        ),
        ({"batch_options": ("-C a100 --exclusive --comment=a b",)}, "-C a100 --exclusive '--comment=a b'"),
        ({"cores": 8, "gpus": 1, "memory": 4 * G}, "--ntasks=8 --gpus=1 --mem-per-cpu=512"),
        ({"seconds": 61, "queue": "a b", "project": "$x"}, "--time=2 '--partition=a b' '--account=$x'"),
        ({"batch_options": ("--comment=a b", "--qos high", "-C", "x y")}, "'--comment=a b' --qos high -C 'x y'"),
    ],
)
def test_sbatch_options(fields, expected):
    assert shlex.join(sbatch_options(PilotSpec(**fields))) == expected


def test_a_node_takes_its_part_from_the_script_of_the_first_release(monkeypatch):
    environment = {
        "PILOT_SLURM_NODES": "a,b,c",
        "PILOT_SLURM_END": "5000",
        "SLURM_NODEID": "2",
        "SLURM_JOB_CPUS_PER_NODE": "16(x2),3",
        "SLURM_MEM_PER_CPU": "1024",
    }
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("time.time", lambda: 4000)
    assert find_allocation(PilotSpec("slurm", cores=35, seconds=3600), now=7)[:6] == (2, 3, 3, 3 * G, 0, 1007)
    assert "SLURM_NODEID" not in environment


@pytest.fixture
def front(cluster, tmp_path, monkeypatch):
    """`front(name, line)` makes a Slurm command run `line`, in which `real` is the true command."""

    def put(name, line="real"):
        real = shlex.join([*cluster.on("login"), paths[name]])
        (tmp_path / name).write_text(f'#!/bin/bash\nwords=("$@"); real() {{ {real} "${{words[@]}}"; }}\n{line}\n')
        (tmp_path / name).chmod(0o755)

    paths = {name: shutil.which(name) for name in ("sbatch", "squeue", "scancel")}
    for name in paths:
        put(name)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return put


@pytest.fixture
def new_launcher(front, tmp_path, name):
    def make(name=name):
        spec = PilotSpec("slurm", batch_options=("--hold",), local=False)
        launcher = launcher_for(Launch("s", name, spec, Address("mongodb://login", "db"), tmp_path / "pilots" / name))
        launcher.command_timeout, launcher.unlisted_timeout = 3, 2
        return launcher

    return make


def test_unknown_is_not_gone(front, new_launcher):
    launcher = new_launcher()
    assert launcher.find() is None
    job = launcher.launch()
    for fault in ("exec sleep 60", "echo 'Unable to contact slurm controller' >&2; exit 1", "true"):
        front("squeue", fault)
        assert launcher.status(job).state is JobState.UNKNOWN
    front("squeue", "exit 1")
    with pytest.raises(PilotException):
        launcher.find()
    front("squeue")
    assert launcher.status(job) == JobStatus(JobState.PENDING, "JobHeldUser")
    assert launcher.status("99999").state is JobState.UNKNOWN
    eventually(lambda: launcher.status("99999").state is JobState.GONE)
    launcher.cancel(job)
    assert eventually(lambda: (status := launcher.status(job)).state is JobState.GONE and status.reason)


@pytest.mark.parametrize("then", ["sleep 60", "echo 'Socket timed out on send/recv operation' >&2; exit 1"])
def test_a_job_whose_sbatch_gave_no_answer_is_found_and_not_doubled(cluster, front, new_launcher, then):
    front("sbatch", f"real >/dev/null; {then}")
    job = new_launcher().launch()
    assert list(cluster.jobs()) == [job] == [new_launcher().find()]


def test_a_submit_filter_that_refuses_on_stdout_is_heard(front, new_launcher):
    front("sbatch", "echo 'Jobs need --account here.'; exit 1")
    with pytest.raises(PilotException, match="Jobs need --account here"):
        new_launcher().launch()


def test_one_squeue_serves_eight_queued_pilots(cluster, front, new_launcher, tmp_path, monkeypatch):
    """Each launcher is asked as the service does, every `poll_interval`, on a clock that skips the waits."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("batch.launcher", "ssh.shell_launcher"):
        monkeypatch.setattr(f"pilot.launchers.{module}.time", clock)
    launchers = [new_launcher(f"pilot{index}") for index in range(8)]
    jobs = {launcher: launcher.launch() for launcher in launchers}
    due, asked_at = {launcher: 50 + 1.3 * index for index, launcher in enumerate(launchers)}, []
    front("squeue", f'echo "$*" >{tmp_path}/asked; real')
    while clock.now < 180:
        clock.now = due[launcher := min(due, key=due.get)]
        assert launcher.status(jobs[launcher]) == JobStatus(JobState.PENDING, "JobHeldUser")
        due[launcher] += launcher.poll_interval
        if (asked := tmp_path / "asked").exists() and clock.now > 70:
            assert f"--jobs={','.join(sorted(jobs.values()))} " in asked.read_text()
            asked_at.append(clock.now)
        asked.unlink(missing_ok=True)
    assert len(asked_at) > 3 and min(later - earlier for earlier, later in itertools.pairwise(asked_at)) >= 10
    for launcher in launchers:
        launcher.close()
