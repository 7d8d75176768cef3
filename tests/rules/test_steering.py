"""Pausing a manager, and changing units that have not started."""

import pytest

from pilot.model import messages as m
from pilot.model.reasons import PAUSED, why_stalled, why_waiting
from pilot.model.records import Need, PilotSpec, ScalingRule, profile_of
from pilot.model.states import State
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


def pause(rules, paused=True):
    return rules.request(m.PauseUnits(MANAGER, paused))


def update(*uids, **changes):
    return m.UpdateUnits([new_unit(uid, MANAGER, **changes) for uid in uids], tuple(changes))


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_a_pause_takes_orders_back_and_outlasts_the_service(scheduler):
    rules = Harness(scheduler)
    rules.add_pilot("pilot", cores=2)
    assert ran(rules.submit("running", "ordered", "waiting", "cancelled")) == ["running", "ordered"]
    rules.start("running")
    assert pause(rules) == [m.Recall("ordered", 1)]
    assert rules.hand_back("ordered") + rules.end("running") + rules.submit("late") + rules.restart() == []
    rules.cancel("cancelled")
    assert ran(pause(rules, False)) == ["ordered", "waiting"]
    assert ran(rules.end("ordered")) == ["late"]
    assert rules.end("waiting") == []


def test_a_paused_manager_starts_no_pilot_and_stalls_no_wait():
    rules = Harness()
    pause(rules)
    rules.submit("a")
    found = rules.working_set
    assert why_waiting(rules["a"], rules.manager, found.pilots, found.units.get, 0) == PAUSED
    assert why_stalled([rules["a"]], found.managers, found.pilots, found.units.get, 0) is None
    rules.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=1), 1)))
    assert not found.pilots
    pause(rules, False)
    assert list(found.pilots) == ["rule.1"]


def test_a_running_unit_gets_its_nested_units_during_a_pause():
    rules = Harness()
    rules.add_pilot("pilot", cores=2)
    rules.submit("outer")
    rules.start("outer")
    pause(rules)
    nested = [new_unit(uid, MANAGER) for uid in ("inner", "left behind")]
    assert ran(rules.request(m.SubmitUnits(nested, spawner="outer"))) == ["inner"]
    rules.start("inner")
    assert rules.end("outer") == []
    assert ran(pause(rules, False)) == ["left behind"]


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_a_new_priority_reorders_waiting_units(scheduler):
    rules = Harness(scheduler)
    rules.add_pilot("pilot")
    rules.submit("a", "b", "c", "d")
    rules.start("a")
    rules.request(update("a", "d", priority=1))
    rules.request(update("b", priority=-1))
    assert rules["a"].priority == 0
    assert [ran(rules.end(uid)) for uid in "adc"] == [["d"], ["c"], ["b"]]


def test_an_ordered_unit_changes_only_if_it_is_handed_back():
    rules = Harness()
    rules.add_pilot("pilot", cores=2)
    rules.submit("returns", "starts", retries=1)
    assert rules.request(update("returns", "starts", cores=2)) == [m.Recall("returns", 1), m.Recall("starts", 1)]
    assert rules.request(update("returns", priority=5)) + rules.restart() + rules.start("starts") == []
    assert rules.hand_back("returns") == []
    assert ran(rules.end("starts", m.Cause.FAILED)) == ["returns"]
    assert (rules["returns"].needs.cores, rules["returns"].priority, rules["starts"].needs.cores) == (2, 5, 1)


def test_a_unit_that_waits_for_a_parent_can_change():
    rules = Harness()
    rules.add_pilot("pilot", cores=2)
    rules.submit("parent")
    rules.submit("child", parents=(("parent", Need.DONE),))
    assert rules.request(update("child", cores=2)) == []
    (order,) = rules.end("parent")
    assert (order.uid, profile_of(order.profile).cores) == ("child", 2)


def test_an_update_that_fits_no_pilot_changes_nothing():
    rules = Harness()
    rules.add_pilot("pilot")
    rules.submit("a", "b")
    assert rules.try_request(update("a", "b", cores=3, priority=1)) == []
    assert "would fit no pilot" in rules.refusal.message
    assert [(rules[uid].needs.cores, rules[uid].priority) for uid in "ab"] == [(1, 0)] * 2
    assert rules.states("a") == [State.PENDING_EXECUTION]


def test_a_unit_that_was_too_long_for_every_pilot_runs_with_a_shorter_estimate():
    rules = Harness(raise_insufficient=False)
    rules.add_pilot("pilot", seconds=60)
    rules.submit("running")
    rules.submit("a", "b", estimate=100)
    rules.request(update("b", estimate=5))
    assert ran(rules.end("running")) == ["b"]
