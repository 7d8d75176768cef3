"""A failing seed N replays with `python -m tests.simulation N`."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from pilot.agent.core.agent import AgentCore
from pilot.agent.core.batching import Batches
from pilot.agent.core.execution import NO_RESULT, Phase
from pilot.model import messages as m
from pilot.model.records import PilotSpec
from pilot.service.rules import reports
from pilot.service.rules.node_load import NodeLoad
from pilot.service.rules.reports import Reports
from pilot.service.runtime.spooling import SpoolReader
from pilot.store.journal import Journal
from pilot.store.notices import Notice

from .indexes import check_runs_of_orders
from .machine import Machine, new_unit, nodes_for
from .memory import MemoryBackend
from .oracle import Violation
from .world import World

SEEDS = 200
CALLS = ("append", "delete", "discard", "find", "inbox", "journal", "orders", "put", "send", "trim")
MUST_HAPPEN = (
    *(f"crash {moment} {call}" for moment in ("before", "after") for call in CALLS),
    *("lost reply", "outage", "second service", "superseded", "paused Service", "paused Follower", "paused Agent"),
    *("a service wrote below the floor", "a reader was overtaken by trimming", "a written-off try still runs"),
    *("Done", "Failed", "Canceled", "cascade", "reopened", "outcome unknown", "evicted", "queued", "cached"),
    *("gpu", "spanning", "transfer", "lending", "wall time", "resumed", "autoscaled", "pre-empted", "stalled"),
    *("batched", "timeout", "nested", "orphan", "late submission", "grown"),
    *("updated", "updated after a recall", "recalled by a pause"),
    *("an agent ended with reports in the spool", "a pilot went on without a node", "refused for now"),
    *("ordered early", "Done after an early order", "a run on a lost result"),
    *("actor call", "batched actor call", "call on a restarted replica", "a call kills its actor"),
    *("orders from a notice", "lost notice", "crash before announce", "outlined"),
    *("set aside", "kept off a host", "a manager rested", "passed over for its memory", "ordered in a run"),
)


@pytest.mark.timeout(600)
def test_the_guarantees_hold_under_faults(monkeypatch):
    check_runs_of_orders(monkeypatch, seen := Counter())
    for seed in range(SEEDS):
        world = World(seed)
        try:
            world.run()
        except (Violation, Exception) as error:
            raise AssertionError(f"Replay with: python -m tests.simulation {seed}") from error
        seen.update(world.oracle.seen)
    assert [event for event in MUST_HAPPEN if not seen[event]] == []


def test_the_service_may_be_killed_at_each_of_its_store_calls():
    for seed in range(2, SEEDS):  # Any change to the simulation changes what a seed does.
        (undisturbed := World(seed, whims=3, stormy=False, crash_at=0)).run()
        if undisturbed.oracle.seen["Done"]:
            break
    assert undisturbed.oracle.seen["Done"]
    for point in range(1, undisturbed.points + 1):
        world = World(seed, whims=3, stormy=False, crash_at=point)
        world.run()
        assert world.oracle.seen["aimed crash"] == 1


def violations():
    for seed in range(SEEDS):
        try:
            World(seed).run()
        except Violation as violation:
            yield violation.args[0]


def ignore_gaps(notice, position):
    return notice.orders if notice.number > position else []


def report_without_waiting(core, execution, cause, reason, grace=0):
    if execution.phase is not Phase.ENDED:
        core._end(execution, cause, reason, NO_RESULT)


@pytest.mark.parametrize(
    ("owner", "fence", "removed", "complaint"),
    [
        pytest.param(Reports, "_is_current", lambda *_: True, "freed while it runs", id="attempt"),
        pytest.param(AgentCore, "_stop", report_without_waiting, "freed while it runs", id="agent's stop"),
        pytest.param(NodeLoad, "_changed", lambda node: node._forecasts.clear(), "out of date", id="index"),
        pytest.param(Notice, "orders_after", ignore_gaps, "missed an order", id="notice"),
        pytest.param(reports, "had_right_inputs", lambda *_: True, "its parent does not have", id="early order"),
        pytest.param(SpoolReader, "_deliver", lambda *_: None, "finished work was lost", id="spool"),
        pytest.param(MemoryBackend, "is_free", lambda *_: True, "not the journal's", id="journal"),
        pytest.param(Journal, "confirm", lambda *_: None, "not the journal's", id="journal's floor"),
        pytest.param(
            MemoryBackend,
            "replaces",
            lambda _, table, new, old: table == "units" or new > old,
            "older than the mark",
            id="record",
        ),
    ],
)
def test_it_fails_without_a_fence(monkeypatch, owner, fence, removed, complaint):
    monkeypatch.setattr(owner, fence, removed)
    assert any(complaint in violation for violation in violations())


def calls_handed_back_that_ran(leave_at):
    spec, ran = PilotSpec(cores=1), set()
    machine = Machine("pilot", spec, nodes_for(spec)[0], 0, lambda process: ran.add(process.order.uid))
    units = [new_unit(f"unit.{number}", "manager", 0.003, call=True) for number in range(20)]
    machine.take([m.Run(unit.uid, 1, 1, at, (0, 0, 0), unit.profile, unit.work) for at, unit in enumerate(units)], 0)
    for millisecond in range(100):
        machine.advance(millisecond / 1000)
        if millisecond == leave_at:
            machine.leave("it is pre-empted", millisecond / 1000)
    handed_back = {report.uid for report in machine.collect() if isinstance(report, m.Returned)}
    assert handed_back | ran == {unit.uid for unit in units}
    return handed_back & ran


def test_no_call_is_handed_back_that_its_worker_has_started(monkeypatch):
    assert not any(map(calls_handed_back_that_ran, range(40)))
    monkeypatch.setattr(Batches, "after", lambda _, step: step())
    assert any(map(calls_handed_back_that_ran, range(40)))


def test_a_seed_replays_exactly_in_another_process():
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "7"],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines()[-1] == f"journal digest {World(7).run()}"
