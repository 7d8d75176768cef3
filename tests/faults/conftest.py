import contextlib
import textwrap

import pytest

from pilot import Session
from tests.faults.tools import LEASE


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setenv("PILOT_LEASE", str(LEASE))


@pytest.fixture
def tamper(tmp_path, monkeypatch):
    """`tamper(source, "pilot.agent", ...)` runs `source` first in every such process that starts from now on."""
    folder = tmp_path / "tampering"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")

    def add(source, *modules):
        with open(folder / "sitecustomize.py", "a") as file:
            file.write(f"import sys\nif set({modules!r}) & set(sys.orig_argv):\n")
            file.write(textwrap.indent(textwrap.dedent(source), "    ") + "\n")

    return add


@pytest.fixture
def open_session():
    """Opens Sessions once the test has set the scene, and closes them afterwards."""
    with contextlib.ExitStack() as stack:

        def opened(*arguments, **options):
            session = Session(*arguments, **options)
            stack.callback(session.close)
            return session

        yield opened
