"""`snakemake --executor pilot`, on a local pilot."""

import dataclasses
import os
import signal
import subprocess
import textwrap

import pytest

import pilot
from pilot.integrations.snakemake import ExecutorSettings
from tests.support import eventually, is_running

from .snakemake_runs import CONFIG, OUTPUTS, SNAKEMAKE, copy_study, outputs

ON_PILOT = ["--executor", "pilot", "--jobs", "10", "--pilot-cores", "2", "--pilot-session", "study"]


def snakemake(folder, *words):
    done = subprocess.run([*SNAKEMAKE, *words], cwd=folder, capture_output=True, text=True, timeout=170)
    return done.returncode, done.stdout + done.stderr


def write(folder, snakefile):
    (folder / "Snakefile").write_text(textwrap.dedent(snakefile))


@pytest.fixture
def opened():
    """Opens the run's Session, and gives its manager."""
    return lambda: pilot.Session(uid="study").get_unit_managers()[0]


def test_a_workflow_leaves_what_the_local_runner_leaves(tmp_path, opened):
    for name, options in (("local", ["--cores", "2"]), ("pilot", ON_PILOT)):
        folder = copy_study(tmp_path / name)
        status, printed = snakemake(folder, *options, *CONFIG)
        assert status == 0, printed
        assert outputs(folder) == OUTPUTS
    assert set(os.listdir(folder)) == set(os.listdir(tmp_path / "local"))
    assert not list(folder.glob("reads/*"))

    manager = opened()
    assert manager.session.closed and manager.counts() == {pilot.DONE: 6}
    by_rule = {unit.name: unit.description for unit in manager.get_units()}
    count = by_rule["count"]
    assert (count.cores, count.memory, count.timeout) == (2, 50_000_000, 300) and "sample" in count.metadata
    assert by_rule["simulate"].memory == 0
    assert [name for name, each in by_rule.items() if "-m snakemake" in (each.command or "")] == ["total"]

    status, printed = snakemake(folder, *ON_PILOT, *CONFIG)
    assert status == 0 and "Nothing to be done" in printed


def test_failures_are_reported_as_snakemake_does_and_spare_other_jobs(tmp_path, opened):
    write(
        tmp_path,
        """
        rule all:
            input: "broken", "huge", "flaky", "device"
        rule broken:
            output: "broken"
            log: "broken.log"
            shell: "echo in the log > {log}; touch {output}; echo $((6 * 7)) on stderr >&2; false | true"
        rule huge:
            output: "huge"
            resources: mem_mb=10**9
            shell: "touch {output}"
        rule flaky:
            output: "flaky"
            retries: 1
            resources: number=lambda wildcards, attempt: attempt
            shell: "echo try {resources.number} >> {output}; [ {resources.number} = 2 ]"
        rule device:
            output: "device"
            resources: gpu=1, tmpdir="own tmp"
            shell: "echo $CUDA_VISIBLE_DEVICES $TMPDIR $A $B > {output}; test -d \\"$TMPDIR\\""
        """,
    )
    fields = ["--pilot-gpus", "7,", "--pilot-pre-bootstrap", "export A=1", "export B=2"]
    status, printed = snakemake(tmp_path, *ON_PILOT, *fields, "--keep-going", "--show-failed-logs")
    assert status == 1 and "Traceback" not in printed, printed
    assert "Error in rule broken:" in printed and "42 on stderr" in printed and "\nin the log\n" in printed
    assert "Error in rule huge:" in printed and "Pilot refused it" in printed
    assert not (tmp_path / "broken").exists() and not (tmp_path / "huge").exists()
    assert (tmp_path / "flaky").read_text() == "try 2\n"
    assert (tmp_path / "device").read_text() == "7 own tmp 1 2\n"
    assert opened().counts() == {pilot.DONE: 2, pilot.FAILED: 2}


@pytest.fixture
def running(tmp_path):
    """A Snakemake with one job that runs until the file `go` exists, and one that waits for its cores."""
    write(
        tmp_path,
        """
        rule all:
            input: "a.txt", "b.txt"
        rule slow:
            output: "{name}.txt"
            threads: 2
            shell: "echo line >> {output}; echo $$ > new; mv new pid; until [ -e go ]; do sleep 0.1; done"
        """,
    )
    with open(tmp_path / "printed", "w") as file:
        process = subprocess.Popen([*SNAKEMAKE, *ON_PILOT], cwd=tmp_path, stdout=file, stderr=file, process_group=0)
    eventually((tmp_path / "pid").exists, 120)
    yield process
    process.kill()
    process.wait()


def test_ctrl_c_cancels_the_jobs(tmp_path, running, opened):
    os.killpg(running.pid, signal.SIGINT)
    assert running.wait(120) == 1
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert (manager := opened()).counts() == {pilot.CANCELED: 2} and manager.session.closed


def test_a_job_whose_pilot_is_lost_starts_afresh(tmp_path, running, opened):
    manager = opened()
    (first,) = manager.get_pilots()
    manager.add_pilots(pilot.PilotManager(manager.session).submit_pilots({"cores": 2, "tags": ["new"]}))
    first.cancel()
    first.wait()
    (tmp_path / "go").touch()
    assert running.wait(120) == 0, (tmp_path / "printed").read_text()
    assert [(tmp_path / name).read_text() for name in ("a.txt", "b.txt")] == ["line\n"] * 2
    assert max(len(unit.attempts) for unit in manager.get_units()) == 2


def test_jobs_fail_when_no_pilot_is_left(tmp_path, running, opened):
    opened().get_pilots()[0].cancel()
    assert running.wait(120) == 1
    printed = (tmp_path / "printed").read_text()
    assert printed.count("Error in rule slow:") >= 2 and "This wait cannot end" in printed


def test_every_field_of_a_pilot_is_a_setting():
    assert set(pilot.ComputePilotDescription.model_fields) <= {
        each.name for each in dataclasses.fields(ExecutorSettings)
    }
    settings = ExecutorSettings(gpus="2", runtime="30", max_pilots=3)
    assert pilot.ComputePilotDescription(settings.pilot_fields()).chosen() == {"gpus": 2, "runtime": 30}
