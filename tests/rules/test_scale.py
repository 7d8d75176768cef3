"""A unit costs the same however many nodes, kinds of unit and managers there are. The cost is counted in lines."""

import sys

import pytest

from benchmarks import rules
from pilot.model.records import Profile


def lines(measurement, *arguments, **keywords):
    """Run a measurement with a meter that counts executed lines from when it is first read."""
    count, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    def meter():
        sys.settrace(trace)
        return count

    try:
        return measurement(meter, *arguments, **keywords)
    finally:
        sys.settrace(earlier)


def test_filling_a_pilot_costs_the_same_on_many_nodes():
    assert lines(rules.filling, 512, 1024) < 1.5 * lines(rules.filling, 4, 1024)


@pytest.mark.parametrize(
    ("profile", "seconds"),
    [(Profile(), 5), (Profile(gpus=1), 5), (Profile(memory=3 * rules.GIB), 5), (Profile(), 0.001)],
    ids=["cores", "GPUs", "memory", "brief"],
)
def test_a_step_on_a_full_pilot_costs_the_same_on_many_nodes(profile, seconds):
    few, many = (lines(rules.refilling, nodes, profile, 30, seconds) for nodes in (4, 512))
    assert many < 2 * few


def test_booking_an_mpi_unit_and_granting_nodes_cost_the_same_for_each_node():
    assert lines(rules.spanning, 256) / 256 < 1.2 * lines(rules.spanning, 16) / 16
    assert rules.Rig(256, 1, 1).order_bytes / 256 == rules.Rig(16, 1, 1).order_bytes / 16


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_units_that_all_differ_in_memory_cost_about_what_equal_ones_do(scheduler):
    costs = {sizes: lines(rules.differing, 2000, sizes, 60, scheduler) for sizes in rules.SIZES}
    assert max(costs.values()) < 3 * costs["equal"], costs


def test_managers_without_units_cost_nothing():
    assert lines(rules.beside_managers, 300, 20) < 1.1 * lines(rules.beside_managers, 1, 20)
