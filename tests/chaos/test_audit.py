"""A small run without kills passes the audit, and each kind of damage to its evidence is reported."""

import copy
import os
from dataclasses import replace
from unittest import mock

from pilot import CANCELED, DONE, FAILED
from tests.chaos.audit import Audit
from tests.chaos.plan import DROPPED, Plan
from tests.chaos.trial import LocalTrial
from tests.chaos.work import commands


def first(evidence, prefix, test=lambda unit: True):
    return next(unit for unit in evidence.units if unit.name.startswith(prefix) and test(unit))


def changed(prefix, test=lambda unit: True, **fields):
    return lambda evidence: vars(first(evidence, prefix, test)).update(fields)


def logs_late(prefix, event="alive", tag=None, test=lambda unit: True):
    """The unit's first try, or another, writes a line after everything else."""

    def damage(evidence):
        unit = first(evidence, prefix, test)
        own = tag or next(each for _, uid, each in evidence.log if uid == unit.uid)
        evidence.log.append((event, unit.uid, own.replace("PILOT", unit.pilot)))

    return damage


def descendant_outlives_the_crash(levels):
    def damage(evidence):
        unit = first(evidence, "crash/1", lambda unit: not unit.spawner)
        for _ in range(levels):
            unit = first(evidence, "endless", lambda each, above=unit: each.spawner[0] == above.uid)
        logs_late("endless", test=lambda each: each is unit)(evidence)

    return damage


def add_wrong_hit(evidence):
    evidence.units.append(replace(first(evidence, "cached/0"), uid="unit.hit", cached=True, reasons=[], result=b""))


def on_cluster(struck, damage):
    """As if the run had been on a cluster, where a fault has met every pilot or none."""

    def both(evidence):
        evidence.struck = set(evidence.pilots if struck else ())
        damage(evidence)

    return both


def pilot_changed(**fields):
    return lambda evidence: vars(next(iter(evidence.pilots.values()))).update(fields)


def runs_again_on_its_agent(evidence):
    tag = first(evidence, "graph/0/all").tag
    logs_late("graph/0/all", "start", f"{tag}0")(evidence)


def damages(plan):
    parent = next(name for each in commands.expected(plan, 1).values() for name in each.parents)
    return [
        ("is lost", lambda evidence: evidence.acknowledged.append("unit.gone")),
        ("is lost", lambda evidence: evidence.units.remove(first(evidence, "tree/0.0"))),
        ("0 times", lambda evidence: evidence.units.remove(first(evidence, "command/"))),
        ("2 times", lambda evidence: evidence.units.append(replace(first(evidence, "command/"), uid="unit.twin"))),
        ("2 times", lambda evidence: evidence.units.append(replace(first(evidence, "cached/0"), uid="unit.twin"))),
        ("not one outcome", changed("command/", finals=[FAILED, DONE])),
        ("not one outcome", changed("command/", reasons=[None, None])),
        ("not one outcome", changed("tree/0.0", finals=[CANCELED])),
        ("not one outcome", changed("endless", finals=[])),
        ("not one outcome", changed("abandoned/", finals=[FAILED])),
        ("is recorded as", changed("command/", pilot="pilot.other")),
        ("is recorded as", changed("graph/", tag="pilot.other/1/1")),
        *(
            ("wrong result", changed(prefix, result=b"wrong"))
            for prefix in ("command/", "graph/0/all", "cached/", "tree/0.0", "fibonacci/", "crash/", "reader/")
        ),
        ("wrong result", changed("graph/", lambda unit: unit.result == DROPPED, result=b"kept")),
        ("is a cache hit", add_wrong_hit),
        ("ran again", logs_late("graph/0/all", "start", "PILOT/2/node/1")),
        ("was not lost", on_cluster(False, runs_again_on_its_agent)),
        ("went on", on_cluster(True, runs_again_on_its_agent)),
        ("was given up", on_cluster(False, pilot_changed(state=FAILED))),
        ("was given up", on_cluster(False, pilot_changed(lost_nodes=["n2"]))),
        ("ran twice at once", logs_late("crash/1", test=lambda unit: not unit.spawner)),
        ("before all processes of its parent", logs_late(parent, test=lambda unit: unit.name == parent)),
        ("before all processes of its parent", logs_late("graph/0/0")),
        ("before all processes of its parent", logs_late("staging/0/join")),
        ("before all processes of its parent", logs_late("staging/0/reverse")),
        ("outlived the try", descendant_outlives_the_crash(1)),
        ("outlived the try", descendant_outlives_the_crash(2)),
        ("once and whole", lambda evidence: evidence.received.update({"writer/0": evidence.received["writer/0"][:-9]})),
        ("once and whole", lambda evidence: evidence.received.update({"writer/1": evidence.received["writer/1"] * 2})),
        ("never opened", logs_late("abandoned/", "start", "pilot.other/1/node/1")),
        ("still has a reader", lambda evidence: evidence.still_read.append("abandoned-0")),
        ("no unit waited for a pipe", lambda evidence: evidence.opened.clear()),
    ]


def test_the_audit_passes_a_sound_run_and_reports_each_kind_of_damage(tmp_path):
    plan = Plan(tmp_path, seed=1, units=80, wave=20, faults=0, every=0.2)
    trial = LocalTrial(plan, "sqlite")
    with mock.patch.dict(os.environ):
        assert trial.run() == []

    def problems(evidence=trial.evidence):
        return list(Audit(plan, evidence).problems())

    for number, (said, damage) in enumerate(damages(plan)):
        damage(evidence := copy.deepcopy(trial.evidence))
        assert any(said in each for each in problems(evidence)), f"damage {number} did not give {said!r}"

    (tmp_path / "made/0/upper").unlink()
    with open(tmp_path / "made/3/doubled", "r+b") as file:
        file.write(b"?")
    assert problems() == ["the file made/0/upper is missing", "the file made/3/doubled has the wrong contents"]
