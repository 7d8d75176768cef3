"""Runs the nipype and the slurminade study, here or on the cluster."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

OWN_RUNNER = {"nipype": "MultiProc", "slurminade": "SubprocessDispatcher"}


def run_here(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout


def study(tool, runner, folder, run=run_here):
    """The `files` that it leaves and the `units` that have run. `runner` may be the arguments of `pilot.start`."""
    script = str(Path(__file__).with_name(f"{tool}_study.py"))
    runner = runner if isinstance(runner, str) else json.dumps(runner)
    return json.loads(run("env", "NO_ET=1", sys.executable, script, runner, cwd=folder).splitlines()[-1])


@functools.cache
def files_of_own_runner(tool):
    with tempfile.TemporaryDirectory() as folder:
        return study(tool, OWN_RUNNER[tool], folder)["files"]
