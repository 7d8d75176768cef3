"""What becomes of the units that a running unit has submitted."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Need, Unit
from pilot.model.states import State
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


def try_of(harness, uid):
    return m.RunningTry(uid, harness[uid].tries + (harness[uid].assignment.started is None), harness[uid].pilot)


def spawn(harness, sender, *uids, **fields):
    sender = try_of(harness, sender) if isinstance(sender, str) else sender
    units = [new_unit(uid, MANAGER, **fields) for uid in uids]
    return harness.request(m.SubmitUnits(units, True, sender.uid, list(uids), spawner_try=sender))


def stopped(orders):
    return [order.uid for order in orders if isinstance(order, m.Cancel)]


@pytest.fixture
def harness():
    harness = Harness()
    harness.add_pilot("pilot", cores=4)
    harness.submit("parent", retries=1)
    harness.start("parent")
    return harness


@pytest.mark.parametrize("restart", [False, True])
def test_the_next_try_waits_until_all_descendants_have_ended(harness, restart):
    spawn(harness, "parent", "child")
    spawn(harness, "child", "grandchild")
    spawn(harness, "child", "waiting", cores=4)
    for uid, cause, stops in (("parent", m.Cause.FAILED, "child"), ("child", m.Cause.CANCELED, "grandchild")):
        assert not restart or not harness.restart()
        orders = harness.end(uid, cause)
        assert (ran(orders), stopped(orders)) == ([], [stops])
    assert not restart or not harness.restart()
    assert ran(harness.end("grandchild", m.Cause.CANCELED)) == ["parent"]
    assert harness.states("child", "grandchild", "waiting") == [State.CANCELED] * 3
    assert harness["child"].reason == "parent, which submitted it, must start again"


def test_a_lost_pilot_takes_the_children_on_other_pilots_too(harness):
    harness.add_pilot("other")
    spawn(harness, "parent", "near", pilot="pilot")
    spawn(harness, "parent", "far", pilot="other")
    assert stopped(harness.lose("pilot")).count("far") == 1
    assert ran(harness.end("far", m.Cause.CANCELED)) == ["parent"]
    assert harness.states("near", "far") == [State.CANCELED] * 2


def test_what_a_done_unit_leaves_behind_goes_on_even_if_it_is_retried_and_fails(harness):
    sender = try_of(harness, "parent")
    spawn(harness, sender, "child")
    assert not harness.end("parent")
    assert ran(spawn(harness, sender, "late")) == ["late"]
    harness.request(m.RetryUnits([Unit("parent", MANAGER, harness["child"].profile, b"")]))
    harness.restart()
    assert not harness.end("parent", m.Cause.FAILED)


def test_children_go_on_through_a_checkpoint(harness):
    spawn(harness, "parent", "child")
    orders = harness.end("parent", m.Cause.CHECKPOINTED)
    assert (ran(orders), stopped(orders)) == (["parent"], [])


def test_a_submission_from_a_try_that_is_over_never_runs(harness):
    first = try_of(harness, "parent")
    harness.end("parent", m.Cause.FAILED)
    second = try_of(harness, "parent")
    harness.add_pilot("other", cores=2)
    harness.lose("pilot")  # The second try never reported its start, so the third has its number.
    assert try_of(harness, "parent").number == second.number
    assert not spawn(harness, first, "a") and not spawn(harness, second, "b")
    assert harness.states("a", "b") == [State.CANCELED] * 2
    assert ran(spawn(harness, "parent", "c")) == ["c"]


@pytest.mark.parametrize("fields", [{}, {"cache_key": "key"}])
def test_the_next_try_may_submit_the_same_name_again(harness, fields):
    spawn(harness, "parent", "name", **fields)
    harness.end("parent", m.Cause.FAILED)
    harness.end("name", m.Cause.CANCELED)
    assert ran(spawn(harness, "parent", "name", **fields)) == ["name"]


def test_a_shared_child_lasts_as_long_as_one_of_its_submitters(harness):
    harness.submit("other")
    for uid in ("parent", "other"):
        spawn(harness, uid, "shared", cache_key="key")
    assert stopped(harness.end("parent", m.Cause.FAILED)) == []
    assert stopped(harness.end("other", m.Cause.FAILED)) == ["shared"]


def test_an_orphan_that_the_script_submits_meanwhile_runs_again(harness):
    spawn(harness, "parent", "shared", cache_key="key")
    harness.end("parent", m.Cause.FAILED)
    assert ran(harness.submit("shared", cache_key="key")) == ["parent"]
    assert ran(harness.end("shared", m.Cause.CANCELED)) == ["shared"]
    assert stopped(harness.end("parent", m.Cause.FAILED)) == []


def test_a_name_that_other_units_wait_for_survives_a_try_but_not_the_unit(harness):
    spawn(harness, "parent", "first", "unneeded")
    spawn(harness, "parent", "second", parents=(("first", Need.DONE),))
    harness.submit("outsider", parents=(("second", Need.DONE),))
    assert stopped(harness.end("parent", m.Cause.FAILED)) == ["unneeded"]
    harness.end("unneeded", m.Cause.CANCELED)
    assert stopped(harness.end("parent", m.Cause.FAILED)) == ["first"]
    assert harness.states("second", "outsider") == [State.CANCELED] * 2
