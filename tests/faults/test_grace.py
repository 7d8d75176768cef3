"""The time between SIGTERM and SIGKILL, and what a function makes of SIGTERM."""

import time
from pathlib import Path

import pytest

from pilot import CANCELED, FAILED, BadParameter, task
from tests.faults.tools import agent_of
from tests.support import eventually


def slow_to_stop(folder, seconds, **fields):
    """Its main process dies of SIGTERM at once, and its child takes `seconds` to save."""
    child = f'trap "sleep {seconds}; touch saved; exit" TERM; touch ready; sleep 600 & wait'
    return {"command": f"bash -c '{child}' & wait", "cwd": folder, **fields}


def test_a_unit_has_its_grace_and_no_more(manager, tmp_path):
    folders = {grace: tmp_path / str(grace) for grace in ("1m", None, 0)}
    units = []
    for grace, folder in folders.items():
        folder.mkdir()
        units.append(manager.submit_units(slow_to_stop(folder, 0.5 if grace == 0 else 5, grace=grace, cores=0)))
        eventually((folder / "ready").exists)
    manager.cancel_units(units)
    assert manager.wait_units(units) == [CANCELED] * 3
    assert [(folder / "saved").exists() for folder in folders.values()] == [True, False, False]
    assert units[0].description["grace"] == 60
    with pytest.raises(BadParameter, match="grace"):
        manager.submit_units({"command": "true", "grace": -1})


def test_neither_supervisor_nor_service_cuts_a_long_grace_short(manager, tmp_path):
    (pilot,) = manager.get_pilots()
    unit = manager.submit_units(slow_to_stop(tmp_path, 26, grace=60))
    eventually((tmp_path / "ready").exists)
    agent_of(pilot).parent().terminate()
    pilot.wait()
    assert (tmp_path / "saved").exists()
    assert "its pilot ended" in unit.attempts[0].reason


def test_close_waits_for_a_grace_that_is_longer_than_its_own_timeout(manager, tmp_path, monkeypatch):
    monkeypatch.setattr("pilot.client.api.closing._CLOSE_TIMEOUT", 0.2)
    unit = manager.submit_units(slow_to_stop(tmp_path, 2, grace=60))
    eventually((tmp_path / "ready").exists)
    unit.wait("Executing")
    manager.session.close()
    assert (tmp_path / "saved").exists()
    assert unit.state == CANCELED


def tidy(folder, how):
    try:
        try:
            Path(folder, "ready").touch()
            sleep_long.distribute_and_wait() if how == "waiting" else time.sleep(600)
        except Exception:
            Path(folder, "caught").touch()
    except BaseException:
        if how == "returning":
            return "half"
        raise
    finally:
        print("tidied")


@task(cores=2)
def sleep_long():
    time.sleep(600)


@pytest.mark.parametrize("how", ["raising", "returning", "waiting"])
def test_a_stopped_function_runs_its_finally_and_is_never_done(manager, tmp_path, how):
    unit = manager.submit_units({"function": tidy, "args": [str(tmp_path), how]})
    eventually((tmp_path / "ready").exists)
    if how == "waiting":
        eventually(lambda: len(manager.get_units(state="Executing")) == 2)
    unit.cancel()
    assert (unit.wait(), unit.stdout) == (CANCELED, "tidied\n")
    assert not (tmp_path / "caught").exists()


def test_a_function_that_returns_after_its_timeout_has_failed(manager, tmp_path):
    manager.submit_units({"function": tidy, "args": [None, None]}).wait()  # The next call finds a loaded worker.
    unit = manager.submit_units({"function": tidy, "args": [str(tmp_path), "returning"], "timeout": 2})
    assert (unit.wait(), unit.stdout) == (FAILED, "tidied\n")
    assert unit.reason == "it ran longer than its timeout of 2 s"
