import sys
import textwrap
from pathlib import Path

import pytest

from tests.servers import require, slurm

_IMPORTS = """
import os, signal, subprocess, sys, time
from pilot import *
from tests.clusters.looking import *
from tests.support import eventually, is_running, manager_with
"""


@pytest.fixture(scope="package")
def _slurm():
    require(slurm.missing())
    with slurm.Slurm() as cluster:
        yield cluster


@pytest.fixture
def cluster(_slurm):
    yield _slurm
    _slurm.reset()


@pytest.fixture
def script(tmp_path):
    """Writes Python source to a file, and gives the command that runs it."""

    def write(source, folder=tmp_path):
        path = folder / f"script_{len(list(folder.glob('script_*')))}.py"
        path.write_text("import pytest" * ("pytest" in source) + _IMPORTS + textwrap.dedent(source))
        return ["env", f"PYTHONPATH={Path(__file__).parents[2]}", sys.executable, str(path)]

    return write


@pytest.fixture
def user_folder(cluster):
    """A folder of the cluster's user, who is not root. `as_user` runs in it, and keeps Pilot's state in its `state`."""
    return cluster.user_folder()


@pytest.fixture
def as_user(cluster, script, user_folder):
    """Runs Python source as a script of the user who is not root, on a login host, and gives its output."""

    def run(source, host="login"):
        command = ["env", f"PILOT_HOME={user_folder}/state", *script(source, user_folder)]
        return cluster.run(host, *command, user=True, cwd=user_folder, timeout=170)

    return run


@pytest.fixture
def on_login(cluster, script, tmp_path):
    """Runs Python source as a user's script on the cluster's login node. Its assertions are the test's."""
    return lambda source: cluster.run("login", *script(source), cwd=tmp_path, timeout=170)
