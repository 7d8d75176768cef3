"""Runs mypy on the `check_*.py` files, which use Pilot as a user's program would. They are never executed."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(600)  # Without its cache, mypy first reads Pilot and every library that Pilot uses.
def test_mypy_accepts_the_documented_forms_and_finds_each_marked_mistake():
    checks = sorted(Path(__file__).parent.glob("check_*.py"))
    assert checks
    # mypy cannot follow an editable install's import hook, so it runs in the root and finds `pilot` there.
    # --strict reports a `type: ignore` that silences nothing, so a mistake that is no longer found fails the test.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *checks]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
