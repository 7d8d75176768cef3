"""Commands and functions in real Apptainer containers, and functions after `pre_exec`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pilot import CANCELED, DONE, FAILED, LINK, BadParameter, Input, Output
from tests.servers import apptainer, require
from tests.support import eventually, is_running, manager_with

from .in_image import activated, fan_out, linger, look, tool
from .trees import make


@pytest.fixture
def unmounted(monkeypatch):
    """The submitter's folder, with a name that is hard to quote, where Apptainer mounts nothing by itself."""
    with tempfile.TemporaryDirectory(dir="/var/cache" if os.geteuid() == 0 else None) as top:
        (folder := Path(top) / 'a, b: "c"').mkdir()
        monkeypatch.chdir(folder)
        yield folder


def test_commands_run_in_the_image_with_their_files_gpus_and_variables(images, session, unmounted):
    make(unmounted.parent, {"data/in": "declared\n", "other/big": "linked\n"})
    make(unmounted, {"staged": "staged\n"})
    (unmounted / "link").symlink_to(unmounted.parent / "data")
    manager, box = manager_with(session, {"cores": 2, "gpus": ["4", "5"]}), {"container": apptainer.image("busybox")}
    variables = {"OVERRULED": "$(unit) 'q", "PATH": "/bin"}
    show = 'cat /etc/image; echo "$FROM_IMAGE|$OVERRULED|$OMP_NUM_THREADS|$CUDA_VISIBLE_DEVICES|$PATH|$LOADED"'
    linked = {"source": unmounted.parent / "other/big", "action": LINK}
    shown, no_gpu, files, declared, absent = manager.submit_units(
        [
            box | {"command": show, "environment": variables, "gpus": 2, "pre_exec": "export LOADED=1"},
            box | {"executable": "sh", "arguments": ["-c", 'echo "[$CUDA_VISIBLE_DEVICES] $0"; exit 3', "$HOME"]},
            box
            | {"command": "cat staged big >both.txt", "scratch": True, "post_exec": "cat /etc/image >host.txt || :"}
            | {"input_staging": ["staged", linked], "output_staging": "*.txt > results/"},
            box | {"executable": "cp", "arguments": [Input("link/in"), Output("../made/out")]},
            box | {"executable": "bash"},
        ]
    )
    manager.wait_units()
    assert shown.stdout == "busybox\nyes|$(unit) 'q|1|4,5|/bin|1\n", shown.reason
    assert (no_gpu.stdout, no_gpu.exit_code) == ("[] $HOME\n", 3)
    assert (files.state, declared.state) == (DONE, DONE), (files.reason, declared.reason)
    assert (unmounted / "results/both.txt").read_text() == "staged\nlinked\n"
    assert (unmounted / "results/host.txt").read_text() == ""
    assert (unmounted.parent / "made/out").read_text() == "declared\n"
    assert absent.state == FAILED and '"bash": executable file not found' in absent.reason


def test_a_stopped_command_cleans_up_with_the_images_programs_and_leaves_no_process(images, session, here):
    manager = manager_with(session)
    # The image must still be mounted when `cat` starts, and a second SIGTERM would end `sleep`.
    line = "trap 'sleep 1 && cat /etc/image; exit' TERM; setsid sleep 999 & echo $! >$PILOT_UNIT_ID; wait"
    fields = {"command": line, "container": apptainer.image("busybox"), "cwd": here, "grace": 60}
    cancelled, late = manager.submit_units([fields, fields | {"timeout": 6}])
    eventually(lambda: (here / cancelled.uid).exists() and (here / cancelled.uid).read_text())
    cancelled.cancel()
    manager.wait_units()
    assert [(unit.state, unit.stdout) for unit in (cancelled, late)] == [(CANCELED, "busybox\n"), (FAILED, "busybox\n")]
    assert not any(is_running(int(path.read_text())) for path in here.iterdir())


def test_functions_run_on_the_images_python(images, session, unmounted):
    manager = manager_with(session, {"cores": 2, "gpus": ["4"]})
    box = {"container": apptainer.image("python"), "environment": {"OVERRULED": "unit"}, "gpus": 1, "grace": 60}
    first, second = (manager.submit_units(box | {"function": look, "args": [each]}).result() for each in (1, 2))
    assert first == second and first[1:] == ("in the image", "4", None)
    assert (unmounted / "made2").read_text() == "unit"
    assert manager.submit_units(box | {"function": fan_out}).result() == ([1], 2, True)
    lingering = manager.submit_units(box | {"function": linger})
    eventually((unmounted / "lingering").exists)
    lingering.cancel()
    no_python = manager.submit_units({"function": look, "args": [3], "container": images / "busybox"})
    manager.wait_units()
    assert (lingering.state, lingering.stdout) == (CANCELED, "python\n")
    assert "its container image has no python3. A function needs an image with Python 3." in no_python.reason


def test_an_images_contents_count_for_the_cache(images, session, here):
    require(not apptainer.can_mount() and "A .sif file needs /dev/fuse")
    manager = manager_with(session)

    def run(image):
        shutil.copy(images / image, "tool.sif")
        unit = manager.submit_units(
            {"executable": "cat", "arguments": "/etc/image", "container": "tool.sif", "cache": True}
        )
        return unit.result(), unit.cached

    assert [run("busybox.sif"), run("busybox.sif"), run("python.sif")] == [
        ("busybox\n", False),
        ("busybox\n", True),
        ("python\n", False),
    ]


def test_a_missing_image_or_apptainer_is_refused_or_named(session, here, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    if shutil.which("apptainer"):
        pytest.skip("This machine has an Apptainer of its own")
    make(here, {"real.sif": "", "bin/apptainer": ""})
    (here / "bin/apptainer").chmod(0o755)
    manager = manager_with(session)
    refused = {"absent.sif": "absent.sif does not exist", "real.sif": "no apptainer", "docker://x": "apptainer pull"}
    for image, message in refused.items():
        with pytest.raises(BadParameter, match=message):
            manager.submit_units({"command": "true", "container": image})
    assert not manager.get_units()
    fields = {"command": "true", "container": "absent.sif"}
    lines = ["true", f"PATH=$PATH:'{here}/bin'"]
    no_apptainer, no_image = manager.submit_units([fields | {"pre_exec": line} for line in lines])
    manager.wait_units()
    assert "there is no apptainer on the PATH" in no_apptainer.reason
    assert f"its container image {here}/absent.sif does not exist on" in no_image.reason


def test_a_functions_pre_exec_runs_once_for_each_worker(session, here):
    manager = manager_with(session, {"cores": 1})
    one, other = ["export TOOL=1; echo >>started", "exec 3>/dev/null 4>&3; set -- x"], "export TOOL=2"
    seen = [manager.submit_units({"function": tool, "pre_exec": lines}).result() for lines in (one, other, None, one)]
    assert [value for _, value in seen] == ["1", "2", None, "1"]
    assert seen[0] == seen[3] and len({pid for pid, _ in seen}) == 3
    assert (here / "started").read_text() == "\n"

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    in_env = manager.submit_units({"function": activated, "pre_exec": "source env/bin/activate"})
    failing = manager.submit_units({"function": tool, "pre_exec": ["true", "cat no-module"]})
    assert in_env.result() == (str(here / "env"), None)
    failing.wait()
    assert "pre_exec failed: cat no-module (cat: no-module: No such file or directory)" in failing.reason
