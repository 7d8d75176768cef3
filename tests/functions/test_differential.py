"""Pilot's answer, with and without `cache`, is the plain call's, whatever is edited between submit and run."""

import json
import os
import random

import pytest

from tests.functions import programs
from tests.support import run_script

SEEDS = range(int(os.environ.get("PILOT_TEST_PROGRAMS", 2)))


def run(folder, seed, sources, edits):
    """The calls whose answers differ, and how many came from the cache."""
    for path, text in sources.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    for earlier in folder.glob("script_*.py"):  # `import_module` could mean any file beside the script
        earlier.unlink()
    (folder / "edits.json").write_text(json.dumps(edits))
    found = json.loads(run_script(folder, programs.script(seed)))
    assert len(found) > 15
    return [(line, plain, answer) for line, plain, answer, _ in found if plain != answer], sum(row[3] for row in found)


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    """Python itself takes a file for unchanged if an edit keeps its size and second."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_are_those_of_plain_calls(url, tmp_path, seed):
    first, second = programs.modules(seed), programs.modules(seed + 1000)
    edited = random.Random(seed).choice([path for path in first if first[path] != second[path]])
    assert run(tmp_path, seed, first, second)[0] == []
    assert run(tmp_path, seed, first | {edited: second[edited]}, second)[0] == []
    wrong, cached = run(tmp_path, seed, first, second)
    assert wrong == [] and cached > 5


def test_the_comparison_fails_without_snapshots(tmp_path, monkeypatch):
    monkeypatch.setenv("PILOT_INSTALLED", ",".join(programs.MODULES))
    wrong, _ = run(tmp_path, 0, programs.modules(0), programs.modules(1000))
    assert len(wrong) > 5
