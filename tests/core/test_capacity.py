"""What a pilot finds on its machine, and how it shares that out."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from pilot import DONE, EXECUTING, FAILED, FINAL, BadParameter, PilotManager, UnitManager
from pilot.agent.node import gpus, machine
from pilot.model.records import PilotSpec
from pilot.system import linux
from tests.support import manager_with

SHOW_DEVICES = {"command": "echo -n $CUDA_VISIBLE_DEVICES"}
SHOW_CORES = {"executable": sys.executable, "arguments": ["-ISc", "import os; print(*os.sched_getaffinity(0))"]}


def test_units_get_only_the_devices_of_the_inherited_mask(session, monkeypatch):
    managers = {}
    for mask in ("2,3", "GPU-1f0c-aa,GPU-77e2-bb", ""):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        managers[mask] = manager_with(session, {"cores": 1})
    greedy = PilotManager(session).submit_pilots({"gpus": 1})
    without = managers.pop("")
    for mask, manager in managers.items():
        both, half, none = manager.submit_units(SHOW_DEVICES | {"gpus": count} for count in (2, 0.5, 0))
        assert (both.result(), none.result()) == (mask, "")
        assert half.result() in mask.split(",")
        assert both.execution_locations[0].gpus == mask.split(",")
    with pytest.raises(BadParameter, match="has gpus=0"):
        without.submit_units(SHOW_DEVICES | {"gpus": 1})
    assert without.submit_units(SHOW_DEVICES | {"gpus": 1, "gpu_optional": True}).result() == ""
    assert greedy.wait() == FAILED
    assert "gpus=1 was asked for, and 0 are visible" in "\n".join(greedy.log)


BROKEN_NVML = {
    "absent": "raise ImportError('there is no NVML')",
    "failing": "def nvmlInit(): raise RuntimeError('Driver/library version mismatch')",
    "crashing": "import os\ndef nvmlInit(): os._exit(1)",
    "hanging": "import time\ndef nvmlInit(): time.sleep(3600)",
}


def test_cpu_work_goes_on_without_nvml(session, tmp_path, monkeypatch):
    managers = []
    for fault, source in BROKEN_NVML.items():
        (tmp_path / fault).mkdir()
        (tmp_path / fault / "pynvml.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / fault))
        managers.append(manager_with(session, {"cores": 1}))
    for manager, said in zip(managers, ("no NVML", "mismatch", "crashed", "did not answer"), strict=True):
        assert manager.submit_units({"executable": "true"}).wait() == DONE
        (pilot,) = manager.get_pilots()
        assert pilot.resource_detail["gpus"] == 0
        assert [said in line for line in pilot.log if "NVML reports" in line] == [True]


def test_devices_that_nvml_reports(monkeypatch):
    monkeypatch.setattr(gpus.os.path, "exists", lambda path: False)  # so that an AMD machine looks like any other

    def find(wanted=None, memory=None, **environment):
        return gpus.find_gpus(
            wanted, memory, environment, lambda: [gpus.Device("GPU-a1", 8), gpus.Device("GPU-b2", 16)]
        )

    assert find() == gpus.Gpus(("0", "1"), (8, 16), numbered_by_nvml=True, uuids=("GPU-a1", "GPU-b2"))
    assert find(1, 4).memory == (4,)
    assert find(CUDA_VISIBLE_DEVICES="GPU-b,0")[:2] == (("GPU-b", "0"), (16, 8))
    assert find(CUDA_VISIBLE_DEVICES="1,-1,0").ids == ("1",)
    assert find(("x", "y"), CUDA_VISIBLE_DEVICES="").ids == ("x", "y")
    assert find(ROCR_VISIBLE_DEVICES="4")[:3] == (("4",), (0,), "ROCR_VISIBLE_DEVICES")


def test_a_device_that_nvml_may_not_open_leaves_the_others(monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda index: pynvml.c_nvmlMemory_t(total=8 + index))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda index: f"GPU-{index}")
    assert gpus._query_nvml() == [("GPU-0", 8), ("GPU-2", 10)]


def test_a_pilot_stays_inside_its_affinity_mask(session):
    everything = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [last := max(everything)])
    try:
        manager = manager_with(session, {})
        with pytest.warns(UserWarning, match="cores=3 is more than the 1 usable"):
            oversized = PilotManager(session).submit_pilots({"cores": 3})
    finally:
        os.sched_setaffinity(0, everything)
    pinned = manager.submit_units(SHOW_CORES)
    assert (pinned.result(), pinned.execution_locations[0].cores) == (f"{last}\n", [last])
    assert manager.get_pilots()[0].resource_detail["cores"] == 1
    (other := UnitManager(session)).add_pilot(oversized)
    unpinned = other.submit_units(SHOW_CORES | {"cores": 3})
    assert (unpinned.result(), unpinned.execution_locations[0].cores) == (f"{last}\n", [])


CGROUPS = {
    "v1": {
        "proc/self/cgroup": "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 / /sys/memory rw - cgroup cgroup rw,memory\n",
        "sys/cpu/job/cpu.cfs_quota_us": "250000\n",
        "sys/cpu/job/cpu.cfs_period_us": "100000\n",
        "sys/cpu/job/step/cpu.cfs_quota_us": "-1\n",
        "sys/cpu/job/step/cpu.cfs_period_us": "100000\n",
        "sys/memory/job/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/memory/job/step/memory.limit_in_bytes": f"{256 << 20}\n",
    },
    "v2": {
        "proc/self/cgroup": "0::/job/step\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys rw - cgroup2 cgroup2 rw\n",
        "sys/job/cpu.max": "600000 100000\n",
        "sys/job/step/cpu.max": "250000 100000\n",
        "sys/job/memory.max": f"{256 << 20}\n",
        "sys/job/step/memory.max": "max\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_capacity_is_the_smallest_limit(version, tmp_path, monkeypatch):
    for path, text in CGROUPS[version].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    capacity = linux.capacity
    monkeypatch.setattr(linux, "capacity", lambda: capacity(tmp_path))
    for mask, cores in ([9004, 9005, 9006, 9007], 2), ([9003], 1):
        monkeypatch.setattr(linux, "affinity", mask.copy)
        found = machine.survey(PilotSpec(), SimpleNamespace(node=0, cores=None, memory=None, gpus=0, job=None))
        assert (found.node.cores, found.node.memory, found.cores) == (cores, 256 << 20, mask)


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_a_wide_unit_is_not_starved_by_an_endless_stream(session, scheduler):
    manager = manager_with(session, {"cores": 3}, scheduler=scheduler)
    narrow, wide = [], []

    def refill(unit, state):
        if state == DONE and not (wide and wide[0].state in FINAL):
            narrow.append(manager.submit_units({"executable": "sleep", "arguments": [0.02 + len(narrow) % 3 / 50]}))

    manager.register_callback(refill)
    manager.wait_units(manager.submit_units({"executable": "sleep", "arguments": [n / 100]} for n in range(8)))
    wide.append(manager.submit_units({"executable": "true", "cores": 3}))
    assert wide[0].wait(timeout=60) == DONE
    manager.wait_units()
    later = [unit for unit in narrow if unit.submission_time > wide[0].submission_time]
    assert later
    assert sum(unit.start_time < wide[0].start_time for unit in later) <= 3


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_a_gpu_backlog_does_not_hold_up_cpu_work(session, scheduler, gate):
    manager = manager_with(session, {"cores": 2, "gpus": ["a"]}, scheduler=scheduler)
    backlog = manager.submit_units([gate.unit(gpus=1)] * 100)
    assert manager.wait_units(manager.submit_units([{"executable": "true"}] * 10), timeout=60) == [DONE] * 10
    assert [unit.state for unit in backlog].count(EXECUTING) == 1


def test_memory_and_fractions_are_booked(session, gate):
    manager = manager_with(session, {"cores": 1, "memory": "1G", "gpus": ["a"], "gpu_memory": "8G"})
    for needs, fitting in [
        ({"cores": 1 / 3}, 3),
        ({"cores": 0, "memory": "400M"}, 2),
        ({"cores": 0, "gpus": 1 / 3}, 3),
        ({"cores": 0, "gpu_memory": "3G"}, 2),
    ]:
        *running, last = manager.submit_units([gate.unit(**needs)] * (fitting + 1))
        assert manager.wait_units(running, EXECUTING, timeout=60) == [EXECUTING] * fitting
        running[0].cancel()
        assert last.wait(EXECUTING, timeout=60) == EXECUTING
        assert last.start_time >= running[0].attempts[0].stop_time
        manager.cancel_units()
        manager.wait_units()


def test_node_sizes_are_those_of_live_pilots_and_of_autoscaling(session):
    manager = manager_with(session, {"memory": "1G", "gpus": ["3"], "slots_per_gpu": 2})
    (found,), (only,) = manager.node_sizes(), manager.get_pilots()
    assert found == {"cores": only.resource_detail["cores"], "memory": 1 << 30, "gpus": 1, "slots_per_gpu": 2}
    only.cancel()
    manager.autoscale({"cores": 1}, 1)
    assert manager.node_sizes() == [{"cores": 1, "memory": None, "gpus": None, "slots_per_gpu": 1}]
