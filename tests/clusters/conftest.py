import sys
import textwrap
from pathlib import Path

import pytest

from tests.servers import require, slurm

_IMPORTS = """
import os, signal, subprocess, sys, time
import pytest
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
    _slurm.cancel_jobs()


@pytest.fixture
def script(tmp_path):
    """Writes Python source to a file, and gives the command that runs it."""

    def write(source):
        path = tmp_path / f"script_{len(list(tmp_path.glob('script_*')))}.py"
        path.write_text(_IMPORTS + textwrap.dedent(source))
        return ["env", f"PYTHONPATH={Path(__file__).parents[2]}", sys.executable, str(path)]

    return write


@pytest.fixture
def on_login(cluster, script, tmp_path):
    """Runs Python source as a user's script on the cluster's login node. Its assertions are the test's."""
    return lambda source: cluster.run("login", *script(source), cwd=tmp_path, timeout=170)
