"""The agent's core alone: events go in, and the whole list of actions is compared."""

from msgspec.msgpack import encode

from pilot.agent.core import actions as a
from pilot.agent.core import events as e
from pilot.agent.core.agent import AgentCore
from pilot.agent.core.batching import BATCH_WINDOW
from pilot.agent.core.execution import Payload, Result
from pilot.agent.core.neighbours import Neighbours
from pilot.model import messages as m
from pilot.model.records import Node, Outcome, PilotSpec, Place, Profile
from pilot.model.states import Action
from pilot.model.work import Work, encode_settings

PLACE = Place(0)
OK = Result(Outcome(0))
TERMINATED = Result(Outcome(-15), "it was killed by SIGTERM")
COPY = [{"source": "a", "target": "b", "action": Action.COPY.value}]


def new_core(wall_time_end=None, **spec):
    """It has one core, and its clock starts at 0."""
    return AgentCore(PilotSpec(**spec), Node(0, "host", 1, 1, 1 << 30), Neighbours([]), "/root", 0, wall_time_end)


def run(uid, function=None, profile=None, **settings):
    """Orders are queued by the alphabet, and a call's arguments are its uid."""
    order = m.Run(uid, 1, 1, ord(uid), (0, 0, 0), encode(profile or Profile()), b"work")
    return order, Payload(Work(encode_settings(settings), function, uid.encode()), function)


def start(core, *deliveries):
    """Queue the orders at time 0, and return the execution of the first."""
    assert core.handle(e.OrdersArrived(list(deliveries)), 0) == []
    actions = core.start_next(0)
    assert core.start_next(0) == []
    return actions[-1].execution


def start_command(core, *deliveries):
    execution = start(core, *deliveries)
    assert core.handle(e.Spawned(execution), 0) == []
    return execution


def cancel(uid):
    return e.OrdersArrived([(m.Cancel(uid, 1), None)])


def started(uid, time):
    return a.SendReport(m.Started(uid, 1, time, PLACE), urgent=False)


def ended(uid, began, time, cause=m.Cause.SUCCEEDED, result=OK, reason=None):
    return a.SendReport(m.Ended(uid, 1, began, time, PLACE, cause, result.outcome, reason))


def returned(uid):
    return a.SendReport(m.Returned(uid, 1))


def test_a_command_starts_when_the_one_before_it_has_ended():
    core = new_core()
    first = start_command(core, run("a"), run("b"))
    assert core.handle(e.Finished(first, OK), 0.5) == [ended("a", 0, 0.5)]
    assert core.start_next(0.6) == [started("b", 0.6), a.StartCommand(core.executions["b", 1])]


def test_a_waiting_order_is_handed_back_after_a_second_unless_the_store_is_away():
    core = new_core()
    start(core, run("a"), run("b"))
    assert core.handle(e.Tick(), 0.9) == []
    assert core.handle(e.Tick(store_reachable=False), 1.1) == []
    assert core.handle(e.Tick(), 1.2) == [returned("b")]


def test_a_cancel_during_a_slow_start_takes_effect_once_there_is_a_process():
    core = new_core()
    execution = start(core, run("a"))
    assert core.handle(cancel("a"), 1) == []
    assert core.handle(e.Spawned(execution), 2) == [a.Terminate(execution, 3)]
    assert core.handle(e.Finished(execution, TERMINATED), 3) == [
        ended("a", 0, 3, m.Cause.CANCELED, TERMINATED, "it was cancelled")
    ]


def test_a_cancel_does_not_change_the_cause_of_a_command_that_has_exited():
    core = new_core()
    execution = start_command(core, run("a"))
    assert core.handle(e.MainProcessExited(execution), 1) == []
    assert core.handle(cancel("a"), 2) == []
    assert core.handle(e.Finished(execution, OK), 3) == [ended("a", 0, 3)]


def test_a_cancel_during_input_staging_keeps_the_command_from_starting():
    core = new_core()
    execution = start(core, run("a", profile=Profile(stages_in=True), input_staging=COPY))
    assert core.handle(cancel("a"), 1) == [a.SetTimer(3, e.StagingOverdue(execution))]
    assert core.handle(e.Staged(execution), 2) == [
        ended("a", 0, 2, m.Cause.CANCELED, Result(Outcome()), "it was cancelled")
    ]


def test_output_staging_that_stalls_does_not_hold_up_a_leaving_agent():
    core = new_core()
    execution = start(core, run("a", profile=Profile(stages_out=True)))
    core.handle(e.Finished(execution, OK), 1)
    core.handle(e.Blocked(execution, "/nfs/out"), 2)
    (timer,) = [each for each in core.handle(e.LeaveRequested("told"), 3) if isinstance(each, a.SetTimer)]
    (action,) = core.handle(timer.event, 3 + timer.seconds)
    assert action.report.cause is m.Cause.INTERRUPTED
    assert action.report.reason.endswith("while it waited for /nfs/out")
    assert core.done


def test_failed_output_staging_fails_a_command_that_succeeded():
    core = new_core()
    execution = start_command(core, run("a", profile=Profile(stages_out=True), output_staging=COPY))
    assert core.handle(e.Finished(execution, OK), 1) == [a.StageOut(execution)]
    assert core.handle(e.Staged(execution, "no such file"), 2) == [ended("a", 0, 2, m.Cause.FAILED, OK, "no such file")]


def test_the_first_reason_to_stop_a_command_is_the_one_reported():
    core = new_core()
    execution = start_command(core, run("a", timeout=1))
    assert core.handle(e.Tick(), 1.1) == [a.Terminate(execution, 3), a.SampleMemory([execution])]
    assert core.handle(cancel("a"), 1.2) == [a.Terminate(execution, 3)]
    assert core.handle(e.Finished(execution, TERMINATED), 2) == [
        ended("a", 0, 2, m.Cause.FAILED, TERMINATED, "it ran longer than its timeout of 1 s")
    ]


