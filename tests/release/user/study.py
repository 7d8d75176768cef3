"""`python study.py SESSION STEP...`: a user's script that runs under the release and under today's code alike.

It uses public names only. A step is a function below, with its argument after a colon.
"""

import json
import os
import sys
from pathlib import Path

import lab

import pilot
from pilot import BadParameter, ComputeUnitDescription, PilotManager, Session, TaskSpace, UnitManager, shell, task

LARGE = 5_000_000  # more than one blob holds


class LastFirst(pilot.Scheduler):
    def schedule(self, units, pilots):
        for unit in units:
            if fitting := [each for each in reversed(pilots) if each.fits(unit)]:
                yield unit, fitting[0]


@task
def add(*numbers):
    return sum(numbers)


@task
def large(seed):
    return bytes([seed]) * LARGE


@task(cache=True)
def draw(session, file):
    """It gives another number whenever it really runs. Its key covers classes of Pilot's that have moved."""
    return ComputeUnitDescription(name=os.urandom(8).hex(), command=session, input_staging=file).name


@task
def nested(number):
    return add.with_options(priority=1).distribute(lab.double.distribute(number), 1).result()


@task
def own_classes(description, given):
    unit = shell.distribute("echo inner")
    unit.wait()
    details = [unit.state_history[-1], unit.attempts[0], unit.execution_locations[0], unit.usage, unit.file("x")]
    return unit, description, given, details


@task
def refuse():
    add.map(1)


@task
def mention(mapping):
    """Some of the attributes that it uses have the names of modules of Pilot's, released or new."""
    return pilot.DONE, sum(mapping.values()), bool(os.system and Path.home)


def start():
    """Make the Session, and finish some units in it."""
    manager = UnitManager(session, scheduler=LastFirst)
    manager.add_pilots(PilotManager(session).submit_pilots({"cores": 2}))
    seed = add.distribute(1, 2)
    units = {"seed": seed, "large": large.distribute(seed), "draw": draw.distribute(name, seed.file("x"))}
    manager.wait_units()
    remember("start", units)


def close_gate():
    """Submit the unit that later ones wait for. It ends once the file `open` exists."""
    command = "until [ -e open ]; do sleep 0.05; done; echo 4"
    remember("gate", {"gate": first_manager().submit_units({"command": command, "cwd": "."})})


def submit(label):
    gate, first = recall("gate")["gate"], recall("start")
    four, names = task(int).distribute(gate), TaskSpace()
    later = {"depends_on": four}

    @pilot.spawn(names[0], [four])
    def named():
        return four.result() + 1

    @pilot.spawn(names[1], [names[0]])
    def by_name():
        return names[0].result() + 1

    description = ComputeUnitDescription(command="true", input_staging=gate.file("x"))
    given = [pilot.CallPolicy.LOCALLY, pilot.State.DONE, pilot.LINK, Session, pilot.list_sessions, lab.double, shell]
    units = {
        "arguments": add.distribute(four, first["seed"]),
        "closure": task(lambda: four.result() * 10, **later).distribute(),
        "names": add.distribute(names[0], names[1]),
        "slice": task(sum).distribute(names[0:2]),
        "module": lab.double.with_options(priority=1).distribute(four),
        "nested": nested.distribute(four),
        "shell": shell.with_options(**later).distribute("echo shell"),
        "shell inside": task(lambda: shell("echo inside"), **later).distribute(),
        "large argument": task(len, **later).distribute(first["large"]),
        "large": large.distribute(four),
        "mention": mention.distribute({"a": four}),
        "own classes": own_classes.with_options(**later).distribute(description, given),
        "refuse": refuse.with_options(**later).distribute(),
        "draw": draw.distribute(name, first["seed"].file("x")),
    }
    remember(label, units)


def check(label):
    units, first = recall(label), recall("start")
    expected = {
        "arguments": 7,
        "closure": 40,
        "names": 11,
        "slice": 11,
        "module": 8,
        "nested": 9,
        "shell": "shell\n",
        "shell inside": "inside\n",
        "large argument": LARGE,
        "mention": (pilot.DONE, 4, True),
        "draw": first["draw"].result(),
    }
    found = {key: units[key].result(timeout=120) for key in expected}
    assert found == expected, found
    assert (first["large"].result(), units["large"].result()) == (b"\3" * LARGE, b"\4" * LARGE)
    assert units["arguments"].description.args[1] is first["seed"]

    inner, description, given, (entry, attempt, location, usage, file) = units["own classes"].result()
    assert inner.result() == "inner\n" and (entry, entry.timestamp) == ("Done", inner.state_history[-1].timestamp)
    assert (attempt, location, usage) == (inner.attempts[0], inner.execution_locations[0], inner.usage)
    assert (type(usage), type(file), file) == (type(inner.usage), type(inner.file("x")), inner.file("x"))
    assert description == ComputeUnitDescription(command="true", input_staging=recall("gate")["gate"].file("x"))
    assert given[:6] == [pilot.CallPolicy.LOCALLY, pilot.DONE, pilot.LINK, Session, pilot.list_sessions, lab.double]
    assert given[6]("echo here") == "here\n"
    try:
        units["refuse"].result()
    except BadParameter as error:
        assert isinstance(error, TypeError) and "map() takes iterables" in str(error), error
    else:
        raise AssertionError("The unit did not fail.")


def transfer():
    first_manager().submit_units({"command": "echo far > out", "output_staging": "out"}).result(timeout=60)
    assert Path("out").read_text() == "far\n"


def add_pilot():
    first_manager().add_pilots(added := PilotManager(session).submit_pilots({"cores": 2}))
    added.wait(pilot.ACTIVE)


def cancel_pilots():
    for manager in session.get_pilot_managers():
        manager.cancel_pilots()
        manager.wait_pilots()


def open_gate():
    Path("open").touch()


def first_manager():
    return session.get_unit_managers()[0]


def remember(label, units):
    Path(f"{label}.json").write_text(json.dumps({key: unit.uid for key, unit in units.items()}))


def recall(label):
    uids = json.loads(Path(f"{label}.json").read_text())
    return {key: first_manager().get_units(uid) for key, uid in uids.items()}


if __name__ == "__main__":
    name, *steps = sys.argv[1:]
    session = Session(name=name) if steps[0] == "start" else Session(uid=name)
    for step in steps:
        function, *arguments = step.split(":")
        globals()[function](*arguments)
    print(json.dumps(session.status()))
    session.detach()
