"""A unit's way through the rules: submission, reports, retries, cancels and losses."""

import pytest

from pilot.model import messages as m
from pilot.model.records import CLOSED, Manager, Need, Unit
from pilot.service.rules.events import Transferred
from tests.simulation.machine import new_unit

from .desk import MANAGER, Desk, ran


@pytest.fixture
def desk():
    desk = Desk()
    desk.add_pilot("p", cores=2)
    return desk


def retry(desk, *uids):
    units = [Unit(uid, MANAGER, desk[uid].profile, desk[uid].work, parents=desk[uid].parents) for uid in uids]
    return desk.try_request(m.RetryUnits(units))


def make_brief(desk, pilot="p"):
    """Let units pass so quickly that the agent is given a queue."""
    for uid in (f"{pilot}-warm-up-{index}" for index in range(4)):
        desk.submit(uid)
        desk.end(uid, seconds=0.001)


def test_a_unit_passes_each_state_once(desk):
    orders = desk.submit("u")
    unit = desk["u"]
    assert orders == [m.Run("u", 1, 1, unit.order, (0, unit.order, 0), unit.profile, unit.work)]
    assert desk.start("u") == []
    assert desk.end("u", exit_code=0) == []
    assert desk.history("u") == ["Scheduling", "PendingExecution", "Allocating", "Executing", "Done"]
    assert [(each.pilot, each.exit_code) for each in unit.attempts] == [("p", 0)]
    assert desk.decide() == [] and desk.step is None


def test_a_repeated_or_overtaking_batch_is_left_alone(desk):
    cursor = desk.rules.cursor("client")
    for number in (cursor, cursor + 2):
        desk.rules.apply(m.Batch("client", number, [m.SubmitUnits([new_unit("u", MANAGER)])]))
    assert desk.decide() == [] and desk.step is None


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (new_unit("bad", MANAGER, cores=3), "BadParameter", "has cores=2, and the unit needs cores=3"),
        (new_unit("bad", MANAGER, tags=("ssd",)), "BadParameter", "lacks the tags"),
        (new_unit("bad", MANAGER, parents=(("ghost", Need.DONE),)), "DoesNotExist", "'ghost'"),
        (new_unit("bad", "stranger"), "DoesNotExist", "no manager 'stranger'"),
    ],
)
def test_a_refused_submission_leaves_nothing(desk, bad, error, words):
    assert desk.try_request(m.SubmitUnits([new_unit("good", MANAGER), bad])) == []
    assert desk.refusal.error == error and words in desk.refusal.message
    assert not desk.ledger.units


def test_in_the_background_only_the_unit_that_cannot_fit_fails(desk):
    units = [new_unit("wide", MANAGER, cores=3), new_unit("good", MANAGER)]
    assert ran(desk.request(m.SubmitUnits(units, background=True))) == ["good"]
    assert desk["wide"].state == "Failed" and "cores=3" in desk["wide"].reason


def test_an_unreadable_request_is_refused(desk):
    desk.apply("other", None)
    assert [refusal.error for refusal in desk.ledger.writers["other"].refusals] == ["BadParameter"]


def test_a_retry_does_not_pass_failed(desk):
    desk.submit("u", retries=1)
    assert [(order.attempt, order.number) for order in desk.end("u", m.Cause.FAILED, exit_code=3)] == [(2, 2)]
    assert "Failed" not in desk.history("u")
    assert desk.end("u", m.Cause.FAILED, exit_code=4) == []
    assert (desk["u"].state, [each.exit_code for each in desk["u"].attempts]) == ("Failed", [3, 4])


def test_reports_of_a_superseded_attempt_change_nothing(desk):
    desk.submit("u", retries=1)
    late, failure = desk.ending("u"), desk.ending("u", m.Cause.FAILED)
    desk.report(failure)
    for report in (late, failure, m.Returned("u", 1), m.Started("u", 1, 0, late.place)):
        assert desk.report(report) == [] and desk.step.entry.units == []


