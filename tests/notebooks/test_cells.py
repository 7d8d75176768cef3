"""Running a cell again, interrupting it, and restarting the kernel."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from tests.support import eventually
from tests.test_examples import blocks

GATED = """
import os, pilot, time

@pilot.task(cache=True)
def gated():
    with open("starts", "a") as file:
        file.write("x")
    print("waiting")
    while not os.path.exists("gate"):
        time.sleep(0.02)
    print("through")
    return 42

"""
GOES_ON = r"pilot: Session \S+: 1 unit goes on \(1 running, 0 waiting\)\. To cancel: .*cancel_units.* pilot cancel \S+"


def test_the_example_of_the_manual(kernel):
    (source,) = blocks("docs/notebooks.md", "python")
    results = ["0.2", "0.4", "0.8"]
    assert sorted(kernel.run(source).stdout.splitlines()) == [*results, "fitting 0.1", "fitting 0.2", "fitting 0.4"]
    assert sorted(kernel.run(source).stdout.splitlines()) == results


def test_running_the_first_cell_again_keeps_one_pilot(kernel):
    cell = "import pilot\nmanager = pilot.start({})\nmanager.session.uid, manager.uid, manager.list_pilots()"
    for arguments in ("cores=1", "'named', cores=1"):
        first = kernel.value(cell.format(arguments))
        kernel.run("unit = pilot.shell.distribute('echo hello')")
        again = kernel.run(cell.format(arguments))
        assert (kernel.value("_"), again.stderr) == (first, "")
        assert kernel.value("unit.result(), manager.list_units() == [unit.uid]") == ("hello\n", True)


def test_output_appears_in_the_cell_that_waits_while_the_unit_runs(kernel, tmp_path):
    first = kernel.run(GATED + "manager = pilot.start(cores=1, echo=True)")
    cell = kernel.begin("print(gated.distribute_and_wait())")
    kernel.read_until(lambda: cell.stdout or first.stdout)
    (tmp_path / "gate").touch()
    assert (kernel.finish(cell).stdout, first.stdout) == ("waiting\nthrough\n42\n", "")


# ipykernel notices an interrupt of `await` only when its event loop next wakes, so this wait keeps waking it.
AWAIT = "import asyncio\nwaiting = asyncio.ensure_future(unit)\nwhile True: await asyncio.wait([waiting], timeout=0.1)"


@pytest.mark.parametrize("wait", ["unit.result()", "manager.wait_units()", AWAIT], ids=["result", "manager", "await"])
def test_an_interrupted_cell_says_what_goes_on(kernel, tmp_path, wait):
    kernel.run(GATED + "manager = pilot.start(cores=1)\nunit = gated.distribute()\nunit.wait('Executing')")
    cell = kernel.begin(f"print('ready', flush=True)\n{wait}")
    kernel.read_until(lambda: cell.stdout)
    kernel.interrupt()
    assert re.fullmatch(GOES_ON + "\n", kernel.finish(cell).stderr), cell
    assert kernel.finish(kernel.begin("1 / 0")).stderr == ""
    (tmp_path / "gate").touch()
    assert kernel.value("unit.result()") == 42


def test_an_interrupted_block_says_only_how_to_resume(kernel, tmp_path):
    cell = kernel.begin(GATED + "with pilot.start('sweep', cores=1):\n    gated.distribute_and_wait()")
    eventually((tmp_path / "starts").exists)
    kernel.interrupt()
    (line,) = kernel.finish(cell).stderr.splitlines()
    assert "1 unfinished unit is kept" in line


def test_an_interrupt_at_a_terminal_says_what_goes_on(tmp_path):
    ours, theirs = pty.openpty()
    source = GATED + "manager = pilot.start(cores=1)\nunit = gated.distribute()\nunit.wait('Executing')"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"PYTHON_BASIC_REPL": "1", "HOME": str(tmp_path)}
    python = subprocess.Popen([sys.executable, "-i", "-c", source], cwd=tmp_path, env=environment, **streams)

    def read_until(end):
        text = ""
        while end not in text:
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 4096).decode()
        return text

    try:
        read_until(">>> ")
        os.write(ours, b"print(6 * 7); unit.result()\n")
        read_until("42")
        python.send_signal(signal.SIGINT)
        assert len(re.findall(GOES_ON, read_until(">>> "))) == 1
    finally:
        python.kill()
        python.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("opening", ["manager = pilot.start('sweep', cores=2)", "manager = pilot.start(cores=2)", ""])
def test_after_a_restart_a_cell_joins_its_cached_unit_that_still_runs(url, kernel, tmp_path, name, opening):
    cell = f"{GATED}{opening.replace('sweep', name)}\nunit = gated.distribute()"
    kernel.run(f"{cell}\nunit.wait('Executing')")
    eventually((tmp_path / "starts").exists)
    kernel.restart()
    kernel.run(cell)
    # The pilot has run a later call, so it has had the chance to start the first one again.
    assert kernel.value("pilot.task(abs).distribute_and_wait(-1)") == 1
    (tmp_path / "gate").touch()
    assert kernel.value("unit.result()") == 42
    assert (tmp_path / "starts").read_text() == "x"


@pytest.mark.parametrize("call", ["list(as_completed(units))", "wait(units)"])
def test_the_functions_of_concurrent_futures_name_the_remedy(kernel, call):
    kernel.run("import pilot\nfrom concurrent.futures import *\nmanager = pilot.start(cores=1)")
    assert "manager.as_completed" in kernel.finish(kernel.begin(f"units = pilot.task(abs).map([-1, -2])\n{call}")).error
    assert kernel.value("sorted(unit.result() for unit in manager.as_completed(units))") == [1, 2]
