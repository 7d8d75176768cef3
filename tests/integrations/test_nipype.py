"""`PilotPlugin`. There need be no GPU: pilots are given device ids, and nodes report which they see."""

import os
import signal
import sys
from collections import Counter

import pytest
from nipype import Function, MapNode, Node, Workflow
from nipype.interfaces.base import CommandLine
from nipype.utils.filemanip import loadcrash

from pilot import CANCELED, DONE, FAILED, BadParameter, Session, Stalled, list_sessions
from pilot.integrations.nipype import PilotPlugin
from pilot.integrations.nipype_needs import Demand, Limits
from tests.servers import network, require
from tests.support import eventually, manager_with, start_script

from .studies import files_of_own_runner, study

HOST = {"cores": 8, "memory": 16 << 30, "gpus": 4, "slots_per_gpu": 1}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def step(value=0, use_gpu=False, meet=None, count=0):
    """Waits until `count` nodes have come to the folder `meet`, and gives what it sees."""
    import os
    import time

    if meet:
        os.makedirs(os.path.join(meet, os.path.basename(os.getcwd())))
        while len(os.listdir(meet)) < count:
            time.sleep(0.02)
    if value == "crash":
        raise ValueError("no such scan")
    if value == "die":
        os.kill(os.getpid(), 9)
    if value == "flaky" and os.environ["PILOT_ATTEMPT"] == "1":
        raise OSError("try again")
    return {"value": value, "pid": os.getpid(), "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}


def node(name, inputs=(), kind=Node, **more):
    made = kind(Function(function=step), name=name, **more)
    for key, value in dict(inputs).items():
        setattr(made.inputs, key, value)
    return made


def workflow_of(*nodes, **execution):
    workflow = Workflow("flow", base_dir=os.getcwd())
    workflow.config["execution"] = {"crashdump_dir": os.path.abspath("crashes"), **execution}
    workflow.add_nodes(nodes)
    return workflow


def outputs(graph):
    return {each.name: each.result.outputs.out for each in graph}


def test_a_study_gives_what_multiproc_gives_and_a_rerun_skips_what_is_done(tmp_path):
    first = study("nipype", {"cores": 2}, tmp_path)
    assert first["files"] == files_of_own_runner("nipype") and len(first["files"]) == 7
    names = [name for name, _ in first["units"]]
    assert len(names) == 18 and "study.smooth _subject_02 _smooth1" in names
    assert not any("scans" in name for name in names)  # It is run_without_submitting.

    (tmp_path / "work/study/_subject_02/checksum/result_checksum.pklz").unlink()
    second = study("nipype", {"cores": 2}, tmp_path)
    assert second["files"] == first["files"]
    # nipype always runs a DataSink.
    again = ["study.checksum _subject_02", "study.group", "study.sink _subject_01", "study.sink _subject_02"]
    assert sorted(name for name, _ in second["units"]) == again


def test_failing_nodes_leave_crash_files_and_the_others_run(manager, tmp_path):
    crash, after, events = node("crash", {"value": "crash"}), node("after"), []
    flaky = node("flaky", {"value": "flaky"})
    flaky.plugin_args = {"options": {"retries": 1}}
    workflow = workflow_of(
        flaky,
        node("die", {"value": "die"}),
        node("local", {"value": "crash"}, run_without_submitting=True),
        node("map", {"value": [1, "crash"]}, MapNode, iterfield="value"),
        node("unset", kind=MapNode, iterfield="value"),
        node("unpicklable", {"value": (each for each in [1]).send}),
        Node(CommandLine("sh", args="-c 'echo no licence >&2; exit 3'"), "command"),
    )
    workflow.connect(crash, "out", after, "value")
    plugin = PilotPlugin({"status_callback": lambda node, status: events.append((node.name, status))}, manager)
    with pytest.raises(RuntimeError, match="7 raised"):
        workflow.run(plugin=plugin)

    crashes = [loadcrash(str(path)) for path in tmp_path.glob("crashes/*.pklz")]
    texts = {each["node"].name: "".join(each["traceback"]) for each in crashes}
    (texts["unpicklable"],) = (path.read_text() for path in tmp_path.glob("crashes/*-unpicklable-*.txt"))
    expected = dict.fromkeys(("crash", "local", "_map1"), "ValueError: no such scan")
    expected |= {"die": "SIGKILL", "unset": "was not set", "command": "no licence", "unpicklable": "cannot be sent"}
    assert texts.keys() == expected.keys()
    assert {name: text for name, text in texts.items() if expected[name] not in text} == {}
    assert {name for name, status in events if status == "exception"} == expected.keys()
    assert [status for name, status in events if name == "flaky"] == ["start", "end"]
    assert "after" not in dict(events) and manager.counts() == {DONE: 2, FAILED: 4}


def test_stop_on_first_crash_cancels_the_other_nodes(manager, tmp_path):
    meet = {"meet": str(tmp_path / "meet")}
    nodes = node("crash", meet | {"count": 2, "value": "crash"}), node("endless", meet | {"count": 3})
    with pytest.raises(RuntimeError, match="no such scan"):
        workflow_of(*nodes, stop_on_first_crash=True).run(plugin=PilotPlugin())
    assert {each.name: each.state for each in manager.get_units()} == {"flow.crash": FAILED, "flow.endless": CANCELED}


def test_updatehash_keeps_the_old_result_and_maxtasksperchild_renews_workers(manager):
    def run(value, **arguments):
        plugin = PilotPlugin({"n_procs": 1, "maxtasksperchild": 2})
        return outputs(workflow_of(*(node(name, {"value": value}) for name in "abc")).run(plugin=plugin, **arguments))

    first = run(1)
    assert sorted(Counter(each["pid"] for each in first.values()).values()) == [1, 2]
    assert run(2, updatehash=True) == first and manager.counts() == {DONE: 3}


def test_gpu_nodes_take_slots_on_one_device_and_see_only_that(session, tmp_path):
    manager = manager_with(session, {"cores": 5, "gpus": ["4", "5", "6"]})
    meet = {"meet": str(tmp_path / "meet"), "count": 4}
    gpu = meet | {"use_gpu": True}
    switch, connected = Node(Function(function=choose), "switch", run_without_submitting=True), node("connected", meet)
    workflow = workflow_of(node("whole", gpu, n_procs=2), node("half", gpu), node("cpu", meet))
    workflow.connect(switch, "out", connected, "use_gpu")
    found = outputs(workflow.run(plugin=PilotPlugin({"n_gpus": 2, "ngpuproc": 2}, manager)))
    seen = {name: each["devices"] for name, each in found.items() if name != "switch"}
    assert seen["cpu"] == "" and seen["half"] == seen["connected"] and {seen["half"], seen["whole"]} == {"4", "5"}


def choose():
    return True


def test_an_oversized_node_is_refused_before_anything_runs_or_else_cut_down(session):
    manager = manager_with(session, {"cores": 2, "memory": "1G", "gpus": ["7"], "slots_per_gpu": 2})
    workflow = workflow_of(node("large", {"use_gpu": True}, n_procs=3, mem_gb=2), node("small", mem_gb=0.25))
    with pytest.raises(RuntimeError, match=r"Insufficient resources .* flow.large.*n_procs=3.*mem_gb=2.*GPU slots=3"):
        workflow.run(plugin=PilotPlugin())
    assert manager.list_units() == []

    assert outputs(workflow.run(plugin=PilotPlugin({"raise_insufficient": False})))["large"]["devices"] == "7"
    booked = {each.name: each.description for each in manager.get_units()}
    assert {name: (each.cores, each.memory, each.gpu_slots) for name, each in booked.items()} == {
        "flow.large": (2, 1 << 30, 2),
        "flow.small": (1, 1 << 28, 0),
    }


@pytest.mark.parametrize(
    ("plugin_args", "demand", "at_once"),
    [
        ({"n_procs": 5}, Demand(2, 1, 0), 2),
        ({"memory_gb": 0.6}, Demand(1, 0.2, 0), 3),
        ({"n_gpu_procs": 3}, Demand(1, 1, 1), 3),
        ({"n_gpus": 2, "ngpuproc": 3}, Demand(1, 1, 1), 6),
        ({"n_gpus": 2, "ngpuproc": 3}, Demand(2, 1, 2), 2),
        ({"n_procs": 2, "memory_gb": 1}, Demand(9, 9, 0), 1),
        ({"n_gpus": 1}, Demand(1, 1, 0), 20),
    ],
)
def test_the_limits_bound_what_runs_at_once(plugin_args, demand, at_once):
    limits = Limits(plugin_args)
    booking = limits.book(demand, [HOST])
    assert sum(limits.take(job, booking) for job in range(20)) == at_once
    limits.give_back(0)
    assert limits.take(20, booking)


@pytest.mark.parametrize(
    ("plugin_args", "host", "demand", "fields", "is_refused"),
    [
        ({"n_procs": 16}, {}, Demand(12, 1, 0), {"cores": 8}, False),  # MultiProc would run it too.
        ({"n_procs": 2}, {}, Demand(4, 1, 0), {"cores": 2}, True),
        ({"memory_gb": 2}, {}, Demand(1, 3, 0), {"memory": 2 << 30}, True),
        ({}, {}, Demand(1, 0, 0), {"memory": 0}, False),
        ({"n_gpu_procs": 8}, {}, Demand(1, 1, 1), {"gpus": 0.5}, False),
        ({"n_gpu_procs": 8}, {}, Demand(4, 1, 4), {"gpus": 1}, False),
        ({"n_gpu_procs": 2}, {"gpus": 0}, Demand(1, 1, 1), {"gpus": 0, "gpu_slots": 0}, False),  # as in MultiProc
        ({}, {"gpus": 0}, Demand(1, 1, 1), {"gpus": 0, "gpu_slots": 0}, True),
        ({"n_gpus": 0}, {}, Demand(1, 1, 1), {"gpus": 0, "gpu_slots": 0}, True),
        ({}, {"slots_per_gpu": 4}, Demand(3, 1, 3), {"gpu_slots": 3}, False),
        ({"ngpuproc": 2}, {}, Demand(3, 1, 3), {"gpus": 1}, True),
        ({}, {"cores": None, "memory": None, "gpus": None}, Demand(99, 1, 0), {"cores": 99}, False),
    ],
)
def test_what_a_node_books(plugin_args, host, demand, fields, is_refused):
    booking = Limits(plugin_args).book(demand, [HOST | host])
    assert fields.items() <= booking.fields.items() and bool(booking.excess) == is_refused


def test_a_gpu_node_that_is_cut_down_still_gets_a_gpu():
    booking = Limits({"ngpuproc": 16}).book(Demand(16, 1, 16), [HOST | {"cores": 12, "gpus": 0}, HOST])
    assert (booking.fields["cores"], booking.fields["gpus"]) == (8, 1)


def test_bad_arguments_are_refused_at_once():
    for arguments, message in [
        (({"n_procs": 0},), r"plugin_args\['n_procs'\] must be a whole number of at least 1"),
        (({"memory_gb": "4G"},), "memory_gb"),
        (({"maxtasksperchild": 0},), "maxtasksperchild"),
        (({}, "slurm"), "manager must be a UnitManager"),
        (({}, None, {"retrys": 1}), "retries"),
    ]:
        with pytest.raises(BadParameter, match=message):
            PilotPlugin(*arguments)


def test_a_run_without_a_pilot_raises_and_leaves_no_unit(manager):
    (only,) = manager.get_pilots()
    only.cancel()
    only.wait()
    with pytest.raises(Stalled):
        workflow_of(node("a")).run(plugin=PilotPlugin())
    assert manager.counts() == {CANCELED: 1}


def test_a_base_dir_that_the_pilot_does_not_share_is_named_as_the_cause(session, tmp_path):
    require(network.missing())
    (folder := tmp_path / "flow").mkdir()
    own_disk = f"""unshare -m sh -c 'mount -t tmpfs own {folder} && exec "$@"' sh"""
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {own_disk} {sys.executable} "$@"\n')
    python.chmod(0o755)
    manager = manager_with(session, {"cores": 1, "python": python})
    with pytest.raises(RuntimeError, match="base_dir on a file system that the pilots share"):
        workflow_of(node("a"), job_finished_timeout=0.1).run(plugin=PilotPlugin(manager=manager))


WAITING = """
    import os, sys
    from nipype import Function, Node, Workflow, config
    from pilot.integrations.nipype import PilotPlugin

    def slow(folder):
        import os, time
        from nipype import config
        with open(f"{folder}/runs", "a") as file:
            print(config.get("execution", "xvfb_max_wait"), os.environ["NIPYPE_NO_ET"], file=file)
        while not os.path.exists(f"{folder}/gate"):
            time.sleep(0.02)

    config.set("execution", "xvfb_max_wait", "77")
    workflow = Workflow("flow", base_dir=".")
    workflow.add_nodes([node := Node(Function(function=slow), "slow", n_procs=os.cpu_count() + 1)])
    node.inputs.folder = os.getcwd()
    workflow.run(plugin=PilotPlugin({"n_procs": os.cpu_count() + 1}))
"""


def test_ctrl_c_cancels_the_running_node(tmp_path):
    script = start_script(tmp_path, WAITING)
    eventually((tmp_path / "runs").exists)
    script.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in script.communicate(timeout=150)[1]
    with Session(uid=list_sessions()[0]) as session:
        assert session.get_unit_managers()[0].counts() == {CANCELED: 1}


def test_a_node_that_outlives_its_script_is_not_run_twice_by_the_next(tmp_path):
    first = start_script(tmp_path, WAITING)
    eventually((tmp_path / "runs").exists)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    second, lock = start_script(tmp_path, WAITING), (tmp_path / "flow/.lock").stat().st_ino

    def is_waiting():
        with open("/proc/locks") as locks:
            return any("->" in line and f":{lock} " in line for line in locks)

    eventually(is_waiting)
    (tmp_path / "gate").touch()
    _, errors = second.communicate(timeout=150)
    assert second.returncode == 0, errors
    assert (tmp_path / "runs").read_text() == "77 1\n"
