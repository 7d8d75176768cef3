"""Units that run on a node's own disk."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from pilot import COPY, DONE, FAILED, LINK, BadParameter, PilotManager, Session
from tests.support import eventually, is_running, manager_with

from .trees import make, tree


def test_staging_works_as_usual_and_the_folder_is_removed(session, here, tmp_path, monkeypatch):
    def double():
        Path("doubled").write_text(Path("sorted").read_text() * 2)
        return os.getcwd()

    monkeypatch.setenv("DISK", str(disk := tmp_path / "disk"))
    make(here, {"words": "b\na\n", "folder/inner": "i", "copied": "c", "linked": "l"})
    manager = manager_with(session, {"cores": 2, "scratch": "$DISK/mine"})
    line = (
        "sort words >sorted; cat folder/inner copied linked; mkdir -p out/ro; ln -s ../sorted out/s; chmod 500 out/ro"
    )
    first = manager.submit_units(
        {
            "command": f"{line}; touch junk; cat logs/o >seen; pwd >&2",
            "input_staging": [
                "words",
                "folder",
                {"source": "copied", "action": COPY},
                {"source": "linked", "action": LINK},
            ],
            "output_staging": ["sorted", "seen", "out > result"],
            "stdout": "logs/o",
            "scratch": True,
        }
    )
    second = manager.submit_units(
        {"function": double, "input_staging": first.file("sorted"), "output_staging": "doubled", "scratch": True}
    )
    failed, lost = manager.submit_units(
        [
            {"command": "touch junk; echo why; false", "stdout": "log", "scratch": True},
            {"command": "rm words", "input_staging": "words", "output_staging": "words > back", "scratch": True},
        ]
    )
    with pytest.raises(BadParameter, match="'junk' is removed with the scratch folder"):
        first.file("junk")
    assert second.result().startswith(f"{disk}/mine/") and first.stderr.startswith(f"{disk}/mine/")
    manager.wait_units()
    assert [(here / name).read_text() for name in ("seen", "result/s", "doubled")] == ["icl", "a\nb\n", "a\nb\na\nb\n"]
    assert sorted(os.listdir(first.sandbox)) == ["STDERR", "logs", "out", "seen", "sorted"]
    assert (failed.state, tree(Path(failed.sandbox))) == (FAILED, {"log": "why\n"})
    assert lost.state == FAILED and "words' does not exist" in lost.reason
    eventually(lambda: not list(disk.glob("mine/*/unit*")))
    manager.get_pilots()[0].cancel()
    eventually(lambda: not os.listdir(disk / "mine"))


def test_the_folder_is_removed_after_a_kill(session, tmp_path):
    def start(manager):
        manager.submit_units(
            {"command": "echo $PPID >new; mv new agent; sleep 999", "scratch": True, "restartable": False}
        )
        return psutil.Process(int(eventually(lambda: next(disk.glob("*/unit*/agent"), None)).read_text()))

    disk = tmp_path / "disk"
    start(manager_with(session, {"scratch": disk})).kill()
    eventually(lambda: not os.listdir(disk))

    agent = start(manager_with(session, {"scratch": disk}))
    both = agent, agent.parent()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    [left] = disk.iterdir()
    eventually(lambda: not is_running(agent.pid))
    assert manager_with(session, {"scratch": disk}).submit_units({"command": "true", "scratch": True}).wait() == DONE
    assert not left.exists()


def test_a_disk_that_cannot_be_used_is_refused_or_named(session, tmp_path):
    (tmp_path / "file").touch()
    pilots = PilotManager(session)
    for fields, message in [
        ({"scratch": tmp_path / "file/x"}, "file is not a folder that you may write to"),
        ({"scratch": "$NO_SUCH_DISK/x"}, r"\$NO_SUCH_DISK is not set"),
        ({"sandbox": "$NO_SUCH_DISK/x"}, r"\$NO_SUCH_DISK is not set here.*scratch"),
    ]:
        with pytest.raises(BadParameter, match=message):
            pilots.submit_pilots(fields)
    late = pilots.submit_pilots({"scratch": "$DISK", "pre_bootstrap": f"export DISK={tmp_path}/file"})
    assert late.wait() == FAILED
    assert f"the scratch folder {tmp_path}/file cannot be used on" in late.reason
    manager = manager_with(session, {"cores": 1, "sandbox": f"${{NO_SUCH_DISK:-{tmp_path}}}/boxes"})
    for other in ({"cwd": "/"}, {"checkpoint_signal": "USR1"}):
        with pytest.raises(BadParameter, match="not both"):
            manager.submit_units({"command": "true", "scratch": True} | other)
    assert manager.submit_units({"command": "pwd"}).result().startswith(f"{tmp_path}/boxes/")


def test_a_sandbox_that_is_to_differ_from_node_to_node_is_refused(mongo_url, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Session(mongo_url) as session, pytest.raises(BadParameter, match=r"differs from node to node.*`scratch`"):
        PilotManager(session).submit_pilots({"resource": "slurm", "runtime": 5, "sandbox": "$TMPDIR/x"})
