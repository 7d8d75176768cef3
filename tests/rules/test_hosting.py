"""The rules of a service that runs inside one of its pilots' jobs."""

import pytest

from pilot.model import messages as m
from pilot.model.records import PilotSpec, ScalingRule
from pilot.service.rules.events import Hosted, LaunchFailed

from .harness import MANAGER, Harness, ran

IN_JOB = Hosted("rule.1", {})


@pytest.fixture
def harness(request):
    harness, resource = Harness(), getattr(request, "param", "slurm")
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(resource, cores=1, local=False), 1)))
    harness.submit("u")
    harness.activate("rule.1")
    return harness


def live(harness):
    return [uid for uid, pilot in harness.working_set.pilots.items() if pilot.live]


@pytest.mark.parametrize("harness", ["slurm", "sge", "pbs", "lsf"], indirect=True)
def test_one_successor_waits_behind_the_job_and_then_takes_its_place(harness):
    for _ in range(3):
        harness.handle_event(IN_JOB)
        harness.restart()
    assert live(harness) == ["rule.1", "rule.2"]
    assert (harness["rule.2"].spec.after_job, harness["rule.2"].serves) == ("job", ())
    harness.lose("rule.1")
    assert live(harness) == ["rule.2"]
    assert ran(harness.activate("rule.2")) == ["u"]


def test_a_successor_is_cancelled_when_the_work_is_done_and_queued_again_for_more(harness):
    harness.handle_event(IN_JOB)
    harness.end("u")
    harness.handle_event(IN_JOB)
    assert live(harness) == ["rule.1"] and harness["rule.2"].kill
    harness.lose("rule.2")
    harness.submit("v")
    harness.handle_event(IN_JOB)
    assert live(harness) == ["rule.1", "rule.3"]


def test_a_refused_successor_neither_repeats_nor_stops_the_rule(harness):
    harness.handle_event(IN_JOB)
    harness.handle_event(LaunchFailed("rule.2", "one job for each user"))
    harness.handle_event(IN_JOB)
    assert live(harness) == ["rule.1"]
    harness.lose("rule.1")
    assert live(harness) == ["rule.3"]


def test_units_leave_the_memory_of_the_service_and_the_store_free():
    harness = Harness()
    harness.add_pilot("p", cores=8, memory=1000)
    hosted = Hosted(None, {harness["p"].nodes[0].host: 450})
    harness.handle_event(hosted)
    assert ran(harness.submit("a", "b", "c", "d", memory=200)) == ["a", "b"]
    assert ran(harness.handle_event(Hosted(None, {}))) == ["c", "d"]
    harness.handle_event(hosted)
    for uid in "abcd":
        harness.end(uid)
    assert ran(harness.submit("whole", memory=1000)) == ["whole"]
