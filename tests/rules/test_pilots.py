"""A pilot's life, wall time and autoscaling."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Need, Node, PilotSpec, ScalingRule
from pilot.service.rules.events import JobGone, JobSeen, LaunchFailed, Transferred
from pilot.service.rules.pilots import KILL_GRACE, START_GRACE, STOP_GRACE

from .harness import MANAGER, Harness, ran


@pytest.fixture
def harness():
    return Harness()


def autoscale(harness, max_pilots=1, cores=1, **limits):
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=cores), max_pilots, **limits)))


def live(harness):
    return [uid for uid, pilot in harness.working_set.pilots.items() if pilot.live]


def test_a_node_is_granted_to_one_agent_only(harness):
    harness.add_pilot("p")
    assert harness.history("p") == ["PendingLaunch", "Launching", "PendingActive", "Active"]
    (order,) = harness.report(m.Hello("p", Node(0, "host", 2, 1, 0), 1, 0, None), agent="second")
    assert isinstance(order, m.Stop) and [node.agent for node in harness["p"].nodes] == ["p/0"]


@pytest.mark.parametrize(("sent", "believed"), [(1600, 1000), (400, 1000), (950, 950)])
def test_an_agents_calendar_is_believed_if_it_fits_the_time_since_the_inbox_was_read(harness, sent, believed):
    harness.add_pilot("p", active=False)
    harness.working_set.inbox_read_at, harness.working_set.now = 940, 1000
    harness.report(m.Hello("p", Node(0, "host", 2, 1, 0, epoch=sent), 1, 0, None))
    assert harness["p"].nodes[0].epoch == believed


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_silent_pilot_is_cancelled_before_its_units_move(harness, confirmed):
    harness.add_pilot("p")
    harness.submit("u")
    harness.add_pilot("q")
    assert ran(harness.wait(1, silent=["p/0"])) == [] and harness["p"].kill
    assert harness.wait(KILL_GRACE - 1) == []
    assert ran(harness.lose("p") if confirmed else harness.wait(2)) == ["u"]
    assert harness["p"].state == "Failed" and ("could not confirm" in harness["p"].reason) != confirmed


def test_a_crash_on_one_node_is_a_loss_though_the_others_leave_in_good_order(harness):
    harness.add_pilot("p", cores=2, nodes=2)
    harness.submit("u")
    harness.report(m.Leaving("its agent got SIGTERM"), agent="p/1")
    harness.handle_event(JobGone("p", "an agent was killed", crashed=True))
    assert (harness["p"].state, harness["p"].reason, harness["u"].losses) == ("Failed", "an agent was killed", 1)


def test_a_pilot_that_ignores_its_stop_is_killed(harness):
    harness.add_pilot("p")
    assert harness.request(m.CancelPilots(["p"])) == [m.Stop("was cancelled")] and not harness["p"].kill
    harness.wait(STOP_GRACE + 1)
    assert harness["p"].kill


def test_a_job_may_queue_for_ever_but_its_agents_must_report_once_it_runs(harness):
    harness.add_pilot("p", active=False)
    harness.handle_event(JobSeen("p", False, "Priority"))
    harness.wait(10 * START_GRACE)
    assert harness["p"].live and harness["p"].reason == "Priority"
    harness.handle_event(JobSeen("p", True, None))
    harness.wait(START_GRACE + 1)
    assert harness["p"].kill and "did not report" in harness["p"].reason


@pytest.mark.parametrize("drain", [True, False])
def test_removing_a_pilot(harness, drain):
    harness.add_pilot("p", cores=3)
    harness.submit("running", "ordered", "racing")
    harness.start("running")
    harness.add_pilot("q")
    cancels = [] if drain else [m.Cancel("running", 1)]
    orders = harness.request(m.RemovePilots(MANAGER, ["p"], drain))
    assert orders == [*cancels, m.Recall("ordered", 1), m.Recall("racing", 1)]
    assert ran(harness.hand_back("ordered")) == ["ordered"] and harness["ordered"].pilot == "q"
    assert harness.start("racing") == ([] if drain else [m.Cancel("racing", 1)])
    assert harness["p"].live


def test_an_idle_pilot_ends_unless_it_is_local_and_a_script_is_attached(harness):
    harness.add_pilot("local", idle_timeout=10)
    harness.add_pilot("remote", idle_timeout=10, local=False)
    harness.wait(11, attached=True)
    assert live(harness) == ["local"]
    harness.wait(9)
    assert live(harness) == ["local"]
    assert harness.wait(2) == [m.Stop("it had no work for 10 s")]


def test_an_idle_pilot_stays_for_units_that_running_work_will_release(harness):
    harness.add_pilot("small", idle_timeout=10)
    harness.submit("parent")
    harness.add_pilot("large", cores=4, idle_timeout=10)
    harness.submit("child", cores=4, parents=(("parent", Need.DONE),))
    harness.wait(100)
    assert ran(harness.end("parent")) == ["child"]


def test_a_unit_starts_only_if_its_estimate_fits_the_time_left(harness):
    harness.add_pilot("p", seconds=60)
    harness.submit("a", "b", "c", estimate=25)
    harness.wait(25)
    assert ran(harness.end("a")) == ["b"]
    harness.wait(25)
    assert harness.end("b") == []
    assert ran(harness.submit("short", estimate=5)) == ["short"]


@pytest.mark.parametrize(("seconds", "state"), [(20, "Unscheduled"), (59, "Failed")])
def test_expiry_requeues_for_free_unless_the_unit_had_the_whole_pilot(harness, seconds, state):
    harness.add_pilot("p", seconds=60)
    harness.submit("u")
    harness.wait(60)
    harness.report(m.Leaving("it reached the end of its wall time"), agent="p/0")
    harness.end("u", m.Cause.INTERRUPTED, seconds)
    harness.lose("p")
    assert (harness["u"].state, harness["u"].failures, harness["u"].losses, harness["p"].state) == (state, 0, 0, "Done")


def test_a_checkpointed_unit_resumes_on_the_next_pilot_without_staging_again(harness):
    harness.add_pilot("p", seconds=60)
    harness.submit("u", checkpoint_signal=10, checkpoint_before=10, stages_in=True)
    harness.handle_event(Transferred("u", harness["u"].attempt))
    harness.wait(50)
    assert harness.end("u", m.Cause.CHECKPOINTED, exit_code=1) == []
    assert [order.resumed for order in harness.add_pilot("q", seconds=60)] == [True]


def test_the_autoscaler_launches_what_the_waiting_units_would_fill(harness):
    autoscale(harness, max_pilots=3, cores=4)
    assert live(harness) == []
    harness.submit(*"abcde")
    assert live(harness) == ["rule.1", "rule.2"]
    harness.submit(*"fghijklmnopqrstuvwxyz")
    assert len(live(harness)) == 3


def test_ten_pre_empted_pilots_are_replaced(harness):
    autoscale(harness)
    harness.submit("u")
    for _ in range(10):
        (pilot,) = live(harness)
        assert ran(harness.activate(pilot)) == ["u"]
        harness.report(m.Leaving("its agent got SIGTERM"), agent=f"{pilot}/0")
        harness.end("u", m.Cause.INTERRUPTED)
        harness.lose(pilot)
    assert live(harness) == ["rule.11"] and harness["u"].state == "Unscheduled"


def test_three_failed_starts_stop_the_autoscaler_until_it_is_asked_again(harness):
    autoscale(harness)
    harness.submit("u")
    for _ in range(3):
        (pilot,) = live(harness)
        harness.handle_event(LaunchFailed(pilot, "invalid partition"))
        harness.restart()
    assert live(harness) == [] and "invalid partition" in harness.manager.rules[0].stopped
    autoscale(harness)
    assert live(harness) == ["rule.4"]


def test_the_autoscaler_keeps_its_minimum_and_its_total(harness):
    autoscale(harness, max_pilots=2, min_pilots=1, max_total=2)
    harness.activate("rule.1")
    harness.wait(1000)
    assert live(harness) == ["rule.1"]
    harness.lose("rule.1")
    harness.lose("rule.2")
    assert live(harness) == []


@pytest.mark.parametrize(("cores", "state"), [(1, "Failed"), (2, "Unscheduled")])
def test_a_unit_that_outlasts_a_pilot_goes_on_only_to_a_longer_one_that_fits(harness, cores, state):
    harness.add_pilot("p", cores=2, seconds=60)
    harness.submit("u", cores=2)
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=cores, seconds=600), 1)))
    harness.wait(60)
    harness.report(m.Leaving("it reached the end of its wall time"), agent="p/0")
    harness.end("u", m.Cause.INTERRUPTED, 59)
    assert harness.add_pilot("as short", cores=2, seconds=60) == [] and harness["u"].state == state


def test_a_unit_across_nodes_that_keeps_losing_one_fails(harness):
    harness.submit("u", cores=2, mpi=True)
    for pilot in "abcd":
        harness.add_pilot(pilot, cores=2, nodes=2)
        harness.start("u", 0)
        harness.start("u", 1)
        harness.report(m.Leaving("its agent got SIGTERM"), agent=f"{pilot}/0")
        harness.end("u", m.Cause.INTERRUPTED)
        harness.handle_event(JobGone(pilot, "a node failed", crashed=True))
    assert harness["u"].state == "Failed" and "4 pilots lost" in harness["u"].reason


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_many_units_that_are_too_long_hide_no_brief_one(scheduler):
    harness, long = Harness(scheduler, raise_insufficient=False), [f"long{at}" for at in range(400)]
    harness.submit(*long[:200], estimate=100)
    harness.submit("brief", estimate=5)
    harness.submit(*long[200:], estimate=100)
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=1, seconds=60), 1)))
    assert ran(harness.activate("rule.1")) == ["brief"]
    assert ran(harness.add_pilot("longer", seconds=600)) == ["long0"]
