"""Nodes that die one by one, suspended jobs, and jobs that cannot be reached."""

import pytest

from pilot.model import messages as m
from pilot.service.rules.events import (
    AgentEnded,
    JobGone,
    JobSeen,
    JobSuspended,
    JobUnreachable,
    Launched,
    LaunchFailed,
    ReportsFound,
)
from pilot.service.rules.pilots import KILL_GRACE, START_GRACE, STOP_GRACE, UNREACHABLE_GRACE
from pilot.service.runtime.liveness import LATE_NODES_TIMEOUT, Liveness
from tests.simulation.machine import nodes_for

from .harness import Harness, ran

RUNNING = JobSeen("p", True, None)


@pytest.fixture
def harness():
    harness = Harness()
    harness.add_pilot("p", cores=2, hosts=["a", "b"])
    return harness


def died(host):
    return AgentEnded("p", f"{host}.1", host, "its agent was killed by SIGKILL")


def fall_silent(harness, *agents):
    harness.wait(1, silent=agents)
    harness.wait(1, silent=agents)
    harness.handle_event(RUNNING)
    return harness.wait(1, silent=agents)


def test_only_a_dead_nodes_units_move_and_the_pilot_ends_well_later(harness):
    harness.submit("stays", "moves")
    harness.start("moves")
    harness.handle_event(died("b"))
    assert (harness["p"].live, harness["stays"].attempt, harness["moves"].state) == (True, 1, "Unscheduled")
    assert "its node b was lost (its agent was killed" in harness["moves"].attempts[0].reason
    harness.restart()
    assert ran(harness.end("stays")) == ["moves"] and harness["moves"].assignment.places[0].node == 0
    harness.report(m.Leaving("it had enough"), agent="p/0")
    harness.handle_event(JobGone("p", "srun exited with 137", crashed=True))
    assert (harness["p"].state, harness["p"].reason) == ("Done", "it had enough")


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_silent_node_is_stopped_before_its_units_move(harness, confirmed):
    harness.submit("stays", "moves")
    assert fall_silent(harness, "p/1") == [m.Stop("its agent fell silent")]
    harness.end("stays")
    harness.wait(KILL_GRACE - 1)
    harness.handle_event(ReportsFound("p"))
    assert harness.wait(KILL_GRACE - 1) == [] and not harness["p"].kill
    assert ran(harness.handle_event(died("b")) if confirmed else harness.wait(2)) == ["moves"]
    assert ("could not confirm" in harness["p"].nodes[1].ending.reason) != confirmed
    fall_silent(harness, "p/0")
    assert harness["p"].kill


@pytest.mark.parametrize("order", ["fails first", "dies first"])
@pytest.mark.parametrize(("restartable", "state"), [(True, "Unscheduled"), (False, "Failed")])
def test_a_unit_across_nodes_spends_no_retry_on_the_death_of_one(harness, order, restartable, state):
    harness.submit("u", cores=2, mpi=True, restartable=restartable)
    harness.start("u", 0)
    harness.start("u", 1)
    if order == "fails first":
        harness.end("u", m.Cause.FAILED)
        assert harness["u"].state == "Executing"
        harness.handle_event(died("b"))
    else:
        assert m.Cancel("u", 1) in harness.handle_event(died("b")) and harness["u"].state == "Executing"
        harness.end("u", m.Cause.CANCELED)
    assert (harness["u"].state, harness["u"].failures, harness["u"].losses) == (state, 0, 1)


def test_a_unit_across_nodes_fails_once_all_have_answered(harness):
    harness.submit("u", cores=2, mpi=True)
    harness.start("u", 0)
    harness.start("u", 1)
    answer = harness.ending("u", m.Cause.CANCELED)
    answer.place = harness["u"].assignment.places[1]
    harness.end("u", m.Cause.FAILED, exit_code=2)
    harness.report(answer)
    assert (harness["u"].state, harness["u"].outcome.exit_code) == ("Failed", 2)


@pytest.mark.parametrize("says_so", [True, False])
def test_a_pilot_starts_without_a_node_whose_agent_cannot(says_so):
    harness = Harness()
    harness.add_pilot("p", cores=2, hosts=["a", "b"], active=False)
    harness.handle_event(Launched("p", "job", "/sandboxes", True))
    harness.handle_event(RUNNING)
    harness.report(m.Hello("p", nodes_for(harness["p"].spec, "ab")[1], 2, 0, None), agent="p/1")
    harness.submit("u", "v")
    assert ran(harness.handle_event(died("a")) if says_so else harness.wait(START_GRACE + 1)) == ["u"]
    assert [(node.host, node.gone) for node in harness["p"].nodes] == [("a" * says_so, True), ("b", False)]


