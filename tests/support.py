"""Helpers for tests that run real Sessions."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
import warnings

import psutil

from pilot import PilotManager, UnitManager


def eventually(condition, seconds=60, what=None):
    """The first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"{what or condition} did not come true within {seconds} s: {value!r}"
        time.sleep(min(0.02 + waited / 20, 0.25))  # A long wait must not take the cores from what it waits for.
    return value


def manager_with(session, *pilots, **options):
    """A UnitManager with local pilots of these descriptions (default: one of two cores)."""
    manager = UnitManager(session, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cores=")  # tests ask for more cores than small machines have
        manager.add_pilots(PilotManager(session).submit_pilots(list(pilots) or [{"cores": 2}]))
    return manager


def start_script(folder, source, *arguments, **options):
    """Run Python source as a script of its own, with its output piped."""
    path = folder / f"script_{len(list(folder.glob('script_*.py')))}.py"
    path.write_text(textwrap.dedent(source))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder} | options
    return subprocess.Popen([sys.executable, str(path), *map(str, arguments)], **options)


def run_script(folder, source, *arguments, **options):
    """The stdout of a script that must succeed."""
    script = start_script(folder, source, *arguments, **options)
    stdout, stderr = script.communicate(timeout=150)
    assert script.returncode == 0, stderr
    return stdout


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_of(home):
    """The processes that were started under this PILOT_HOME."""
    found, setting = [], b"PILOT_HOME=" + os.fsencode(home)
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
            if setting in file.read().split(b"\0"):
                found.append(psutil.Process(pid))
    return found


def end_processes_of(home):
    while left := processes_of(home):
        for end in (psutil.Process.suspend, psutil.Process.kill):  # all paused first, or they restart one another
            for process in left:
                with contextlib.suppress(psutil.Error):
                    end(process)
