"""The managed store never has two servers, and each of its fences is needed for that."""

from collections import Counter

import pytest

from pilot.model.holding import Move

from .handover import FENCES, TwoServers, World

SEEDS = range(150)


def test_one_server_at_a_time_and_the_jobs_get_it_in_the_end():
    counts = sum((World(seed).run() for seed in SEEDS), Counter())
    assert min(counts[each] for each in (*Move, "fenced", "from a holder", "from nobody")) >= 50, counts


@pytest.mark.parametrize("fence", FENCES)
def test_without_a_fence_two_servers_run(fence):
    with pytest.raises(TwoServers):
        for seed in SEEDS:
            World(seed, without=fence).run()
