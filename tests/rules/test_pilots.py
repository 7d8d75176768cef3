"""A pilot's life, wall time and autoscaling."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Need, Node, PilotSpec, ScalingRule
from pilot.service.rules.events import JobGone, JobSeen, LaunchFailed, Transferred
from pilot.service.rules.pilots import KILL_GRACE, START_GRACE, STOP_GRACE

from .desk import MANAGER, Desk, ran


@pytest.fixture
def desk():
    return Desk()


def autoscale(desk, max_pilots=1, cores=1, **limits):
    desk.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=cores), max_pilots, **limits)))


def live(desk):
    return [uid for uid, pilot in desk.ledger.pilots.items() if pilot.live]


def test_a_node_is_granted_to_one_agent_only(desk):
    desk.add_pilot("p")
    assert desk.history("p") == ["PendingLaunch", "Launching", "PendingActive", "Active"]
    (order,) = desk.report(m.Hello("p", Node(0, "host", 2, 1, 0), 1, 0, None), agent="twin")
    assert isinstance(order, m.Stop) and [node.agent for node in desk["p"].nodes] == ["p/0"]


@pytest.mark.parametrize(("sent", "believed"), [(1600, 1000), (400, 1000), (950, 950)])
def test_an_agents_calendar_is_believed_if_it_fits_the_time_since_the_inbox_was_read(desk, sent, believed):
    desk.add_pilot("p", active=False)
    desk.ledger.heard_until, desk.ledger.now = 940, 1000
    desk.report(m.Hello("p", Node(0, "host", 2, 1, 0, epoch=sent), 1, 0, None))
    assert desk["p"].nodes[0].epoch == believed


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_silent_pilot_is_cancelled_before_its_units_move(desk, confirmed):
    desk.add_pilot("p")
    desk.submit("u")
    desk.add_pilot("q")
    assert ran(desk.wait(1, silent=["p/0"])) == [] and desk["p"].kill
    assert desk.wait(KILL_GRACE - 1) == []
    assert ran(desk.lose("p") if confirmed else desk.wait(2)) == ["u"]
    assert desk["p"].state == "Failed" and ("could not confirm" in desk["p"].reason) != confirmed


def test_a_crash_on_one_node_is_a_loss_though_the_others_leave_in_good_order(desk):
    desk.add_pilot("p", cores=2, nodes=2)
    desk.submit("u")
    desk.report(m.Leaving("its agent got SIGTERM"), agent="p/1")
    desk.hear(JobGone("p", "an agent was killed", crashed=True))
    assert (desk["p"].state, desk["p"].reason, desk["u"].losses) == ("Failed", "an agent was killed", 1)


def test_a_pilot_that_ignores_its_stop_is_killed(desk):
    desk.add_pilot("p")
    assert desk.request(m.CancelPilots(["p"])) == [m.Stop("was cancelled")] and not desk["p"].kill
    desk.wait(STOP_GRACE + 1)
    assert desk["p"].kill


def test_a_job_may_queue_for_ever_but_its_agents_must_report_once_it_runs(desk):
    desk.add_pilot("p", active=False)
    desk.hear(JobSeen("p", False, "Priority"))
    desk.wait(10 * START_GRACE)
    assert desk["p"].live and desk["p"].reason == "Priority"
    desk.hear(JobSeen("p", True, None))
    desk.wait(START_GRACE + 1)
    assert desk["p"].kill and "did not report" in desk["p"].reason


@pytest.mark.parametrize("drain", [True, False])
def test_removing_a_pilot(desk, drain):
    desk.add_pilot("p", cores=3)
    desk.submit("running", "ordered", "racing")
    desk.start("running")
    desk.add_pilot("q")
    cancels = [] if drain else [m.Cancel("running", 1)]
    orders = desk.request(m.RemovePilots(MANAGER, ["p"], drain))
    assert orders == [*cancels, m.Recall("ordered", 1), m.Recall("racing", 1)]
    assert ran(desk.hand_back("ordered")) == ["ordered"] and desk["ordered"].pilot == "q"
    assert desk.start("racing") == ([] if drain else [m.Cancel("racing", 1)])
    assert desk["p"].live


def test_an_idle_pilot_ends_unless_it_is_local_and_a_script_is_attached(desk):
    desk.add_pilot("local", idle_timeout=10)
    desk.add_pilot("remote", idle_timeout=10, local=False)
    desk.wait(11, attached=True)
    assert live(desk) == ["local"]
    desk.wait(9)
    assert live(desk) == ["local"]
    assert desk.wait(2) == [m.Stop("it had no work for 10 s")]


def test_an_idle_pilot_stays_for_units_that_running_work_will_release(desk):
    desk.add_pilot("small", idle_timeout=10)
    desk.submit("parent")
    desk.add_pilot("large", cores=4, idle_timeout=10)
    desk.submit("child", cores=4, parents=(("parent", Need.DONE),))
    desk.wait(100)
    assert ran(desk.end("parent")) == ["child"]


def test_a_unit_starts_only_if_its_estimate_fits_the_time_left(desk):
    desk.add_pilot("p", seconds=60)
    desk.submit("a", "b", "c", estimate=25)
    desk.wait(25)
    assert ran(desk.end("a")) == ["b"]
    desk.wait(25)
    assert desk.end("b") == []
    assert ran(desk.submit("short", estimate=5)) == ["short"]


@pytest.mark.parametrize(("seconds", "state"), [(20, "Unscheduled"), (59, "Failed")])
def test_expiry_requeues_for_free_unless_the_unit_had_the_whole_pilot(desk, seconds, state):
    desk.add_pilot("p", seconds=60)
    desk.submit("u")
    desk.wait(60)
    desk.report(m.Leaving("it reached the end of its wall time"), agent="p/0")
    desk.end("u", m.Cause.INTERRUPTED, seconds)
    desk.lose("p")
    assert (desk["u"].state, desk["u"].failures, desk["u"].losses, desk["p"].state) == (state, 0, 0, "Done")


def test_a_checkpointed_unit_resumes_on_the_next_pilot_without_staging_again(desk):
    desk.add_pilot("p", seconds=60)
    desk.submit("u", checkpoint_signal=10, checkpoint_before=10, stages_in=True)
    desk.hear(Transferred("u", desk["u"].attempt))
    desk.wait(50)
    assert desk.end("u", m.Cause.CHECKPOINTED, exit_code=1) == []
    assert [order.resumed for order in desk.add_pilot("q", seconds=60)] == [True]


def test_the_autoscaler_launches_what_the_waiting_units_would_fill(desk):
    autoscale(desk, max_pilots=3, cores=4)
    assert live(desk) == []
    desk.submit(*"abcde")
    assert live(desk) == ["rule.1", "rule.2"]
    desk.submit(*"fghijklmnopqrstuvwxyz")
    assert len(live(desk)) == 3


def test_ten_pre_empted_pilots_are_replaced(desk):
    autoscale(desk)
    desk.submit("u")
    for _ in range(10):
        (pilot,) = live(desk)
        assert ran(desk.activate(pilot)) == ["u"]
        desk.report(m.Leaving("its agent got SIGTERM"), agent=f"{pilot}/0")
        desk.end("u", m.Cause.INTERRUPTED)
        desk.lose(pilot)
    assert live(desk) == ["rule.11"] and desk["u"].state == "Unscheduled"


def test_three_failed_starts_stop_the_autoscaler_until_it_is_asked_again(desk):
    autoscale(desk)
    desk.submit("u")
    for _ in range(3):
        (pilot,) = live(desk)
        desk.hear(LaunchFailed(pilot, "invalid partition"))
        desk.restart()
    assert live(desk) == [] and "invalid partition" in desk.manager.rules[0].stopped
    autoscale(desk)
    assert live(desk) == ["rule.4"]


def test_the_autoscaler_keeps_its_minimum_and_its_total(desk):
    autoscale(desk, max_pilots=2, min_pilots=1, max_total=2)
    desk.activate("rule.1")
    desk.wait(1000)
    assert live(desk) == ["rule.1"]
    desk.lose("rule.1")
    desk.lose("rule.2")
    assert live(desk) == []


@pytest.mark.parametrize(("cores", "state"), [(1, "Failed"), (2, "Unscheduled")])
def test_a_unit_that_outlasts_a_pilot_goes_on_only_to_a_longer_one_that_fits(desk, cores, state):
    desk.add_pilot("p", cores=2, seconds=60)
    desk.submit("u", cores=2)
    desk.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=cores, seconds=600), 1)))
    desk.wait(60)
    desk.report(m.Leaving("it reached the end of its wall time"), agent="p/0")
    desk.end("u", m.Cause.INTERRUPTED, 59)
    assert desk.add_pilot("as short", cores=2, seconds=60) == [] and desk["u"].state == state


def test_a_unit_across_nodes_that_keeps_losing_one_fails(desk):
    desk.submit("u", cores=2, mpi=True)
    for pilot in "abcd":
        desk.add_pilot(pilot, cores=2, nodes=2)
        desk.start("u", 0)
        desk.start("u", 1)
        desk.report(m.Leaving("its agent got SIGTERM"), agent=f"{pilot}/0")
        desk.end("u", m.Cause.INTERRUPTED)
        desk.hear(JobGone(pilot, "a node failed", crashed=True))
    assert desk["u"].state == "Failed" and "4 pilots lost" in desk["u"].reason


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_many_units_that_are_too_long_hide_no_brief_one(scheduler):
    desk, long = Desk(scheduler, raise_insufficient=False), [f"long{at}" for at in range(400)]
    desk.submit(*long[:200], estimate=100)
    desk.submit("brief", estimate=5)
    desk.submit(*long[200:], estimate=100)
    desk.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=1, seconds=60), 1)))
    assert ran(desk.activate("rule.1")) == ["brief"]
    assert ran(desk.add_pilot("longer", seconds=600)) == ["long0"]
