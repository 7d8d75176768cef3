"""The tables of legal moves: every other move is refused, and the rare legal ones do happen."""

import re
from itertools import product
from pathlib import Path

import pytest
from msgspec.msgpack import encode

from pilot.model import messages as m
from pilot.model.errors import PilotException
from pilot.model.records import Node
from pilot.model.states import PILOT_STATES, UNIT_STATES, State
from pilot.model.transitions import PILOT_TRANSITIONS, UNIT_TRANSITIONS, IllegalTransition
from pilot.service.rules.events import JobGone, Launched, LaunchFailed, Transferred
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness


def documented_moves():
    text = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    table = text.partition("| From | To |\n|---|---|\n")[2].partition("\n\n")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines()]
    return {(State[old], State[new]) for row in rows for old, new in product(*row)}


@pytest.mark.parametrize("states", [UNIT_STATES, PILOT_STATES], ids=["unit", "pilot"])
def test_exactly_the_documented_moves_are_accepted_and_a_refused_one_changes_nothing(states):
    accepted = set()
    for old, new in product(states, State):
        harness = Harness()
        harness.submit("u")
        harness.add_pilot("p", active=False)
        working_set = harness.working_set
        record, move = (
            (harness["u"], working_set.move) if states is UNIT_STATES else (harness["p"], working_set.move_pilot)
        )
        record.state, harness.manager.counts = old, {old: 1}
        before = encode([record, harness.manager])
        try:
            move(record, new)
            accepted.add((old, record.state))
        except IllegalTransition:
            assert encode([record, harness.manager]) == before
    assert accepted == {(old, new) for old, new in documented_moves() if old in states and new in states}
    assert set(UNIT_TRANSITIONS if states is UNIT_STATES else PILOT_TRANSITIONS) == {None, *states}


def test_the_error_shows_the_record_both_states_and_the_history():
    harness = Harness()
    harness.submit("u", name="backup")
    harness.wait(5)
    harness.cancel("u")
    with pytest.raises(IllegalTransition) as raised:
        harness.working_set.move(harness["u"], State.EXECUTING)
    message, record, *steps = str(raised.value).splitlines()
    assert message == "u cannot move from Canceled to Executing. This is a bug in Pilot."
    assert re.match(r"Record: Unit\(uid='u', .*name='backup'.*reason='it was cancelled'", record)
    assert steps == [
        "History:",
        "  Scheduling at 0.000 (entry 2)",
        "  Unscheduled at 0.000 (entry 2)",
        "  Canceled at 5.000 (entry 3)",
    ]
    assert not isinstance(raised.value, PilotException)


def test_a_waiting_unit_cannot_be_replaced_as_if_it_had_ended():
    harness = Harness()
    harness.submit("u")
    with pytest.raises(IllegalTransition, match="from Unscheduled to Scheduling"):
        harness.working_set.enter(new_unit("u", MANAGER), instead_of=harness["u"])


def test_a_pilot_whose_agent_leaves_before_its_launcher_answers_is_done():
    harness = Harness()
    harness.add_pilot("p", active=False)
    harness.report(m.Hello("p", Node(0, "host", 1, 1, 0), 1, 0, None))
    harness.report(m.Leaving("its time is up"))
    harness.handle_event(LaunchFailed("p", "the connection was lost"))
    assert harness.history("p") == [State.PENDING_LAUNCH, State.LAUNCHING, State.DONE]


def test_a_launch_that_is_reported_again_is_no_move():
    harness = Harness()
    harness.add_pilot("p")
    harness.handle_event(Launched("p", "job", "/sandboxes"))
    assert harness.history("p") == [State.PENDING_LAUNCH, State.LAUNCHING, State.PENDING_ACTIVE, State.ACTIVE]


def test_a_unit_that_was_handed_back_can_take_a_cached_outcome():
    harness = Harness()
    harness.add_pilot("p")
    harness.submit("first", "second", cache_key="key")
    harness.end("first", m.Cause.FAILED)
    harness.request(m.RetryUnits([new_unit("first", MANAGER, cache_key="key", priority=1)]))
    harness.hand_back("second")  # The retried unit takes the free core.
    harness.restart()
    harness.end("first")
    assert harness.history("second")[-2:] == [State.PENDING_EXECUTION, State.DONE]


@pytest.mark.parametrize("transfers", [0, 1])
def test_a_loss_that_is_counted_late_can_fail_a_unit_that_is_staging_again(transfers):
    harness = Harness("round_robin", input_transfer_workers=1)
    harness.add_pilot("p", cores=2, nodes=2)
    harness.submit("u", cores=2, mpi=True, stages_in=True)
    harness.handle_event(Transferred("u", harness["u"].attempt))
    harness.start("u", 0)
    harness.start("u", 1)
    harness["u"].losses, harness.manager.input_transfer_workers = 3, transfers
    harness.add_pilot("q", cores=2)
    harness.report(m.Leaving("another node has gone"), "p/0")
    harness.end("u", m.Cause.INTERRUPTED)
    harness.handle_event(JobGone("p", "a node died", crashed=True))
    staging = State.STAGING_INPUT if transfers else State.PENDING_INPUT_STAGING
    assert harness.history("u")[-2:] == [staging, State.FAILED]
