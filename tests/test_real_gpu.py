"""Detection and slots on a real NVIDIA GPU. The other tests name device ids, and need none."""

import importlib.util
import shutil
import subprocess
import sys

import pytest

from pilot import ACTIVE, FAILED
from tests.support import manager_with

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvidia-smi") and importlib.util.find_spec("cupy")), reason="needs an NVIDIA GPU and CuPy"
)
COMPUTE = "import cupy, time; print(int(cupy.arange(1000).sum())); time.sleep(2)"


def test_detection_agrees_with_nvidia_smi(session):
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = [int(line) for line in subprocess.check_output(query, text=True).split()]
    found, greedy = manager_with(session, {}, {"gpus": len(mebibytes) + 1}).get_pilots()
    assert found.wait(ACTIVE) == ACTIVE
    assert [size >> 20 for size in found.resource_detail["nodes"][0]["gpu_memory"]] == pytest.approx(mebibytes, abs=1)
    assert greedy.wait() == FAILED
    assert f"{len(mebibytes)} are visible" in greedy.stderr


def test_units_share_a_device_by_slots_and_others_see_none(session):
    manager = manager_with(session, {"gpus": 1, "slots_per_gpu": 3})
    compute = {"executable": sys.executable, "arguments": ["-c", COMPUTE], "cores": 0.25}
    sharing = manager.submit_units([compute | {"gpu_slots": 1}] * 6)
    without = manager.submit_units(compute)
    assert [unit.result() for unit in sharing] == ["499500\n"] * 6
    at_once = [sum(other.start_time <= unit.start_time < other.stop_time for other in sharing) for unit in sharing]
    assert max(at_once) == 3
    assert without.wait() == FAILED
    assert "NoDevice" in without.stderr


def test_a_worker_that_has_loaded_cuda_is_not_reused_without_a_gpu(session):
    def devices():
        import cupy

        return cupy.cuda.runtime.getDeviceCount() if cupy.cuda.is_available() else 0

    manager = manager_with(session, {"cores": 1, "gpus": 1})
    assert [manager.submit_units({"function": devices, "gpus": n}).result() for n in (1, 0, 1, 0)] == [1, 0, 1, 0]
