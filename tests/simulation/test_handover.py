"""The managed store never has two servers, and each of its fences is needed for that."""

from collections import Counter
from types import SimpleNamespace

import pytest

from pilot.model.holding import Holder, Lease, Move, Phase, Seeker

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


def test_a_free_local_lock_says_nothing_of_another_host_with_the_same_name():
    me, other = (Holder(uid, "localhost", locks_are_shared=False, boot=uid) for uid in "ab")
    seeker, evidence = Seeker(me), SimpleNamespace(lock_is_free=lambda: True)
    renewed = [seeker.decide(Lease("b", n, Phase.LOCAL), other, 2.0 * n, evidence) for n in range(50)]
    assert set(renewed) == {Move.WAIT}
    assert seeker.decide(Lease("b", 49, Phase.LOCAL), other, 130.0, evidence) is Move.TAKE  # It was a reboot.
