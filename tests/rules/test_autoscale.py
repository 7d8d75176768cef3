"""Which jobs the autoscaler submits and cancels."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Need, PilotSpec, ScalingRule
from pilot.service.rules.autoscale import SURPLUS_GRACE
from pilot.service.rules.events import JobGone, Launched, LaunchPostponed

from .harness import MANAGER, Harness, ran


def rule(harness, uid, max_pilots, **fields):
    spec = PilotSpec("slurm", local=False, description=uid.encode(), **fields)
    harness.request(m.Autoscale(MANAGER, ScalingRule(uid, spec, max_pilots)))


def live(harness):
    return sorted(uid for uid, pilot in harness.working_set.pilots.items() if pilot.live)


def enqueue(harness):
    for uid in live(harness):
        harness.handle_event(Launched(uid, "job", "/sandboxes", batch=True))


def test_units_go_to_the_smallest_rule_that_fits_and_never_spill_onto_gpus():
    harness = Harness()
    rule(harness, "gpu", 2, cores=2, gpus=1)
    rule(harness, "large", 1, cores=8)
    rule(harness, "small", 2, cores=2)
    harness.submit(*"abcd")
    assert live(harness) == ["small.1", "small.2"]
    harness.submit(*"efghijklmnopqrstuvwxyz")
    assert live(harness) == ["large.1", "small.1", "small.2"]
    harness.submit("train", gpus=1)
    assert live(harness) == ["gpu.1", "large.1", "small.1", "small.2"]


def test_a_gpu_rule_takes_other_units_if_nothing_else_can():
    harness = Harness()
    rule(harness, "gpu", 1, cores=4, gpus=1)
    rule(harness, "small", 1, cores=2)
    harness.submit("wide", cores=4)
    assert live(harness) == ["gpu.1"]


def test_a_refused_job_holds_back_others_and_stops_nothing():
    harness = Harness()
    rule(harness, "rule", 4, cores=1)
    harness.submit("a")
    for _ in range(10):
        harness.handle_event(LaunchPostponed("rule.1", "the partition is drained"))
    harness.submit("b")
    assert live(harness) == ["rule.1"] and harness["rule.1"].reason == "the partition is drained"
    enqueue(harness)
    assert live(harness) == ["rule.1", "rule.2"] and harness["rule.1"].reason is None


def test_queued_jobs_are_cancelled_once_no_unit_needs_them():
    harness = Harness()
    rule(harness, "rule", 4, cores=1)
    harness.submit(*"abcd")
    harness.submit("child", parents=(("d", Need.DONE),))
    enqueue(harness)
    harness.activate("rule.1", ["n1"])
    for uid in "abc":
        harness.end(uid)
    assert len(live(harness)) == 4
    harness.wait(SURPLUS_GRACE)
    assert live(harness) == ["rule.1", "rule.2"] and harness["rule.4"].kill
    harness.end("d")
    harness.wait(SURPLUS_GRACE)
    assert live(harness) == ["rule.1"] and harness.manager.rules[0].failures == 0


@pytest.mark.parametrize(("scheduler", "pilots"), [("round_robin", 3), ("direct_submission", 1)])
def test_it_grows_under_a_scheduler_that_binds_early_as_far_as_that_allows(scheduler, pilots):
    harness = Harness(scheduler)
    rule(harness, "rule", 3, cores=1)
    harness.submit("first")
    harness.activate("rule.1")
    harness.submit(*"abcdef")
    assert len(live(harness)) == pilots
    assert all(len(ran(harness.activate(uid))) == 1 for uid in live(harness)[1:])


def test_jobs_that_cannot_start_on_one_host_count_once_and_later_ones_avoid_it():
    harness = Harness()
    rule(harness, "rule", 4, cores=1)
    harness.submit(*"abcd")
    enqueue(harness)
    for uid in live(harness):
        harness.handle_event(JobGone(uid, "its sandbox is not writable", hosts=("n1",)))
    assert harness.manager.rules[0].failures == 1 and {harness[uid].avoid for uid in live(harness)} == {("n1",)}
    enqueue(harness)
    for uid, host in zip(live(harness), ("n2", "n3"), strict=False):
        harness.handle_event(JobGone(uid, "its sandbox is not writable", hosts=(host,)))
    assert "not writable" in harness.manager.rules[0].stopped
