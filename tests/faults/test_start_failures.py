"""A pilot that cannot start says why in its reason."""

import re
import subprocess
import sys

import pytest

from pilot import ACTIVE, FAILED, PilotManager, Session
from pilot.launchers.start_failure import start_failure
from pilot.store.address import Address


@pytest.fixture
def causes(tmp_path):
    """Descriptions of pilots that cannot start, each with its reason."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "text").touch()
    line = "it could not start: pre_bootstrap failed: "
    python = "it could not start: its python, {}, cannot run the agent: "
    return [
        (
            {"pre_bootstrap": ["true", "echo no module gcc >&2; false"]},
            rf"{line}echo no module gcc >&2; false \(exit code 1\); its last output was: no module gcc$",
        ),
        ({"pre_bootstrap": ["exit 7"]}, rf"{line}exit 7 \(exit code 7\)"),
        ({"pre_bootstrap": ["modul load gcc"]}, rf"{line}modul load gcc \(exit code 127\).*command not found"),
        ({"python": "/no/python"}, python.format("/no/python") + "/no/python: No such file"),
        ({"python": "/bin/true"}, python.format("/bin/true") + "it is not Python"),
        ({"python": tmp_path / "text"}, python.format(".*") + ".*Permission denied"),
        ({"python": tmp_path / "bare/bin/python"}, python.format(".*") + "Pilot is not installed for it"),
        ({"sandbox": "/proc/nowhere"}, "it could not start: its sandbox folder /proc/nowhere.* is not writable"),
        ({"gpus": 2, "pre_bootstrap": ["export CUDA_VISIBLE_DEVICES="]}, "it could not start: .*gpus"),
    ]


@pytest.mark.parametrize("resource", ["localhost", "ssh://testhost"])
def test_the_reason_names_the_cause(resource, causes, request, name):
    url = None
    if resource != "localhost":
        request.getfixturevalue("serve_ssh")()
        url = request.getfixturevalue("mongo_url")
    with Session(url, name=name) as session:
        pilots = PilotManager(session)
        for description, reason in causes:
            pilot = pilots.submit_pilots({"resource": resource, "cores": 1, **description})
            assert pilot.wait() == FAILED
            assert re.match(reason, pilot.reason), pilot.reason


def test_neither_the_reason_nor_the_log_holds_a_password(session, monkeypatch):
    monkeypatch.setenv("MIRROR", "https://me:hunter2@example.invalid/simple")
    pilot = PilotManager(session).submit_pilots({"pre_bootstrap": ["export API_TOKEN=abc123; echo $MIRROR; false"]})
    assert pilot.wait() == FAILED
    assert "https://me:***@example.invalid" in pilot.reason
    assert not re.search("hunter2|abc123", f"{pilot.reason} {pilot.log}")


def test_the_log_of_a_live_pilot_holds_no_password(session):
    pilot = PilotManager(session).submit_pilots({"cores": 1, "pre_bootstrap": ["echo API_TOKEN=abc123"]})
    assert pilot.wait(ACTIVE) == ACTIVE
    assert "API_TOKEN=***" in pilot.stderr


@pytest.mark.parametrize(
    ("log", "ending", "reason"),
    [
        (
            "2026-01-02 03:04:05,678 ERROR The pilot cannot start: no GPU.\n"
            "srun: error: n1: task 0: Exited with exit code 1\nsrun: Terminating StepId=4.0\n"
            "slurmstepd-n2: error: *** STEP 4.0 ON n2 CANCELLED AT 2026-01-02T03:04:05 ***\n",
            "its Slurm job 4 ended as FAILED",
            "its Slurm job 4 ended as FAILED, since it could not start: no GPU",
        ),
        ("", "its Slurm job 4 ended as CANCELLED", "its Slurm job 4 ended as CANCELLED"),
        (
            "Traceback (most recent call last):\nImportError: no msgspec\n",
            "its agent exited with code 1",
            "its agent exited with code 1; its last output was: ImportError: no msgspec",
        ),
        ("The pilot cannot start: login as pilot failed", "its agent ended", "it could not start: login as *** failed"),
    ],
)
def test_the_reason_is_read_from_the_log(log, ending, reason):
    assert start_failure(log, ending, Address("mongodb://me:pilot@127.0.0.1", "pilot")) == reason