def test_a_cancel_waits_for_the_agent_that_may_have_started_the_unit(desk):
    desk.submit("running", "ordered", "waiting")
    desk.start("running")
    assert desk.cancel("running", "ordered", "waiting") == [m.Cancel("ordered", 1), m.Cancel("running", 1)]
    assert desk.states("running", "ordered", "waiting") == ["Executing", "PendingExecution", "Canceled"]
    assert desk.submit("next") == []
    assert ran(desk.hand_back("ordered")) == ["next"]
    desk.end("running", m.Cause.CANCELED)
    assert desk.states("running", "ordered") == ["Canceled", "Canceled"]


def test_a_unit_that_succeeds_before_its_cancel_arrives_is_done(desk):
    desk.submit("u")
    desk.cancel("u")
    desk.end("u")
    assert desk["u"].state == "Done"


def test_three_losses_spend_no_retry_and_the_fourth_fails_the_unit():
    desk = Desk()
    desk.submit("u")
    for pilot in "pqrs":
        assert ran(desk.add_pilot(pilot)) == ["u"]
        desk.start("u")
        desk.lose(pilot)
    assert (desk["u"].state, desk["u"].failures, len(desk["u"].attempts)) == ("Failed", 0, 4)
    assert "4 pilots lost" in desk["u"].reason


def test_a_unit_that_is_not_restartable_is_never_queued_or_run_again(desk):
    desk.submit("u", "v", restartable=False)
    desk.end("v", seconds=0.001)
    assert ran(desk.submit("w", "x", restartable=False)) == ["w"]
    desk.lose("p")
    assert desk.states("u", "x") == ["Failed", "Unscheduled"]
    assert desk["u"].reason.startswith("outcome unknown")


def test_a_queued_unit_is_not_blamed_for_its_pilot(desk):
    make_brief(desk)
    assert ran(desk.submit("a", "b", "queued")) == ["a", "b", "queued"]
    desk.lose("p")
    assert [desk[uid].losses for uid in ("a", "b", "queued")] == [1, 1, 0]


def test_a_queued_unit_that_is_handed_back_goes_to_an_idle_pilot(desk):
    make_brief(desk)
    desk.submit("a", "b", "queued")
    desk.add_pilot("q")
    assert ran(desk.hand_back("queued")) == ["queued"] and desk["queued"].pilot == "q"
    assert desk.history("queued") == ["Scheduling", "PendingExecution"]


def test_lent_cores_run_other_units(desk):
    desk.submit("outer", cores=2)
    desk.start("outer")
    assert desk.submit("inner") == []
    assert ran(desk.report(m.Lending("outer", 1, True))) == ["inner"]
    desk.restart()
    assert desk.manager.lending == 1
    desk.end("inner")
    desk.report(m.Lending("outer", 1, False))
    assert desk.submit("later") == []


def test_a_unit_that_spans_nodes_runs_once_all_have_booked():
    desk = Desk()
    desk.add_pilot("p", cores=4, nodes=2)
    assert [(order.work, order.ranks) for order in desk.submit("u", cores=3, mpi=True)] == [(None, 2), (None, 1)]
    assert desk.start("u", part=1) == []
    (order,) = desk.start("u", part=0)
    assert list(desk.step.orders) == ["p/0"] and [place.ranks for place in order.places] == [2, 1]
    desk.end("u")
    assert desk.step.orders["p/1"] == [m.Cancel("u", 1)]


def test_gpu_slots_fill_each_device_and_no_more():
    desk = Desk()
    desk.add_pilot("p", cores=16, gpus=2, slots_per_gpu=3)
    assert len(desk.submit(*"abcdefg", gpu_slots=1)) == 6
    assert ran(desk.submit("optional", gpu_slots=1, gpu_optional=True)) == ["optional"]
    assert desk["optional"].assignment.places[0].devices == ()


def test_a_reservation_holds_its_cores_until_its_client_leaves(desk):
    assert [order.work for order in desk.submit("held", cores=2, held_by="script")] == [None]
    desk.start("held")
    assert desk.submit("u") == desk.wait(1, clients=["script"]) == []
    assert desk.wait(1) == [m.Cancel("held", 1)]
    assert ran(desk.end("held", m.Cause.CANCELED)) == ["u"]


