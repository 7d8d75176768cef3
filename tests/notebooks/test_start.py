"""`pilot.start`."""

import os

import pytest

import pilot
import pilot.radical
from pilot import BadParameter, DoesNotExist, Session, list_sessions, shell, start
from tests.support import start_script


def live(manager):
    pilots = [each for owner in manager.session.get_pilot_managers() for each in owner.get_pilots()]
    return [each.uid for each in pilots if each.state not in pilot.FINAL]


def test_the_block_takes_tasks_waits_for_them_and_closes(url, name):
    with Session() as outer:
        with start(name, cores=1, scheduler="round_robin") as manager:
            unit = shell.distribute("sleep 0.2; echo done")
            assert (manager.list_units(), manager.scheduler) == ([unit.uid], "round_robin")
            (started,) = manager.get_pilots()
        assert outer.list_unit_managers() == []
    assert (unit.result(), manager.session.uid, manager.session.closed) == ("done\n", name, True)
    assert started.state in pilot.FINAL


def test_a_name_is_resumed_with_its_pilot(url, name):
    first = start(name, cores=1)
    uid, pilots = shell.distribute("true").uid, first.list_pilots()
    first.session.detach()
    with start(name, cores=1) as again:
        assert (again.uid, again.list_units(), live(again)) == (first.uid, [uid], pilots)
    with start(name, cores=1) as reopened:
        assert shell.distribute_and_wait("echo again") == "again\n"
        assert (reopened.uid, len(live(reopened))) == (first.uid, 1)


def test_tasks_go_to_the_latest_start():
    a, b = start("a", cores=1), start("b", cores=1)
    assert start("a").session is a.session
    assert [shell.distribute("true").uid] == a.list_units()
    assert (b.list_units(), len(live(a))) == ([], 1)


def test_each_start_without_a_name_is_a_new_session_in_a_script():
    assert start(cores=1).session.uid != start(cores=1).session.uid


def test_other_fields_replace_the_pilot_and_let_its_units_finish(tmp_path):
    manager = start("a", cores=1, tags="old")
    running = shell.distribute(f"until [ -e {tmp_path}/gate ]; do sleep 0.02; done")
    running.wait("Executing")
    (second,) = start("a", cores=1, tags="new").get_pilots()
    (third,) = start("a", cores=1, tags="newer").get_pilots()
    assert second.wait() == "Canceled"
    (tmp_path / "gate").touch()
    assert (running.wait(), len(running.attempts), manager.list_pilots()) == ("Done", 1, [third.uid])


def test_max_pilots_autoscales():
    start("a", cores=1, max_pilots=3)
    with start("a", cores=1, tags="new", max_pilots=2) as manager:
        assert (manager.list_pilots(), len(manager.scheduler_details["autoscale"])) == ([], 1)
        units = shell.map(["sleep 0.1"] * 4)
        assert manager.wait_units(units) == ["Done"] * 4
        assert 1 <= len(manager.list_pilots()) <= 2


@pytest.mark.parametrize(
    "arguments",
    [{"cores": 0}, {"corse": 1}, {"resource": "slurn"}, {"max_pilots": 0}, {"scheduler": "nobody's"}],
    ids=str,
)
def test_bad_arguments_leave_nothing_behind(arguments, pilot_home):
    with pytest.raises((BadParameter, DoesNotExist)):
        start("a", **arguments)
    assert list_sessions() == []
    assert list(pilot_home.glob("sessions/*")) == []


@pytest.fixture
def refusing_sbatch(tmp_path, monkeypatch):
    (sbatch := tmp_path / "sbatch").write_text("#!/bin/sh\necho 'Invalid account' >&2\nexit 1\n")
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


def test_a_refused_pilot_leaves_no_new_session_and_harms_no_old_one(mongo_url, name, monkeypatch, refusing_sbatch):
    monkeypatch.setenv("PILOT_DB_URL", mongo_url)
    with pytest.raises(BadParameter, match="Invalid account"):
        start(name, resource="slurm", runtime=5)
    assert name not in list_sessions()
    with start(name, cores=1):
        shell.distribute("true")
    with pytest.raises(BadParameter, match="Invalid account"):
        start(name, resource="slurm", runtime=5)
    with Session(uid=name) as session:
        assert (session.closed, session.status()["units"]) == (True, {"Done": 1})


def test_a_pilot_on_another_host_gets_the_managed_store(serve_ssh):
    serve_ssh()
    with start("far", resource="ssh://testhost", cores=1):
        assert shell.distribute_and_wait("echo hello") == "hello\n"
    assert (list_sessions(), list_sessions("managed")) == ([], ["far"])


def test_a_script_without_a_block_leaves_its_work_running(tmp_path):
    source = """
        import pilot
        pilot.start("left", cores=1)
        pilot.shell.distribute("until [ -e gate ]; do sleep 0.02; done; echo through")
    """
    script = start_script(tmp_path, source)
    (line,) = script.communicate(timeout=60)[1].splitlines()
    assert script.returncode == 0
    assert "1 unit goes on" in line and line.endswith("To cancel: pilot cancel left")
    (tmp_path / "gate").touch()
    with Session(uid="left") as session:
        assert session.get_unit_managers()[0].get_units()[0].result() == "through\n"


def test_a_script_that_has_waited_ends_in_silence(tmp_path):
    source = "import pilot\npilot.start(cores=1, echo=True)\npilot.shell.distribute_and_wait('echo hello')"
    assert start_script(tmp_path, source).communicate(timeout=60) == ("hello\n", "")


def test_radical_start_has_that_modules_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("RADICAL_PILOT_DBURL", url := f"sqlite:///{tmp_path}/radical.db")
    with pilot.radical.start("classic", cores=1, memory=512, queue="") as manager:
        assert (type(manager), manager.scheduler) == (pilot.radical.UnitManager, "round_robin")
    assert list_sessions(url) == ["classic"]
