"""A random graph of function calls for each wave, with large, dropped and cached results as arguments."""

from dataclasses import dataclass

from tests.chaos.lab import derive
from tests.chaos.plan import DROPPED, Expected

CALLS = 12
LARGE, HUGE = 1_500_000, 17_000_000  # The second exceeds a MongoDB document.


@dataclass
class Call:
    name: str
    parents: tuple = ()
    size: int = 32
    cache: bool = False
    keep: bool = True
    daemon: bool = False


def calls(plan, wave):
    rng = plan.rng(f"graph/{wave}")
    # The next wave asks for the second cached call again, whether or not it has ended.
    found = [Call(f"cached/{key}", cache=True) for key in (wave, wave + 1)]
    for number in range(CALLS):
        parents = tuple(each.name for each in rng.sample(found, rng.randint(1, min(3, len(found)))))
        found.append(Call(f"graph/{wave}/{number}", parents, rng.choice([32, 32, 32, 50_000, LARGE])))
    found[2].daemon = True
    found[3].size = LARGE if wave % 10 else HUGE
    for each in rng.sample(found[2:], CALLS // 2):
        each.keep = False
    return [*found, Call(f"graph/{wave}/all", tuple(each.name for each in found))]


def submit(plan, wave, lab):
    units = {}
    for call in calls(plan, wave):
        task = lab.combine.with_options(name=call.name, priority=1, cache=call.cache, keep_result=call.keep, grace=0.3)
        inputs = {"results": [units[parent] for parent in call.parents]}
        units[call.name] = task.distribute(call.name, inputs, call.size, call.daemon)
    return list(units.values())


def expected(plan, wave):
    values, found = {}, {}
    for call in calls(plan, wave):
        values[call.name] = derive(plan.seed, call.name, [values[parent] for parent in call.parents], call.size)
        found[call.name] = Expected(values[call.name] if call.keep else DROPPED, call.parents)
    return found
