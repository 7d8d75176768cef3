from random import Random

import pytest

from pilot.model.records import family_of
from pilot.service.rules import queue as queues
from pilot.service.rules.queue import UnitQueue
from tests.simulation.machine import new_unit


@pytest.mark.parametrize(("cores", "sizes"), [(8, 1), (2, 6), (2, 1000)])
def test_walks_agree_with_a_sorted_list_whatever_earlier_walks_did(monkeypatch, cores, sizes):
    monkeypatch.setattr(queues, "_RUN", 2)
    random, queue, waiting = Random(1), UnitQueue(), {}
    shapes = [{"cores": random.randrange(cores), "memory": random.randrange(sizes)} for _ in range(40)]
    units = [
        new_unit(f"u{at}", "manager", **shape, priority=random.randint(-1, 1), order=at, rank=at)
        for at, shape in enumerate(shapes)
    ]
    for _ in range(3000):
        for unit in random.sample(units, 3):
            if waiting.pop(unit.uid, None):
                assert queue.remove(unit)
            else:
                queue.add(waiting.setdefault(unit.uid, unit))
        expected, walk = sorted(waiting.values(), key=lambda unit: (-unit.priority, unit.order)), queue.walk()
        while expected and random.random() < 0.9:
            unit = expected.pop(0)
            assert next(walk) is unit
            if random.random() < 0.1:
                assert queue.remove(waiting.pop(unit.uid))
            elif random.random() < 0.3:
                queue.skip_like(unit)
                expected = [each for each in expected if each.profile != unit.profile]
            elif random.random() < 0.2:
                queue.skip_above(unit, most := random.randrange(-1, sizes))
                family = family_of(unit.profile)
                expected = [each for each in expected if family_of(each.profile) != family or each.needs.memory <= most]
        assert len(queue) == len(waiting) and (expected or next(walk, None) is None)