def test_a_sigterm_that_reaches_the_unit_before_the_agent_is_an_interruption():
    core = new_core(local=False)
    execution = start_command(core, run("a"))
    wait_over = e.SigtermWaitOver(execution, TERMINATED)
    assert core.handle(e.Finished(execution, TERMINATED), 1) == [a.SetTimer(1, wait_over)]
    assert core.handle(e.LeaveRequested("SIGTERM"), 1.5) == [
        a.SendReport(m.Leaving("SIGTERM")),
        a.ShutDown("SIGTERM", 3),
    ]
    assert core.handle(wait_over, 2) == [
        ended("a", 0, 2, m.Cause.INTERRUPTED, TERMINATED, "it was stopped as its pilot ended (SIGTERM)")
    ]
    assert core.done


def test_a_leaving_agent_hands_back_its_queue_and_stops_its_units_within_the_wall_time():
    core = new_core(wall_time_end=100)
    execution = start_command(core, run("a"), run("b"))
    assert core.handle(e.LeaveRequested("why"), 98) == [
        a.SendReport(m.Leaving("why")),
        returned("b"),
        a.Terminate(execution, 1),
        a.ShutDown("why", 1),
    ]
    assert core.handle(e.OrdersArrived([run("c")]), 99) == [returned("c")]
    assert not core.done


def test_a_call_that_wants_its_cores_back_goes_before_the_queue():
    core = new_core()
    parent = start(core, run("a", b"f"), run("b"), run("c"))
    assert core.handle(e.WorkerReady(parent), 0) == [a.SendCall(parent)]
    assert core.handle(e.CoresLent(parent), 0.1) == [a.SendReport(m.Lending("a", 1, True))]
    assert core.start_next(0.1) == [started("b", 0.1), a.StartCommand(child := core.executions["b", 1])]
    assert core.handle(e.CoresReclaimed(parent), 0.2) == []
    assert core.start_next(0.2) == []
    assert core.handle(e.Finished(child, OK), 0.3) == [ended("b", 0.1, 0.3)]
    assert core.start_next(0.3) == [a.SendReport(m.Lending("a", 1, False)), a.ResumeCall(parent)]
    assert core.start_next(0.3) == []


def test_a_cancel_waits_until_it_is_known_which_calls_of_a_batch_have_started():
    core = new_core()
    execution = start(core, run("a", b"f"), run("b", b"f"), run("c", b"f"), run("d", b"another function"))
    assert core.handle(e.WorkerReady(execution, batch_limit=10), 0) == [
        a.SendCall(execution, [("b", b"b"), ("c", b"c")], BATCH_WINDOW),
        a.SetTimer(BATCH_WINDOW, e.BatchWindowOver(execution)),
    ]
    assert core.handle(cancel("b"), 0.01) == [a.EndBatch(execution)]
    assert core.handle(cancel("c"), 0.015) == []
    assert core.handle(e.BatchAdvanced(execution, [(OK, 0.005)]), 0.02) == [ended("a", 0, 0.005), started("b", 0.005)]
    assert core.handle(e.BatchEnded(execution), 0.02) == [a.Terminate(execution, 3), returned("c")]


def test_the_batch_for_a_dead_worker_returns_to_the_queue():
    core = new_core()
    execution = start(core, run("a", b"f"), run("b", b"f"))
    core.handle(e.WorkerReady(execution, batch_limit=1), 0)
    assert core.handle(e.WorkerReady(execution), 0) == [a.SendCall(execution)]
    assert core.handle(e.Finished(execution, OK), 0.1) == [ended("a", 0, 0.1)]
    assert core.start_next(0.1) == [started("b", 0.1), a.StartCall(core.executions["b", 1])]


def test_a_blocked_start_says_so_and_is_given_up_at_its_timeout():
    core = new_core()
    execution = start(core, run("a", timeout=5))
    assert core.handle(e.Blocked(execution, "/pipe"), 1) == [
        a.SendReport(m.Started("a", 1, 0, PLACE, "waits for /pipe"))
    ]
    assert core.handle(e.Tick(), 4) == []
    assert core.handle(e.Tick(), 6) == [a.GiveUp(execution)]
    reason = "it ran longer than its timeout of 5 s, while it waited for /pipe"
    assert core.handle(e.Finished(execution, OK), 6) == [ended("a", 0, 6, m.Cause.FAILED, OK, reason)]


def test_staging_that_outlasts_a_cancel_is_not_waited_for():
    core = new_core()
    execution = start(core, run("a", profile=Profile(stages_in=True), input_staging=COPY))
    (timer,) = core.handle(cancel("a"), 1)
    assert core.handle(timer.event, 4) == [ended("a", 0, 4, m.Cause.CANCELED, Result(Outcome()), "it was cancelled")]
    assert core.handle(e.Staged(execution), 9) == []


def test_an_order_that_is_cancelled_while_it_is_fetched_never_starts():
    core = new_core()
    order, payload = run("a")
    assert core.handle(e.FetchBegan(order), 0) == []
    assert core.handle(cancel("a"), 1) == [returned("a")]
    assert core.handle(e.FetchEnded(order, payload), 2) == core.start_next(2) == []


def test_a_long_grace_ends_before_the_wall_time():
    core = new_core(wall_time_end=100)
    execution = start_command(core, run("a", profile=Profile(grace=600)))
    assert core.handle(e.LeaveRequested("why"), 70)[1:] == [a.Terminate(execution, 25), a.ShutDown("why", 25)]
