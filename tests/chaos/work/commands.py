"""The bulk of the work: waves of commands, each of which depends on up to three of the wave before."""

from tests.chaos.lab import logged_command
from tests.chaos.plan import CORES, Expected

LONG_EVERY, LONG = 100, 15  # One unit in so many takes so many times as long, to be caught in the act.
BUSY_ON_CLUSTER = 0.5  # A cluster's faults leave at most this share of the slots at work.


def numbers(plan, wave):
    return range(max(0, wave * plan.wave), min(plan.units, (wave + 1) * plan.wave))


def expected(plan, wave):
    before = numbers(plan, wave - 1)
    found = {}
    for number in numbers(plan, wave):
        rng = plan.rng(number)
        parents = rng.sample(before, min(len(before), rng.randrange(4)))
        found[f"command/{number}"] = Expected(parents=tuple(f"command/{parent}" for parent in parents))
    return found


def descriptions(plan, wave, uids):
    # The work lasts as long as the faults do, so that every fault meets running units.
    slots = plan.pilots * CORES * (BUSY_ON_CLUSTER if plan.cluster else 1)
    seconds = plan.faults * plan.every * slots / plan.units / (1 + LONG / LONG_EVERY)
    for number, (name, each) in zip(numbers(plan, wave), expected(plan, wave).items(), strict=True):
        program, *arguments = logged_command(plan.folder, f"sleep {seconds * (1 if number % LONG_EVERY else LONG):.3f}")
        parents = [uids[parent] for parent in each.parents]
        yield {"name": name, "executable": program, "arguments": arguments, "depends_on": parents}