def test_a_pilot_waits_only_briefly_for_a_node_that_died_as_its_job_started():
    harness, liveness = Harness(), Liveness()
    harness.add_pilot("p", cores=3, hosts="abc", active=False)
    harness.handle_event(Launched("p", "job", "/sandboxes", True))
    harness.submit("u")

    def wait(seconds):
        for _ in range(int(seconds)):
            late = set(harness.rules.pilots.expected()) - set(harness.rules.pilots.agents)
            harness.wait(1, silent=liveness.observe([], late, harness.working_set.now))

    for index in (1, 2):
        harness.report(m.Hello("p", nodes_for(harness["p"].spec, "abc")[index], 3, 0, None), agent=f"p/{index}")
        wait(LATE_NODES_TIMEOUT - 5)
    liveness.start_afresh()  # as after an outage, during which no agent could report
    wait(LATE_NODES_TIMEOUT - 5)
    assert harness["u"].assignment is None
    wait(10)
    assert harness["u"].assignment and [node.gone for node in harness["p"].nodes] == [True, False, False]


@pytest.mark.parametrize("event", [JobSuspended("p"), JobUnreachable("p", "ssh timed out")], ids=type)
def test_silence_is_waited_out_while_the_job_is_suspended_or_cannot_be_reached(harness, event):
    harness.submit("u")
    harness.handle_event(RUNNING)
    harness.wait(1, silent=["p/0", "p/1"])  # The launcher has yet to notice.
    harness.handle_event(event)
    assert harness.wait(UNREACHABLE_GRACE - 1, silent=["p/0", "p/1"]) == [] and harness["p"].live
    assert harness["p"].reason.startswith("its job") and list(harness.rules.pilots.excused_agents()) == ["p/0", "p/1"]
    assert ran(harness.submit("v")) == ([] if isinstance(event, JobSuspended) else ["v"])
    harness.handle_event(RUNNING)
    assert harness["p"].reason is None and harness["v"].assignment and not list(harness.rules.pilots.excused_agents())


def test_a_job_that_stays_out_of_reach_is_given_up_in_the_end(harness):
    harness.submit("u")
    harness.handle_event(JobUnreachable("p", "ssh timed out"))
    for seconds in (UNREACHABLE_GRACE + 1, 200, KILL_GRACE + 1):
        harness.wait(seconds, silent=["p/0", "p/1"])
    assert (harness["p"].state, harness["p"].abandoned, harness["u"].state) == ("Failed", True, "Unscheduled")


def test_an_abandoned_job_keeps_the_service_until_it_is_gone(harness):
    harness.request(m.CancelPilots(["p"]))
    harness.wait(STOP_GRACE + 1)
    harness.wait(KILL_GRACE + 1)
    harness.restart()
    assert harness["p"].state == "Canceled" and "may still run" in harness["p"].reason and not harness.rules.is_idle
    harness.handle_event(LaunchFailed("p", "this service lacks the launcher"))
    assert harness["p"].abandoned
    harness.handle_event(JobGone("p", "cancelled"))
    assert not harness["p"].abandoned and "may still run" not in harness["p"].reason and harness.rules.is_idle


@pytest.mark.parametrize("end", [JobGone("late", "cancelled"), LaunchFailed("late", "sbatch refused it")])
def test_a_launch_that_outlasts_its_cancelled_pilot_keeps_the_service_until_it_ends(end):
    harness = Harness()
    harness.add_pilot("late", hosts=["a"], active=False)
    harness.request(m.CancelPilots(["late"]))
    harness.wait(STOP_GRACE + 1)
    harness.wait(KILL_GRACE + 1)
    harness.restart()
    harness.handle_event(Launched("late", "job", "/sandboxes", batch=True))
    assert harness["late"].state == "Canceled" and not harness.rules.is_idle
    harness.handle_event(end)
    assert harness.rules.is_idle


def test_memory_grows_no_further_than_the_nodes_that_are_left():
    harness = Harness()
    harness.add_pilot("p", cores=4, memory=200, hosts=["a", "b"])
    harness.handle_event(died("b"))
    harness.submit("unit", cores=2, mpi=True, memory=80, memory_growth=2, retries=1)
    report = harness.ending("unit", m.Cause.FAILED)
    report.out_of_memory = True
    assert ran(harness.report(report)) == ["unit"]
    assert harness["unit"].needs.memory == 100
