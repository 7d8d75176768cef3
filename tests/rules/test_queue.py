from random import Random

from pilot.service.rules.queue import UnitQueue
from tests.simulation.machine import new_unit


def test_walks_agree_with_a_sorted_list_whatever_earlier_walks_did():
    random, queue, waiting = Random(1), UnitQueue(), {}
    units = [
        new_unit(f"u{at}", "manager", cores=random.randrange(8), priority=random.randint(-1, 1), order=at, rank=at)
        for at in range(40)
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
        assert len(queue) == len(waiting) and (expected or next(walk, None) is None)
