"""`pilot join`."""

import json
import os
import shlex
import signal
import sys

import psutil
import pytest

from pilot import CANCELED, DONE, EXECUTING, FAILED, Session, UnitManager
from tests.servers import free_port, require, sshd
from tests.support import eventually, is_running, manager_with


def test_a_host_works_off_a_session_that_has_no_script(cli, tmp_path):
    (tmp_path / "in").write_text("staged")
    session = Session(name="left")
    UnitManager(session).submit_units(
        [
            {"command": "echo $JOINER $(cat in) >out", "input_staging": [tmp_path / "in"]}
            | {"output_staging": [{"source": "out", "target": tmp_path / "out"}]},
            {"function": lambda: 6 * 7},
        ]
    )
    session.detach()
    joined = cli("join", "left", "-j", 1, "--idle-timeout", 1, "--json", env=os.environ | {"JOINER": "ada"})
    summary = json.loads(joined.stdout)
    assert (summary["state"], summary["cores"]) == ("Done", 1) and "no work for 1 s" in summary["reason"]
    assert (tmp_path / "out").read_text() == "ada staged\n"
    with Session(uid="left") as session:
        (manager,) = session.get_unit_managers()
        assert manager.get_units()[1].result() == 42
        assert [pilot.resource for pilot in manager.get_pilots()] == [f"joined://{os.uname().nodename}"]
        failing = manager.submit_units({"executable": "false"})
    cli("retry", "left", status=1)  # It cannot start a pilot like the joined one, so it starts a local one.
    assert cli.json("show", "left", failing.uid)["state"] == FAILED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_hands_the_running_units_back(cli, monkeypatch, tmp_path, number):
    monkeypatch.setenv("PILOT_LEASE", "4")
    monkeypatch.setenv("PILOT_DB_URL", f"sqlite:///{tmp_path}/store.db")
    with Session(name="busy") as session:
        joiner = cli.start("join", "busy", "-j", 1)
        assert b"joined as" in joiner.stderr.readline()
        manager = UnitManager(session)  # It is made after the pilot has joined.
        unit = manager.submit_units({"command": "[ -e pid ] || { echo $$ >pid; sleep 100; }", "cwd": tmp_path})
        sleeper = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        assert unit.wait(EXECUTING) == EXECUTING
        joiner.send_signal(number)
        joiner.communicate(timeout=100)
        if number == signal.SIGKILL:
            eventually(lambda: not is_running(sleeper))
        else:
            assert joiner.returncode == 130 and not is_running(sleeper)
            assert [pilot.state for pilot in manager.get_pilots()] == [CANCELED]
        manager.add_pilots(manager_with(session).get_pilots())
        assert unit.wait() == DONE
        manager.get_pilots()[0].cancel()


def test_refusals_and_failures_name_their_cause(cli):
    assert "There is no Session 'x'" in cli("join", "x", status=2).stderr
    with Session(name="open") as session:
        assert "cannot choose its nodes" in cli("join", "open", "--nodes", 2, status=2).stderr
        failed = cli("join", "open", "--pilot-set", "pre_bootstrap=echo no such module; false", status=3)
        assert "pre_bootstrap failed" in failed.stderr and "no such module" in failed.stderr
        manager_with(session, {"cores": 1}, scheduler="direct_submission")
        assert "serves 1 pilot" in cli("join", "open", status=2).stderr
    assert "is closed" in cli("join", "open", status=2).stderr


def test_an_absent_store_is_named_and_its_password_leaves_the_command_line(cli):
    port = free_port()
    joiner = cli.start("join", "x", "--db", f"mongodb://ada:secret@127.0.0.1:{port}")
    assert b"Put the URL in $PILOT_DB_URL" in joiner.stderr.readline()
    eventually(lambda: psutil.Process(joiner.pid).cmdline()[-2:] == ["join", "x"])
    said = joiner.communicate(timeout=100)[1].decode()
    assert joiner.returncode == 3 and f"127.0.0.1:{port}" in said and "secret" not in said


def test_a_host_that_shares_no_folder_runs_all_but_transfers(serve_ssh, mongo_url, name, pilot_home, tmp_path):
    require(sshd.missing(private=True))
    server = serve_ssh(private=pilot_home, environment={"PILOT_HOME": pilot_home})
    (tmp_path / "in").touch()
    with Session(mongo_url, name=name) as session:
        manager = UnitManager(session)
        plain, staged = manager.submit_units(
            [{"command": "echo $HOME"}, {"command": "true", "input_staging": [tmp_path / "in"]}]
        )
        server.run(shlex.join([sys.executable, "-m", "pilot", "join", name, "--db", mongo_url, "--idle-timeout", "1"]))
        assert plain.result() == f"{server.home}\n"
        assert staged.wait() == FAILED and "does not share" in staged.reason
