import cProfile
from collections import deque

import pytest
from msgspec.msgpack import encode

from pilot.model import messages as m
from pilot.model.records import Blob, Need
from tests.simulation.machine import new_unit

from .desk import MANAGER, Desk, ran


@pytest.fixture
def desk():
    desk = Desk()
    desk.add_pilot("p", cores=8)
    return desk


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("cause", "released", "canceled"),
    [(m.Cause.SUCCEEDED, ["DONE", "FINAL"], "FAILED"), (m.Cause.FAILED, ["FINAL", "FAILED"], "DONE")],
)
def test_the_four_kinds(desk, restart, cause, released, canceled):
    desk.submit("parent")
    for need in (Need.DONE, Need.FINAL, Need.FAILED, Need.STARTED):
        assert desk.submit(need.name, parents=(("parent", need),)) == []
    if restart:
        assert desk.restart() == []
    assert ran(desk.start("parent")) == ["STARTED"]
    assert ran(desk.end("parent", cause)) == released
    assert desk[canceled].state == "Canceled"


def test_a_cascade_names_its_root(desk):
    desk.submit("root", name="download")
    desk.submit("child", parents=(("root", Need.DONE),))
    desk.submit("grandchild", parents=(("child", Need.STARTED),))
    desk.end("root", m.Cause.FAILED)
    desk.submit("latecomer", parents=(("grandchild", Need.DONE),))
    for uid in ("child", "grandchild", "latecomer"):
        assert (desk[uid].cause, desk[uid].reason) == ("root", "its dependency root (download) ended Failed: failed")


def test_a_parent_may_be_submitted_after_its_child(desk):
    desk.request(m.SubmitUnits([new_unit("child", MANAGER, parents=(("later", Need.DONE),))], background=True))
    assert ran(desk.submit("later")) == ["later"]
    assert ran(desk.end("later")) == ["child"]


def test_results_and_stdout_arrive_in_the_order_of_the_arguments(desk):
    desk.submit("function", "command")
    desk.submit("child", parents=(("command", Need.RESULT), ("function", Need.RESULT)))
    desk.end("function", result=b"pickle", stdout=b"noise")
    (order,) = desk.end("command", stdout=b"tail", stdout_size=1 << 20)
    assert order.inputs == (b"tail", b"pickle")
    assert order.printed == {0: m.Printed(1 << 20, "/sandboxes/0000/command", desk["command"].work)}


def test_a_result_that_is_not_kept_goes_with_its_last_child(desk):
    desk.submit("parent", keep_result=False)
    desk.submit("a", "b", parents=(("parent", Need.RESULT),))
    desk.end("parent", result=(blob := Blob("big", 1 << 20)))
    desk.end("a")
    assert desk["parent"].outcome.result == blob
    desk.end("b")
    assert desk["parent"].outcome.dropped and desk.step.entry.garbage == [blob]


def test_a_twin_runs_only_if_the_first_fails(desk):
    assert ran(desk.submit("first", "second", "third", cache_key="key")) == ["first"]
    assert ran(desk.end("first", m.Cause.FAILED)) == ["second"]
    assert desk.end("second", result=b"answer") == desk.submit("fourth", cache_key="key") == []
    assert [(desk[uid].cached, desk[uid].outcome.result) for uid in ("third", "fourth")] == [(True, b"answer")] * 2


def test_a_singleton_waits_for_all_of_its_name(desk):
    desk.submit("a", "b", name="backup")
    desk.submit("other", name="report")
    assert desk.request(m.SubmitUnits([new_unit("single", MANAGER, name="backup")], singletons=["single"])) == []
    assert desk.end("b") == []
    assert ran(desk.end("a", m.Cause.FAILED)) == ["single"]


def chain(size):
    return [new_unit(f"u{at}", MANAGER, parents=((f"u{at - 1}", Need.RESULT),) if at else ()) for at in range(size)]


def fan_in(size):
    leaves = [new_unit(f"u{at}", MANAGER) for at in range(size)]
    return [*leaves, new_unit("sum", MANAGER, parents=tuple((leaf.uid, Need.RESULT) for leaf in leaves))]


def cost_per_unit(units):
    """Function calls and journal bytes, with one report in each step."""
    desk, running, size = Desk(), deque(), 0
    desk.add_pilot("p", cores=2)
    with cProfile.Profile() as profile:
        desk.apply("client", [m.SubmitUnits(units)])
        while step := desk.rules.decide():
            size += len(encode(step.entry))
            running.extend(ran(step.orders.get("p/0", ())))
            if running:
                desk.apply("p/0", [desk.ending(running.popleft(), result=b"1")])
    assert desk.manager.counts == {"Done": len(units)}
    return sum(each.callcount for each in profile.getstats()) / len(units), size / len(units)


@pytest.mark.parametrize("graph", [chain, fan_in])
def test_a_unit_of_a_large_graph_costs_what_one_of_a_small_graph_does(graph):
    assert cost_per_unit(graph(10_000)) == pytest.approx(cost_per_unit(graph(200)), rel=0.1)


def test_a_failure_cancels_a_long_chain_in_one_step(desk):
    desk.request(m.SubmitUnits(chain(10_000)))
    desk.end("u0", m.Cause.FAILED)
    assert desk.manager.counts == {"Failed": 1, "Canceled": 9_999} and desk["u9999"].cause == "u0"


def test_singletons_name_one_unit_each_and_keep_their_turns_when_one_is_cancelled(desk):
    uids = [f"s{at}" for at in range(5)]
    assert ran(desk.request(m.SubmitUnits([new_unit(uid, MANAGER, name="n") for uid in uids], singletons=uids))) == [
        "s0"
    ]
    assert [len(desk[uid].parents) for uid in uids] == [0, 1, 1, 1, 1]
    assert desk.cancel("s1") == desk.cancel("s2") == desk.restart() == desk.cancel("s4") == []
    assert desk.request(m.SubmitUnits([new_unit("late", MANAGER, name="n")], singletons=["late"])) == []
    assert [ran(desk.end(uid)) for uid in ("s0", "s3")] == [["s3"], ["late"]]
