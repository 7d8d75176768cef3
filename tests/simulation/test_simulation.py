"""A failing seed N replays with `python -m tests.simulation N`."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from pilot.service.rules.reports import Reports
from pilot.store.journal import Journal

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
    *("batched", "timeout"),
)


@pytest.mark.timeout(600)
def test_the_guarantees_hold_under_faults():
    seen = Counter()
    for seed in range(SEEDS):
        world = World(seed)
        try:
            world.run()
        except (Violation, Exception) as error:
            raise AssertionError(f"Replay with: python -m tests.simulation {seed}") from error
        seen += world.oracle.seen
    assert [event for event in MUST_HAPPEN if not seen[event]] == []


def test_the_service_may_be_killed_at_each_of_its_store_calls():
    undisturbed = World(3, whims=3, stormy=False, crash_at=0)
    undisturbed.run()
    assert undisturbed.oracle.seen["Done"]
    for point in range(1, undisturbed.points + 1):
        world = World(3, whims=3, stormy=False, crash_at=point)
        world.run()
        assert world.oracle.seen["aimed crash"] == 1


def violations():
    for seed in range(SEEDS):
        try:
            World(seed).run()
        except Violation as violation:
            yield violation.args[0]


@pytest.mark.parametrize(
    ("owner", "fence", "removed", "complaint"),
    [
        pytest.param(Reports, "_is_current", lambda *_: True, "freed while it runs", id="attempt"),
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
