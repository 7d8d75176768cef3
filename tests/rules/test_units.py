"""A unit's way through the rules: submission, reports, retries, cancels and losses."""

import pytest

from pilot.model import messages as m
from pilot.model.records import CLOSED, Manager, Need, Unit
from pilot.service.rules.events import Transferred
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


@pytest.fixture
def harness():
    harness = Harness()
    harness.add_pilot("p", cores=2)
    return harness


def retry(harness, *uids):
    units = [Unit(uid, MANAGER, harness[uid].profile, harness[uid].work, parents=harness[uid].parents) for uid in uids]
    return harness.try_request(m.RetryUnits(units))


def make_brief(harness, pilot="p"):
    """Let units pass so quickly that the agent is given a queue."""
    for uid in (f"{pilot}-warm-up-{index}" for index in range(4)):
        harness.submit(uid)
        harness.end(uid, seconds=0.001)


def test_a_unit_passes_each_state_once(harness):
    orders = harness.submit("u")
    unit = harness["u"]
    assert orders == [m.Run("u", 1, 1, unit.order, (0, unit.order, 0), unit.profile, unit.work)]
    assert harness.start("u") == []
    assert harness.end("u", exit_code=0) == []
    assert harness.history("u") == ["Scheduling", "PendingExecution", "Allocating", "Executing", "Done"]
    assert [(each.pilot, each.exit_code) for each in unit.attempts] == [("p", 0)]
    assert harness.decide() == [] and harness.step is None


def test_a_repeated_or_overtaking_batch_is_left_alone(harness):
    cursor = harness.rules.cursor("client")
    for number in (cursor, cursor + 2):
        harness.rules.apply(m.Batch("client", number, [m.SubmitUnits([new_unit("u", MANAGER)])]))
    assert harness.decide() == [] and harness.step is None


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (new_unit("bad", MANAGER, cores=3), "BadParameter", "has cores=2, and the unit needs cores=3"),
        (new_unit("bad", MANAGER, tags=("ssd",)), "BadParameter", "lacks the tags"),
        (new_unit("bad", MANAGER, parents=(("ghost", Need.DONE),)), "DoesNotExist", "'ghost'"),
        (new_unit("bad", "stranger"), "DoesNotExist", "no manager 'stranger'"),
    ],
)
def test_a_refused_submission_leaves_nothing(harness, bad, error, words):
    assert harness.try_request(m.SubmitUnits([new_unit("good", MANAGER), bad])) == []
    assert harness.refusal.error == error and words in harness.refusal.message
    assert not harness.working_set.units


def test_in_the_background_only_the_unit_that_cannot_fit_fails(harness):
    units = [new_unit("wide", MANAGER, cores=3), new_unit("good", MANAGER)]
    assert ran(harness.request(m.SubmitUnits(units, background=True))) == ["good"]
    assert harness["wide"].state == "Failed" and "cores=3" in harness["wide"].reason


def test_an_unreadable_request_is_refused(harness):
    harness.apply("other", None)
    assert [refusal.error for refusal in harness.working_set.writers["other"].refusals] == ["BadParameter"]


def test_a_retry_does_not_pass_failed(harness):
    harness.submit("u", retries=1)
    assert [(order.attempt, order.number) for order in harness.end("u", m.Cause.FAILED, exit_code=3)] == [(2, 2)]
    assert "Failed" not in harness.history("u")
    assert harness.end("u", m.Cause.FAILED, exit_code=4) == []
    assert (harness["u"].state, [each.exit_code for each in harness["u"].attempts]) == ("Failed", [3, 4])


def test_reports_of_a_superseded_attempt_change_nothing(harness):
    harness.submit("u", retries=1)
    late, failure = harness.ending("u"), harness.ending("u", m.Cause.FAILED)
    harness.report(failure)
    for report in (late, failure, m.Returned("u", 1), m.Started("u", 1, 0, late.place)):
        assert harness.report(report) == [] and harness.step.entry.units == []