def test_transfers_come_before_and_after_and_share_their_workers():
    desk = Desk(input_transfer_workers=1)
    desk.add_pilot("p", cores=2)
    assert desk.submit("u", "v", stages_in=True, stages_out=True) == []
    assert desk.states("u", "v") == ["StagingInput", "PendingInputStaging"]
    assert ran(desk.hear(Transferred("u", desk["u"].attempt))) == ["u"]
    desk.hear(Transferred("v", desk["v"].attempt, "no such file"))
    desk.end("u")
    assert [(each.unit.uid, each.inbound) for each in desk.step.transfers] == [("u", False)]
    desk.hear(Transferred("u", desk["u"].attempt))
    assert desk.states("u", "v") == ["Done", "Failed"] and desk["v"].reason == "no such file"


def test_a_transfer_from_before_a_restart_does_not_count(desk):
    desk.submit("u", stages_in=True)
    earlier = Transferred("u", desk["u"].attempt)
    desk.restart()
    (again,) = desk.step.transfers
    assert desk.hear(earlier) == []
    assert ran(desk.hear(Transferred("u", again.unit.attempt))) == ["u"]


def test_only_a_final_unit_that_nothing_relies_on_can_be_retried(desk):
    desk.submit("parent")
    desk.submit("child", parents=(("parent", Need.RESULT),))
    retry(desk, "parent")
    assert "Only a unit that has ended" in desk.refusal.message
    desk.end("parent", result=b"1")
    retry(desk, "parent")
    assert "unfinished units rely on that" in desk.refusal.message
    desk.end("child", m.Cause.FAILED)
    assert ran(retry(desk, "child", "parent")) == ["parent"]
    assert [(order.attempt, order.inputs) for order in desk.end("parent", result=b"2")] == [(2, (b"2",))]


def test_a_close_cancels_everything_and_refuses_more_until_a_reopen(desk):
    desk.submit("running", "waiting", cores=2)
    assert desk.request(m.Close()) == [m.Cancel("running", 1), m.Stop("its Session was closed")]
    desk.end("running", m.Cause.INTERRUPTED)
    desk.lose("p")
    assert desk.states("running", "waiting", "p") == ["Canceled"] * 3 and desk.rules.at_rest
    assert desk["running"].cause == desk["waiting"].cause == CLOSED
    desk.try_request(m.PutManager(Manager("other", "backfilling")))
    assert desk.refusal.error == "IncorrectState"
    desk.request(m.Reopen())
    desk.submit("more")


def test_final_units_are_let_go_once_folded_and_not_needed(desk):
    desk.submit("alone", "parent")
    desk.submit("child", parents=(("parent", Need.DONE),))
    desk.end("alone")
    desk.end("parent")
    desk.rules.lifecycle.forget(desk["alone"].entry - 1)
    assert "alone" in desk.ledger.units
    desk.rules.lifecycle.forget(desk.ledger.number - 1)
    assert set(desk.ledger.units) == {"parent", "child"}


def test_a_retried_child_waits_for_its_retried_parent_to_start_again(desk):
    desk.submit("parent")
    desk.submit("child", parents=(("parent", Need.STARTED),))
    desk.start("parent")
    desk.end("child")
    desk.end("parent", m.Cause.FAILED)
    assert ran(retry(desk, "child", "parent")) == ["parent"]
    assert ran(desk.start("parent")) == ["child"]


@pytest.mark.parametrize(("cause", "resumed"), [(m.Cause.FAILED, True), (m.Cause.SUCCEEDED, False)])
def test_a_retry_resumes_from_a_checkpoint_unless_the_work_was_done(desk, cause, resumed):
    desk.submit("u", checkpoint_signal=10)
    desk.end("u", m.Cause.CHECKPOINTED)
    desk.end("u", cause)
    assert [order.resumed for order in retry(desk, "u")] == [resumed]
