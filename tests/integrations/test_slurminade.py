"""`PilotDispatcher`. slurminade runs a script's file again in each job, so these tests are scripts."""

from datetime import timedelta

import pytest

from pilot import BadParameter
from pilot.integrations import slurminade_options as slurm
from tests.support import run_script

from .studies import files_of_own_runner, study

TOP = """
    import os, subprocess, sys, time
    from pathlib import Path
    import pilot, slurminade
    from pilot.integrations.slurminade import PilotDispatcher

    slurminade.set_dispatcher(PilotDispatcher())

    def raised(kind, call, *args):
        try:
            call(*args)
        except kind as error:
            return error
        raise AssertionError(f"{call} raised no {kind}")
"""


def test_a_study_gives_what_its_own_runner_gives(tmp_path):
    found = study("slurminade", {"cores": 2}, tmp_path)
    assert found["files"] == files_of_own_runner("slurminade")
    assert found["files"]["total.txt"] == "364" and len(found["files"]) == 10
    assert [name for name, state, _ in found["units"] if state != "Done"] == ["slurminade:crash"]
    assert [name for name, *_ in found["units"]].count("slurminade[batch]:solve...") == 2


def test_failures_dependencies_and_output_are_as_on_slurm(tmp_path):
    source = """
    @slurminade.slurmify
    def say(text, code=None):
        print(text)
        if code is not None:
            sys.exit(code)
        assert text != "bad"

    @slurminade.slurmify
    def spread():
        say.distribute("inner")

    if __name__ == "__main__":
        gate = slurminade.sbatch("until [ -e gate ]; do sleep 0.02; done", {"job_name": "one"})
        twin = slurminade.sbatch("ls gate", {"job_name": "one", "dependency": "singleton"})
        bad = say.wait_for(gate, "afterok").distribute("bad")
        never, rescue = (say.wait_for(bad, method).distribute(method) for method in ("afterok", "afternotok"))
        slurminade.join()
        assert gate.get_exit_code() is None and isinstance(gate.get_job_id(), int)
        Path("gate").touch()
        assert say.distribute_and_wait("shown once", 0).get_exit_code() == 0
        assert [job.get_exit_code() for job in (gate, twin, bad, never, rescue)] == [0, 0, 1, 1, 0]
        assert "AssertionError" in bad.unit.stderr and never.get_info()["state"] == "Canceled"

        assert "line" in raised(subprocess.CalledProcessError, say.distribute_and_wait, "bad").stderr
        assert raised(subprocess.CalledProcessError, slurminade.srun, "echo from srun; exit 3").returncode == 3
        assert "recursively" in raised(subprocess.CalledProcessError, spread.distribute_and_wait).stderr
        assert "fits no pilot" in str(raised(pilot.BadParameter, say.with_options(mem="900T").distribute, "large"))
        raised(TypeError, say.distribute, object())
        assert "12345" in str(raised(pilot.BadParameter, slurminade.sbatch, "true", {"dependency": "afterok:12345"}))

        logged = say.with_options(output="%x-%j.log", job_name="fit").distribute("bad")
        array = slurminade.sbatch("echo $SLURM_ARRAY_TASK_ID", {"array": range(2, 4), "output": "%2a.log"})
        pilot.default_manager().wait_units()
        assert Path(f"fit-{logged.get_job_id()}.log").read_text().startswith("bad\\nTraceback")
        assert [Path(f"0{index}.log").read_text() for index in (2, 3)] == ["2\\n", "3\\n"]
        slurminade.set_dispatch_limit(1)
        say.distribute("last")
        raised(slurminade.guard.TooManyDispatchesError, say.distribute, "too many")
    """
    lines = run_script(tmp_path, TOP + source).splitlines()
    assert lines.count("shown once") == lines.count("from srun") == 1 and "afternotok" not in lines


