"""Directives that lead to one path, and outputs that show late."""

import os
from pathlib import Path

import pytest

from pilot import COPY, LINK, MOVE, TRANSFER
from tests.support import eventually, manager_with

pytestmark = pytest.mark.usefixtures("here")
MAKE = "mkdir -p a/d b/d; echo 1 | tee a/f a/d/f a/one; echo 2 | tee b/f b/d/f b/two"
COLLIDING = [
    [("a/f", "f"), ("b/f", "f")],
    [("a/one", "f"), ("b/two", "./f")],
    [("a/f", "new/"), ("b/f", "new/f")],
    [("a/f", "."), ("b/f", ".")],
    [("a/d", "d"), ("b/d", "d")],
    [("a/d", "d"), ("b/f", "d/f")],
    [("a/d", "d"), ("b/f", "d")],
]


def directives(pairs, actions):
    return [{"source": s, "target": t, "action": action} for (s, t), action in zip(pairs, actions, strict=True)]


@pytest.mark.parametrize("actions", [(TRANSFER, TRANSFER), (COPY, TRANSFER), (LINK, COPY), (MOVE, MOVE)])
def test_different_files_are_not_staged_to_one_path(manager, actions):
    manager.submit_units({"command": MAKE, "cwd": "."}).result()
    units = manager.submit_units(
        [
            {"command": MAKE, field: directives(pairs, actions)}
            for pairs in COLLIDING
            for field in ("input_staging", "output_staging")
        ]
    )
    assert set(manager.wait_units(units)) == {"Failed"}
    assert [unit.reason for unit in units if "would both become" not in unit.reason] == []
    assert Path("a/f").read_text() == "1\n"


def test_folders_are_merged_and_equal_files_may_meet(manager):
    for path, text in {"a/one": "1", "b/two": "2", "a/same": "=", "b/same": "=", "three": "3"}.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    staged = ["a > d", "b > d", "three > d", "a/one > .", "b/two > .", "a/one"]
    fields = {"command": "cat d/* one two", "input_staging": staged, "output_staging": ["one > b", "d/three > b"]}
    assert manager.submit_units(fields).result() == "1=3212"
    assert sorted(os.listdir("b")) == ["one", "same", "three", "two"]


@pytest.mark.parametrize("action", [TRANSFER, COPY])
def test_a_staged_output_may_show_late_and_holds_nobody_up(session, here, action):
    manager = manager_with(session, {"cores": 1})
    staging = {"source": "out", "action": action}
    late = manager.submit_units(
        {"command": f"ln -s '{here}/real' out; touch '{here}/ended'", "output_staging": staging}
    )
    eventually(Path("ended").exists)
    manager.submit_units({"command": "echo late >made", "output_staging": "made > real"})
    assert (late.wait(), Path("out").read_text()) == ("Done", "late\n")
