"""Where the service sends an actor's calls, and what its replicas keep from running."""

from pilot.model import messages as m
from pilot.model.reasons import why_stalled
from pilot.model.records import ActorPart
from pilot.model.states import State
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


def construct(rules, uid):
    return rules.report(m.Started(uid, rules[uid].attempt, 0.0, rules[uid].assignment.places[0], ready=True))


def start_actor(rules, replicas=1, **fields):
    """Returns the replicas' uids, and the fields of a call."""
    part = ActorPart("actor", replicas)
    rules.submit(*part.replica_uids, actor=part, **fields)
    for uid in part.replica_uids:
        construct(rules, uid)
    return part.replica_uids, {"cores": 0, "actor": ActorPart("actor", replicas, "method")}


def test_no_call_goes_to_a_replica_whose_node_is_ending():
    rules = Harness()
    rules.add_pilot("pilot", cores=2, hosts=["a", "b"])
    (replica,), call = start_actor(rules)
    assert ran(rules.submit("early", **call)) == ["early"]
    rules.end("early")
    rules.report(m.Leaving("it got SIGTERM"), agent=f"pilot/{rules[replica].assignment.places[0].node}")
    assert rules["pilot"].live and not all(node.usable for node in rules["pilot"].nodes)
    assert ran(rules.submit("late", **call)) == []
    assert rules["late"].state is State.UNSCHEDULED


def test_a_wait_raises_for_ranks_that_fit_one_node_if_each_node_has_a_replica():
    rules = Harness()
    rules.add_pilot("pilot", cores=8, hosts=["a", "b"])
    start_actor(rules, replicas=2)
    assert ran(rules.submit("ranks", cores=4, mpi=True)) == []
    records = rules.working_set
    why = why_stalled([rules["ranks"]], records.managers, records.pilots, records.units.get, records.now)
    assert "the actor actor.0 holds what it needs" in why
    assert ran(rules.submit("spread", cores=5, mpi=True)) == ["spread", "spread"]


def test_a_stopped_actor_that_is_retried_with_a_call_ends_after_that_call():
    rules = Harness()
    rules.add_pilot("pilot")
    (replica,), call = start_actor(rules)
    rules.submit("call", **call)
    rules.end("call", m.Cause.FAILED)
    rules.request(m.StopActor("actor"))
    rules.end(replica)
    drafts = [new_unit("call", MANAGER, **call), new_unit(replica, MANAGER, actor=ActorPart("actor", 1))]
    assert ran(rules.request(m.RetryUnits(drafts))) == [replica]
    rules.restart()
    assert ran(construct(rules, replica)) == ["call"]
    assert rules.end("call") == [m.Recall(replica, rules[replica].attempt)]
    rules.end(replica)
    assert rules.states("call", replica) == [State.DONE, State.DONE]


def test_a_long_unit_runs_once_an_actor_has_left_the_only_pilot_with_time_for_it():
    rules = Harness()
    rules.add_pilot("long")
    (replica,), _ = start_actor(rules)
    rules.add_pilot("short", seconds=60)
    assert rules.submit("unit", estimate=100) == []
    rules.request(m.StopActor("actor"))
    assert ran(rules.end(replica)) == ["unit"]
