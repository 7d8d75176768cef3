import cProfile
from collections import deque

import pytest
from msgspec.msgpack import encode

from pilot.model import messages as m
from pilot.model.records import Blob, Need
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


@pytest.fixture
def harness():
    harness = Harness()
    harness.add_pilot("p", cores=8)
    return harness


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("cause", "released", "canceled"),
    [(m.Cause.SUCCEEDED, ["DONE", "FINAL"], "FAILED"), (m.Cause.FAILED, ["FINAL", "FAILED"], "DONE")],
)
def test_the_four_kinds(harness, restart, cause, released, canceled):
    harness.submit("parent")
    for need in (Need.DONE, Need.FINAL, Need.FAILED, Need.STARTED):
        assert harness.submit(need.name, parents=(("parent", need),)) == []
    if restart:
        assert harness.restart() == []
    assert ran(harness.start("parent")) == ["STARTED"]
    assert ran(harness.end("parent", cause)) == released
    assert harness[canceled].state == "Canceled"


def test_a_cascade_names_its_root(harness):
    harness.submit("root", name="download")
    harness.submit("child", parents=(("root", Need.DONE),))
    harness.submit("grandchild", parents=(("child", Need.STARTED),))
    harness.end("root", m.Cause.FAILED)
    harness.submit("latecomer", parents=(("grandchild", Need.DONE),))
    for uid in ("child", "grandchild", "latecomer"):
        assert (harness[uid].cause, harness[uid].reason) == (
            "root",
            "its dependency root (download) ended Failed: failed",
        )


def test_a_parent_may_be_submitted_after_its_child(harness):
    harness.request(m.SubmitUnits([new_unit("child", MANAGER, parents=(("later", Need.DONE),))], background=True))
    assert ran(harness.submit("later")) == ["later"]
    assert ran(harness.end("later")) == ["child"]


def test_results_and_stdout_arrive_in_the_order_of_the_arguments(harness):
    harness.submit("function", "command")
    harness.submit("child", parents=(("command", Need.RESULT), ("function", Need.RESULT)))
    harness.end("function", result=b"pickle", stdout=b"noise")
    (order,) = harness.end("command", stdout=b"tail", stdout_size=1 << 20)
    assert order.inputs == (b"tail", b"pickle")
    assert order.printed == {0: m.Printed(1 << 20, "/sandboxes/0000/command", harness["command"].work)}


def test_a_result_that_is_not_kept_goes_with_its_last_child(harness):
    harness.submit("parent", keep_result=False)
    harness.submit("a", "b", parents=(("parent", Need.RESULT),))
    harness.end("parent", result=(blob := Blob("big", 1 << 20)))
    harness.end("a")
    assert harness["parent"].outcome.result == blob
    harness.end("b")
    assert harness["parent"].outcome.dropped and harness.step.entry.garbage == [blob]


def test_a_unit_with_the_same_work_runs_only_if_the_first_fails(harness):
    assert ran(harness.submit("first", "second", "third", cache_key="key")) == ["first"]
    assert ran(harness.end("first", m.Cause.FAILED)) == ["second"]
    assert harness.end("second", result=b"answer") == harness.submit("fourth", cache_key="key") == []
    assert [(harness[uid].cached, harness[uid].outcome.result) for uid in ("third", "fourth")] == [
        (True, b"answer")
    ] * 2


def test_a_singleton_waits_for_all_of_its_name(harness):
    harness.submit("a", "b", name="backup")
    harness.submit("other", name="report")
    assert harness.request(m.SubmitUnits([new_unit("single", MANAGER, name="backup")], singletons=["single"])) == []
    assert harness.end("b") == []
    assert ran(harness.end("a", m.Cause.FAILED)) == ["single"]


def chain(size):
    return [new_unit(f"u{at}", MANAGER, parents=((f"u{at - 1}", Need.RESULT),) if at else ()) for at in range(size)]


def fan_in(size):
    leaves = [new_unit(f"u{at}", MANAGER) for at in range(size)]
    return [*leaves, new_unit("sum", MANAGER, parents=tuple((leaf.uid, Need.RESULT) for leaf in leaves))]


def cost_per_unit(units):
    """Function calls and journal bytes, with one report in each step."""
    harness, running, size = Harness(), deque(), 0
    harness.add_pilot("p", cores=2)
    with cProfile.Profile() as profile:
        harness.apply("client", [m.SubmitUnits(units)])
        while step := harness.rules.decide():
            size += len(encode(step.entry))
            running.extend(ran(step.orders.get("p/0", ())))
            if running:
                harness.apply("p/0", [harness.ending(running.popleft(), result=b"1")])
    assert harness.manager.counts == {"Done": len(units)}
    return sum(each.callcount for each in profile.getstats()) / len(units), size / len(units)


@pytest.mark.parametrize("graph", [chain, fan_in])
def test_a_unit_of_a_large_graph_costs_what_one_of_a_small_graph_does(graph):
    assert cost_per_unit(graph(10_000)) == pytest.approx(cost_per_unit(graph(200)), rel=0.1)


def test_a_failure_cancels_a_long_chain_in_one_step(harness):
    harness.request(m.SubmitUnits(chain(10_000)))
    harness.end("u0", m.Cause.FAILED)
    assert harness.manager.counts == {"Failed": 1, "Canceled": 9_999} and harness["u9999"].cause == "u0"


def test_singletons_name_one_unit_each_and_keep_their_turns_when_one_is_cancelled(harness):
    uids = [f"s{at}" for at in range(5)]
    assert ran(harness.request(m.SubmitUnits([new_unit(uid, MANAGER, name="n") for uid in uids], singletons=uids))) == [
        "s0"
    ]
    assert [len(harness[uid].parents) for uid in uids] == [0, 1, 1, 1, 1]
    assert harness.cancel("s1") == harness.cancel("s2") == harness.restart() == harness.cancel("s4") == []
    assert harness.request(m.SubmitUnits([new_unit("late", MANAGER, name="n")], singletons=["late"])) == []
    assert [ran(harness.end(uid)) for uid in ("s0", "s3")] == [["s3"], ["late"]]
