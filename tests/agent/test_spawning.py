"""Starting a program through the C library, and counting the processes that may be started."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pilot.system import libc, linux


def output_of(argv, environment, folder):
    ours, theirs = os.pipe()
    with open(ours) as pipe:
        try:
            pid = libc.spawn(argv, environment, {1: theirs}, str(folder))
        finally:
            os.close(theirs)
        assert os.waitpid(pid, 0)[1] == 0
        return pipe.read()


def test_each_spawn_gets_its_own_variables(tmp_path):
    for first, second in [(b"1", b"2"), (b"1", b"3"), (b"", b"2"), (b"1", b"2")]:
        assert output_of(["env"], {b"A": first, b"B": second}, tmp_path) == f"A={first.decode()}\nB={second.decode()}\n"
    with pytest.raises(ValueError, match="null byte"):
        output_of(["env"], {b"A": b"1", b"B": b"cut\0off"}, tmp_path)


def test_with_an_old_c_library_threads_still_spawn_in_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(libc, "_add_chdir", None)
    monkeypatch.chdir(tmp_path)
    folders = ["/usr", "/etc"] * 10
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda folder: output_of(["pwd"], {}, folder).strip(), folders)) == folders


def test_the_tightest_cgroup_limits_the_processes(tmp_path):
    files = {
        "proc/self/cgroup": "0::/user/session\n",
        "proc/self/mountinfo": "1 0 0:1 / /cgroup rw - cgroup2 cgroup2 rw\n",
        "cgroup/user/pids.max": "100\n",
        "cgroup/user/pids.current": "70\n",
        "cgroup/user/session/pids.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.free_processes(tmp_path) == 30