def test_a_cancel_waits_for_the_agent_that_may_have_started_the_unit(harness):
    harness.submit("running", "ordered", "waiting")
    harness.start("running")
    assert harness.cancel("running", "ordered", "waiting") == [m.Cancel("ordered", 1), m.Cancel("running", 1)]
    assert harness.states("running", "ordered", "waiting") == ["Executing", "PendingExecution", "Canceled"]
    assert harness.submit("next") == []
    assert ran(harness.hand_back("ordered")) == ["next"]
    harness.end("running", m.Cause.CANCELED)
    assert harness.states("running", "ordered") == ["Canceled", "Canceled"]


def test_a_unit_that_succeeds_before_its_cancel_arrives_is_done(harness):
    harness.submit("u")
    harness.cancel("u")
    harness.end("u")
    assert harness["u"].state == "Done"


def test_three_losses_spend_no_retry_and_the_fourth_fails_the_unit():
    harness = Harness()
    harness.submit("u")
    for pilot in "pqrs":
        assert ran(harness.add_pilot(pilot)) == ["u"]
        harness.start("u")
        harness.lose(pilot)
    assert (harness["u"].state, harness["u"].failures, len(harness["u"].attempts)) == ("Failed", 0, 4)
    assert "4 pilots lost" in harness["u"].reason


def test_a_unit_that_is_not_restartable_is_never_queued_or_run_again(harness):
    harness.submit("u", "v", restartable=False)
    harness.end("v", seconds=0.001)
    assert ran(harness.submit("w", "x", restartable=False)) == ["w"]
    harness.lose("p")
    assert harness.states("u", "x") == ["Failed", "Unscheduled"]
    assert harness["u"].reason.startswith("outcome unknown")


def test_a_queued_unit_is_not_blamed_for_its_pilot(harness):
    make_brief(harness)
    assert ran(harness.submit("a", "b", "queued")) == ["a", "b", "queued"]
    harness.lose("p")
    assert [harness[uid].losses for uid in ("a", "b", "queued")] == [1, 1, 0]


def test_a_queued_unit_that_is_handed_back_goes_to_an_idle_pilot(harness):
    make_brief(harness)
    harness.submit("a", "b", "queued")
    harness.add_pilot("q")
    assert ran(harness.hand_back("queued")) == ["queued"] and harness["queued"].pilot == "q"
    assert harness.history("queued") == ["Scheduling", "PendingExecution"]


def test_lent_cores_run_other_units(harness):
    harness.submit("outer", cores=2)
    harness.start("outer")
    assert harness.submit("inner") == []
    assert ran(harness.report(m.Lending("outer", 1, True))) == ["inner"]
    harness.restart()
    assert harness.manager.lending == 1
    harness.end("inner")
    harness.report(m.Lending("outer", 1, False))
    assert harness.submit("later") == []


def test_a_unit_that_spans_nodes_runs_once_all_have_booked():
    harness = Harness()
    harness.add_pilot("p", cores=4, nodes=2)
    assert [(order.work, order.ranks) for order in harness.submit("u", cores=3, mpi=True)] == [(None, 2), (None, 1)]
    assert harness.start("u", part=1) == []
    (order,) = harness.start("u", part=0)
    assert list(harness.step.orders) == ["p/0"] and [place.ranks for place in order.places] == [2, 1]
    harness.end("u")
    assert harness.step.orders["p/1"] == [m.Cancel("u", 1)]


def test_gpu_slots_fill_each_device_and_no_more():
    harness = Harness()
    harness.add_pilot("p", cores=16, gpus=2, slots_per_gpu=3)
    assert len(harness.submit(*"abcdefg", gpu_slots=1)) == 6
    assert ran(harness.submit("optional", gpu_slots=1, gpu_optional=True)) == ["optional"]
    assert harness["optional"].assignment.places[0].devices == ()


def test_a_reservation_holds_its_cores_until_its_client_leaves(harness):
    assert [order.work for order in harness.submit("held", cores=2, held_by="script")] == [None]
    harness.start("held")
    assert harness.submit("u") == harness.wait(1, clients=["script"]) == []
    assert harness.wait(1) == [m.Cancel("held", 1)]
    assert ran(harness.end("held", m.Cause.CANCELED)) == ["u"]