def test_options_become_needs_and_a_worker_runs_the_script_as_it_was_sent(tmp_path):
    source = """
    @slurminade.node_setup
    def set_up():
        with open("set-ups", "a") as file:
            print(os.environ["PILOT_ATTEMPT"], file=file)
        assert Path("set-ups").read_text() != "1\\n", "the first set-up fails"
        os.chdir("inside")

    @slurminade.slurmify(gres="gpu:1", cpus_per_task=2, mem_per_cpu=100, time=5)
    def look(name):
        Path(name).write_text(os.environ["CUDA_VISIBLE_DEVICES"] + " as " + "sent")

    @slurminade.slurmify
    def spread():
        slurminade.allow_recursive_distribution()
        slurminade.sbatch("touch nested", {"chdir": ".."})

    if __name__ == "__main__":
        os.mkdir("inside")
        with pilot.start(cores=3, gpus=["5"]) as manager, pilot.Session():
            slurminade.set_dispatcher(PilotDispatcher(manager, options={"retries": 1}))
            manager.pause()
            jobs = [look.distribute(name) for name in "ab"]
            Path(__file__).write_text(Path(__file__).read_text().replace("sent", "edited"))
            manager.resume()
            assert manager.wait_units() == ["Done", "Done"]
            booked = jobs[0].unit.description
            assert (booked.cores, booked.memory, booked.gpus, booked.timeout) == (2, 200 << 20, 1, 300)
            assert len(Path("set-ups").read_text().split()) == 2
            assert spread.with_options(exclusive=True).distribute().unit.description.cores == 3
    """
    run_script(tmp_path, TOP + source)
    found = {path.name: path.read_text() for path in (tmp_path / "inside").iterdir()}
    assert found == {"a": "5 as sent", "b": "5 as sent"} and (tmp_path / "nested").exists()


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"partition": "gpu", "exclusive": False}, {"cores": 1, "memory": 0, "gpus": 0, "timeout": None}),
        ({"c": 2, "ntasks": 3, "mem_per_cpu": "1G"}, {"cores": 6, "memory": 6 << 30}),
        ({"mem": 512}, {"memory": 512 << 20}),
        ({"mem": "4GB", "nodes": 1}, {"memory": 4 << 30}),
        ({"gpus": "a100:2", "cpus_per_gpu": 3, "mem_per_gpu": "2g"}, {"gpus": 2, "cores": 6, "memory": 4 << 30}),
        ({"gres": ["gpu:a100:2", "tmpfs:10G"]}, {"gpus": 2}),
        ({"gres": "gpu"}, {"gpus": 1}),
        ({"gres": {"gpu": 3}}, {"gpus": 3}),
        ({"gpus_per_task": 1, "n": 2}, {"gpus": 2, "cores": 2}),
        ({"time": 90}, {"timeout": 5400}),
        ({"time": "10:01"}, {"timeout": 660}),
        ({"time": "2:00:00"}, {"timeout": 7200}),
        ({"time": "1-2"}, {"timeout": 93600}),
        ({"time": "1-2:30"}, {"timeout": 95400}),
        ({"time": timedelta(days=2, minutes=1)}, {"timeout": 172860}),
        ({"time": "UNLIMITED"}, {"timeout": None}),
        ({"nice": 10, "no_requeue": True}, {"priority": -10, "restartable": False}),
    ],
)
def test_slurm_options_as_fields(options, fields):
    assert fields.items() <= slurm.needs(slurm.parse(options)).items()


@pytest.mark.parametrize(
    "options",
    [{"memory": "4G"}, {"mem": "lots"}, {"time": "2h"}, {"nodes": 2}, {"begin": "now+1hour"}, {"array": "3-1"}],
)
def test_an_option_that_cannot_be_kept_is_refused_by_name(options):
    with pytest.raises(BadParameter, match=f"option {next(iter(options))}="):
        slurm.needs(parsed := slurm.parse(options))
        slurm.array_indices(parsed)
