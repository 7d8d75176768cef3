"""Commands that are given no store, beside the files of a job array. `tests/clusters` has real arrays."""

import fcntl
import os
import shutil

from pilot import Overview
from pilot.store.backends.host_lock import HostLock
from tests.support import end_processes_of, eventually


def element(index):
    return os.environ | {"SLURM_JOB_ID": str(index), "SLURM_JOB_NAME": "array", "SLURM_ARRAY_TASK_ID": str(index)}


def is_free(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def test_looking_at_an_array_neither_waits_for_its_jobs_nor_keeps_them_out(cli, pilot_home):
    for index in (1, 2):
        cli("run", "--name", f"part-{index}", "--", "true", env=element(index))
    end_processes_of(pilot_home)
    with open(pilot_home / "jobs/array.2.db-host", "r+") as host, Overview() as overview:
        assert [row["uid"] for row in overview.sessions()] == ["part-2", "part-1"]
        eventually(lambda: is_free(host))  # The job runs again, on another host.
        host.write("a compute node".ljust(100))
        host.flush()
        fcntl.flock(host, fcntl.LOCK_SH)
        assert HostLock(pilot_home / "jobs/array.2.db").is_held_elsewhere()

        listed = cli("sessions")
        assert "part-1" in listed.stdout and "using the files of part-2." in listed.stderr
        assert "in use on the host 'a compute node" in cli("status", status=3).stderr  # and not the older Session
        assert "part-1: deleted" in cli("rm", "--done").stderr
    assert [row["uid"] for row in cli.json("sessions")] == ["part-2"]

    shutil.rmtree(pilot_home / "jobs")
    assert cli.json("sessions") == []
    cli("run", "--name", "part-2", "--", "true")
