"""Units that submit units and wait for them. The waves take turns among four kinds."""

from pilot import CANCELED
from tests.chaos.lab import branches, derive
from tests.chaos.plan import CORES, Expected

DEPTH = CORES + 1
FIBONACCI = 4
KINDS = ("tree", "crash", "fibonacci", "cancel")


def submit(plan, wave, lab):
    (plan.folder / "markers").mkdir(exist_ok=True)
    kind = KINDS[wave % len(KINDS)]
    name = f"{kind}/{wave}"
    task, own_name, *arguments = {
        "tree": (lab.tree, name, name, DEPTH),
        "crash": (lab.crash_once, name, f"{name}.leaf"),
        "fibonacci": (lab.fibonacci, f"{name}/{FIBONACCI}", name, FIBONACCI),
        "cancel": (lab.cancel_child, name),
    }[kind]
    return [task.with_options(name=own_name, priority=1).distribute(*arguments)]


def expected(plan, wave):
    kind = KINDS[wave % len(KINDS)]
    name = f"{kind}/{wave}"
    if kind == "fibonacci":
        values = []
        for n in range(FIBONACCI + 1):
            values.append(derive(plan.seed, f"{name}/{n}", [values[-1], values[-2]] if n > 1 else []))
        return {f"{name}/{n}": Expected(value) for n, value in enumerate(values)}
    results = {"crash": derive(plan.seed, f"{name}.leaf"), "cancel": str(CANCELED)}
    return {name: Expected(results[kind] if kind in results else _tree(plan, name, DEPTH)[name])}


def expected_children(plan):
    """What a child of each name comes to if the try that submitted it succeeds."""
    values = {}
    for wave in plan.waves:
        values |= _tree(plan, f"tree/{wave}", DEPTH) | _tree(plan, f"crash/{wave}.leaf", 0)
    return {name: Expected(value) for name, value in values.items()} | {"endless": Expected(state=CANCELED)}


def _tree(plan, name, depth):
    values, children = {}, branches(plan.seed, name, depth)
    for each, below in children:
        values |= _tree(plan, each, below)
    return values | {name: derive(plan.seed, name, [values[each] for each, _ in children])}
