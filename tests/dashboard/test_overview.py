import json
import random
import subprocess

import pytest

from pilot import CANCELED, DONE, EXECUTING, FAILED, UNSCHEDULED, BadParameter, DoesNotExist, Overview
from pilot.cli.sweep import Sweep
from pilot.client.views.commands import command_line
from pilot.client.views.forecast import estimate
from pilot.dashboard.timeline import lay_out
from tests.support import processes_of

from .stored import START, store_session, stored_unit


@pytest.fixture
def overview(url, name, tmp_path):
    units = [
        stored_unit(1, DONE, (0, 15), name="Alpha.*", cores=2, gpus=0.5),
        stored_unit(2, DONE, (0, 5), (20, 30), name="alpha 100%"),
        stored_unit(3, FAILED, (10, 12), name="beta", gpu_slots=1),
        stored_unit(4, EXECUTING, (20, 21), (35,)),
        stored_unit(5, UNSCHEDULED, (30, 31), cores=9),
        stored_unit(6, CANCELED),
        stored_unit(7, UNSCHEDULED, manager="reservations"),
    ]
    store_session(name, units, tmp_path)
    with Overview() as opened:
        yield opened


def test_counts_and_reasons_come_from_the_journal_without_a_service(overview, name, pilot_home):
    (session,) = [each for each in overview.sessions() if each["uid"] == name]
    assert session["units"] == {"Unscheduled": 1, "Executing": 1, "Done": 2, "Failed": 1, "Canceled": 1}
    assert [(each["state"], each["cores"], each["gpus"]) for each in session["pilots"]] == [("Active", 4, 2)]
    waiting = overview.unit(name, "unit.000005")
    assert "the unit needs cores=9" in waiting["reason"]
    assert (waiting["command"], waiting["duration"]) == ("echo 'a 5'", 1)
    assert [each["state"] for each in overview.unit(name, "unit.000004")["tries"]] == ["Failed", "Executing"]
    assert json.loads(json.dumps([session, waiting], allow_nan=False)) == [session, waiting]
    assert not overview.session(name)["served"]
    assert not processes_of(pilot_home)


def test_units_are_filtered_and_paged(overview, name):
    def numbers(**options):
        return [int(unit["uid"][-1]) for unit in overview.units(name, **options)]

    assert numbers() == [1, 2, 3, 4, 5, 6]
    assert numbers(limit=2, skip=1, newest_first=True) == [5, 4]
    assert numbers(limit=0) == []
    assert numbers(state=["failed", CANCELED]) == [3, 6]
    for search, wanted in {"ALPHA": [1, 2], ".*": [1], "%": [2], "000004": [4], "' OR 1 --": []}.items():
        assert numbers(search=search) == wanted
        assert overview.count_units(name, search=search) == len(wanted)
    assert numbers(search="a", state=FAILED) == [3]
    assert [each["start_time"] - START for each in overview.tries(name, limit=2)] == [20, 30, 35]


def test_activity_counts_every_try_exactly(overview, name):
    series = overview.activity(name, until=START + 50, points=5)
    assert [time - START for time in series.pop("time")] == [10, 20, 30, 40, 50]
    assert series == {
        "done": [0, 0.1, 0, 0.1, 0],
        "failed": [0, 0.1, 0, 0, 0],
        "cores": [2.5, 1.2, 1.1, 1.4, 1],
        "gpus": [0.5, 0.3, 0, 0, 0],
        "cores_total": [4] * 5,
        "gpus_total": [2] * 5,
    }
    assert overview.activity(name, START + 11, START + 13, points=2)["cores"] == [3, 2]


def test_failures_are_found_by_cause_and_by_reason(overview, name):
    ((failure,),) = overview.failures(name)
    assert [unit["name"] for unit in overview.units(name, cause=failure.cause_id)] == ["beta"]
    assert overview.count_units(name, cause="other") == 0
    assert overview.count_units(name, FAILED, search="CODE 1") == 1
    # A unit that waits after a failed try, and one whose earlier try failed, both ran in this time.
    early = overview.tries(name, since=START + 1, until=START + 11)
    assert [(each["uid"][-1], each["state"]) for each in sorted(early, key=lambda each: each["uid"])] == [
        ("1", "Done"),
        ("2", "Failed"),
        ("3", "Failed"),
    ]


@pytest.mark.parametrize(
    ("ended", "running", "unfinished", "left"),
    [
        ([(0, 100)] * 4, [100] * 4, 12, 290),  # Three rounds remain, and the first began 10 s ago.
        ([(0, 100)] * 4, [100], 1, 90),
        ([(0, 100)] * 4, [100] * 4, 5, 190),
        ([(-9000, -8900)] * 4, [100] * 4, 12, 290),  # The time before a retry does not count.
        ([(109 + n / 100, 109.001 + n / 100) for n in range(100)], [], 500, 5),
        ([(0, 2)], [50], 3, None),
        ([(0, 100)], [], 3, None),
        ([], [100], 3, None),
    ],
)
def test_the_time_left_follows_from_the_units_that_ended(ended, running, unfinished, left):
    assert estimate(ended, running, unfinished, now=110) == (left and pytest.approx(left))


@pytest.mark.parametrize(
    "script", ["printf %s {}", 'printf %s "<{}>"', "printf %s '<{}>'", 'printf %s "`printf %s {}`"']
)
@pytest.mark.parametrize("value", ["7", "a  b \"$HOME\" 'c' `d` \\"])
def test_the_command_that_is_shown_does_what_the_unit_does(tmp_path, script, value):
    (tmp_path / "list").write_text(value)
    (unit,) = Sweep(lines=str(tmp_path / "list")).descriptions(["bash", "-c", script])
    line = command_line([unit["executable"], *unit["arguments"]], unit["environment"])
    assert subprocess.check_output(["bash", "-c", line], text=True) == (f"<{value}>" if "<" in script else value)
    assert ("PILOT_VALUE" in line) == ("`" in script)


def test_bad_questions_are_refused(overview, name):
    with pytest.raises(DoesNotExist, match="no Session 'absent'"):
        overview.units("absent")
    with pytest.raises(DoesNotExist, match="no unit 'absent'"):
        overview.unit(name, "absent")
    for options in ({"state": "Dun"}, {"limit": -1}, {"skip": "2"}):
        with pytest.raises(BadParameter, match=next(iter(options))):
            overview.units(name, **options)
    for options in ({"since": float("nan")}, {"points": 0}, {"points": None}):
        with pytest.raises(BadParameter, match=next(iter(options))):
            overview.activity(name, **options)


def test_lanes_never_overlap_and_none_is_spare():
    dice = random.Random(1)
    starts = sorted(dice.randrange(1, 200) for _ in range(200))
    common = {"name": None, "state": "Done", "pilot_id": "p"}
    tries = [
        common
        | {"uid": number, "start_time": start, "stop_time": start + dice.randrange(1, 9)}
        | {"places": [{"node": "n", "cores": dice.randrange(1, 4), "gpus": []}]}
        for number, start in enumerate(starts)
    ]
    timeline, peak = lay_out(tries, 300), 0
    for time in range(210):
        held = sum(each["places"][0]["cores"] for each in tries if each["start_time"] <= time < each["stop_time"])
        bars = [bar for bar in timeline["bars"] if bar["start"] <= time < bar["stop"]]
        lanes = [bar["lane"] + offset for bar in bars for offset in range(bar["height"])]
        assert len(lanes) == len(set(lanes)) == held
        peak = max(peak, held)
    assert timeline["nodes"] == [{"pilot": "p", "host": "n", "lanes": peak}]
