"""Brief units are ordered ahead of a free slot, in runs."""

import random

import pytest

from pilot.model import messages as m
from pilot.service.rules.dispatch import Dispatch
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


def rounds(harness, orders, seconds, pause):
    """The units that are ordered after each report of all that were out. The reports take `pause` to arrive."""
    while uids := ran(orders):
        yield uids
        harness.working_set.now += pause
        harness.apply("agent", [harness.ending(uid, seconds=seconds) for uid in uids])
        orders = harness.decide()


@pytest.mark.parametrize(("seconds", "sizes"), [(0.0001, [1, 8, 65, 256]), (0.1, [1, 3, 7, 15]), (1, [1, 1, 1, 1])])
def test_an_agents_queue_grows_faster_the_briefer_its_units_are(seconds, sizes):
    harness = Harness()
    harness.add_pilot("p")
    ordered = rounds(harness, harness.submit(*map(str, range(1000))), seconds, pause=2)
    assert [len(next(ordered)) for _ in sizes] == sizes


def test_a_run_orders_what_one_decision_for_each_unit_would(monkeypatch):
    def orders():
        chance, harness = random.Random(1), Harness()
        harness.add_pilot("p", cores=2)
        estimates = [0.01] * 20 + [0.02, 5]
        units = [
            new_unit(str(n), MANAGER, priority=chance.randrange(2), estimate=chance.choice(estimates))
            for n in range(400)
        ]
        for unit in chance.sample(units, 10):
            unit.suspect = True
        return list(rounds(harness, harness.request(m.SubmitUnits(units)), 0.01, pause=0.05))

    in_runs = orders()
    monkeypatch.setattr(Dispatch, "queue_behind", lambda *_: None)
    assert orders() == in_runs
    assert sum(map(len, in_runs)) == 400 and max(map(len, in_runs)) > 20