def test_transfers_come_before_and_after_and_share_their_workers():
    harness = Harness(input_transfer_workers=1)
    harness.add_pilot("p", cores=2)
    assert harness.submit("u", "v", stages_in=True, stages_out=True) == []
    assert harness.states("u", "v") == ["StagingInput", "PendingInputStaging"]
    assert ran(harness.handle_event(Transferred("u", harness["u"].attempt))) == ["u"]
    harness.handle_event(Transferred("v", harness["v"].attempt, "no such file"))
    harness.end("u")
    assert [(each.unit.uid, each.inbound) for each in harness.step.transfers] == [("u", False)]
    harness.handle_event(Transferred("u", harness["u"].attempt))
    assert harness.states("u", "v") == ["Done", "Failed"] and harness["v"].reason == "no such file"


def test_a_transfer_from_before_a_restart_does_not_count(harness):
    harness.submit("u", stages_in=True)
    earlier = Transferred("u", harness["u"].attempt)
    harness.restart()
    (again,) = harness.step.transfers
    assert harness.handle_event(earlier) == []
    assert ran(harness.handle_event(Transferred("u", again.unit.attempt))) == ["u"]


def test_only_a_final_unit_that_nothing_relies_on_can_be_retried(harness):
    harness.submit("parent")
    harness.submit("child", parents=(("parent", Need.RESULT),))
    retry(harness, "parent")
    assert "Only a unit that has ended" in harness.refusal.message
    harness.end("parent", result=b"1")
    retry(harness, "parent")
    assert "unfinished units rely on that" in harness.refusal.message
    harness.end("child", m.Cause.FAILED)
    assert ran(retry(harness, "child", "parent")) == ["parent"]
    assert [(order.attempt, order.inputs) for order in harness.end("parent", result=b"2")] == [(2, (b"2",))]


def test_a_close_cancels_everything_and_refuses_more_until_a_reopen(harness):
    harness.submit("running", "waiting", cores=2)
    assert harness.request(m.Close()) == [m.Cancel("running", 1), m.Stop("its Session was closed")]
    harness.end("running", m.Cause.INTERRUPTED)
    harness.lose("p")
    assert harness.states("running", "waiting", "p") == ["Canceled"] * 3 and harness.rules.is_idle
    assert harness["running"].cause == harness["waiting"].cause == CLOSED
    harness.try_request(m.PutManager(Manager("other", "backfilling")))
    assert harness.refusal.error == "IncorrectState"
    harness.request(m.Reopen())
    harness.submit("more")


def test_final_units_are_let_go_once_folded_and_not_needed(harness):
    harness.submit("alone", "parent")
    harness.submit("child", parents=(("parent", Need.DONE),))
    harness.end("alone")
    harness.end("parent")
    harness.rules.lifecycle.forget(harness["alone"].entry - 1)
    assert "alone" in harness.working_set.units
    harness.rules.lifecycle.forget(harness.working_set.number - 1)
    assert set(harness.working_set.units) == {"parent", "child"}


def test_a_retried_child_waits_for_its_retried_parent_to_start_again(harness):
    harness.submit("parent")
    harness.submit("child", parents=(("parent", Need.STARTED),))
    harness.start("parent")
    harness.end("child")
    harness.end("parent", m.Cause.FAILED)
    assert ran(retry(harness, "child", "parent")) == ["parent"]
    assert ran(harness.start("parent")) == ["child"]


@pytest.mark.parametrize(("cause", "resumed"), [(m.Cause.FAILED, True), (m.Cause.SUCCEEDED, False)])
def test_a_retry_resumes_from_a_checkpoint_unless_the_work_was_done(harness, cause, resumed):
    harness.submit("u", checkpoint_signal=10)
    harness.end("u", m.Cause.CHECKPOINTED)
    harness.end("u", cause)
    assert [order.resumed for order in retry(harness, "u")] == [resumed]
