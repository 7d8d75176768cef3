"""Several scripts in `with Session(name=..., resume=True)` at once."""

import pytest

from pilot import Overview
from pilot.model import messages as m
from tests.rules.harness import Harness
from tests.support import eventually, start_script

SCRIPT = """
import sys, pilot
name, word, cached = sys.argv[1:]
with pilot.start(name, cores=2) as manager:
    gated = f"touch {word}.runs; until [ -e {word}.go ]; do sleep 0.05; done"
    units = [manager.submit_units({"command": gated, "cwd": ".", "cores": 0, "cache": bool(cached) and name + word})]
    if (order := input()) == "raise":
        raise RuntimeError
    if order == "more":
        units.append(manager.submit_units({"command": "true"}))
print(*(unit.state for unit in units))
"""


@pytest.fixture
def start(tmp_path, name):
    def started(word, cached=""):
        script = start_script(tmp_path, SCRIPT, name, word, cached, stdin=-1)
        eventually((tmp_path / f"{word}.runs").exists)
        return script

    return started


def tell(script, order):
    print(order, file=script.stdin, flush=True)


def ends(session):
    with Overview() as overview:
        row = overview.session(session)
    return row["closed"], row["units"], [pilot["state"] for pilot in row["pilots"]]


def test_each_waits_for_its_own_units_and_the_last_closes(start, url, name, tmp_path):
    first = start("first", cached="yes")
    tell(first, "leave")  # It begins to wait while it is alone.
    second, third, fourth, killed = map(start, ("second", "third", "fourth", "killed"))
    killed.kill()
    killed.communicate()
    assert "1 pilot goes on" in third.communicate("raise\n", 100)[1]
    tell(fourth, "leave")
    for script, word in ((first, "first"), (fourth, "fourth")):
        (tmp_path / f"{word}.go").touch()
        assert script.communicate(timeout=100)[0] == "Done\n"
    assert ends(name) == (False, {"Executing": 3, "Done": 2}, ["Active"])
    tell(second, "more")
    for word in ("second", "third", "killed"):
        (tmp_path / f"{word}.go").touch()
    assert second.communicate(timeout=100)[0] == "Done Done\n"
    assert ends(name) == (True, {"Done": 6}, ["Canceled"])


def test_of_scripts_that_end_at_once_one_closes(start, name, tmp_path):
    scripts = [start(word) for word in "abc"]
    for script in scripts:
        tell(script, "leave")
    for word in "abc":
        (tmp_path / f"{word}.go").touch()
    assert [script.communicate(timeout=100)[0] for script in scripts] == ["Done\n"] * 3
    assert ends(name) == (True, {"Done": 3}, ["Canceled"])


def test_a_script_that_comes_just_before_the_close_keeps_the_session_open():
    rules = Harness()
    rules.request(m.Reopen())
    rules.request(m.Close(seen_reopening=0))
    assert not rules.working_set.session.closed
    rules.request(m.Close(seen_reopening=1))
    assert rules.working_set.session.closed
