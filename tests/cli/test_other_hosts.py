"""`pilot install`, `pilot doctor --on` and `pilot run` on a host that lacks this one's Python packages and folders."""

import os
import sys

import pytest

from pilot import ACTIVE, BadParameter
from pilot.cli.doctor import resource
from pilot.cli.remote_folder import fit_to_host
from pilot.cli.sweep import Descriptions
from tests.servers import require, sshd


def stand_in_python(path, changes):
    """An interpreter that says that it is another, in the only question that it is asked."""
    path.write_text(f"#!/bin/bash\n{os.path.realpath(sys.executable)} \"$@\" | sed '{changes}'\n")
    path.chmod(0o755)
    return path


def test_an_installation_is_found_and_works(cli, serve_ssh, mongo_url):
    require(sshd.missing(private=True))
    server = serve_ssh(private=sys.prefix)
    versions, there = server.home / ".local/share/pilot/versions", ["--db", mongo_url, "--on", "ssh://testhost"]
    python = cli("install", "ssh://testhost", "--with", "iniconfig").stdout.strip()
    (installed,) = versions.iterdir()
    assert server.run(f"{python} -Ic 'import iniconfig; print(iniconfig.__file__)'").startswith(str(server.home))
    assert server.run(f"{os.path.dirname(python)}/pilot run -q -- echo works") == "works\n"

    findings = {each["check"]: each for each in cli.json("doctor", *there)}
    assert findings["Python"]["detail"].startswith(f"{installed}/bin/python is")
    assert [findings[check]["result"] for check in ("store", "folder", "files", "Python")] == ["ok"] * 4

    made = (installed / "pyvenv.cfg").stat().st_mtime_ns
    cli("install", "ssh://testhost", "--with", "iniconfig")
    assert list(versions.iterdir()) == [installed] and (installed / "pyvenv.cfg").stat().st_mtime_ns == made


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (f"s/Linux {os.uname().machine}/Linux s390x/", "testhost is Linux s390x glibc, and this machine's packages"),
        ("s/CPython 3\\.[0-9]*/CPython 3.6/", "is CPython 3.6. Nothing was installed"),
        ("d", "does not run there"),
    ],
)
def test_a_host_that_does_not_match_is_refused(cli, serve_ssh, tmp_path, changes, cause):
    server = serve_ssh()
    python = stand_in_python(tmp_path / "python", changes)
    assert cause in cli("install", "ssh://testhost", "--python", python, status=2).stderr
    assert not (server.home / ".local/share/pilot").exists()


def test_install_refuses_what_it_cannot_copy(cli):
    assert "names no host" in cli("install", "slurm", status=2).stderr
    assert "no-such is not installed here" in cli("install", "ssh://testhost", "--with", "no-such", status=2).stderr


def test_a_run_from_a_folder_that_the_host_lacks(cli, serve_ssh, mongo_url, tmp_path):
    require(sshd.missing(private=True))
    server = serve_ssh(private=tmp_path / "laptop")
    (folder := tmp_path / "laptop/study").mkdir()
    (folder / "data").touch()
    cli.folder, there = folder, ["run", "--db", mongo_url, "--on", "ssh://testhost"]
    ran = cli(*there, "--", "pwd")
    assert ran.stdout.startswith(f"{server.home}/") and f"has no folder {folder}, so each unit runs in" in ran.stderr
    assert "would not find 'data'" in cli(*there, "--", "wc", "data", status=2).stderr
    assert "give another --cwd" in cli(*there, "--cwd", folder, "--", "pwd", status=2).stderr


def test_a_kernels_arguments_are_checked_for_files_that_the_host_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr("pilot.hosts.lacks_folder", lambda *_: True)
    (tmp_path / "data").touch()
    units = Descriptions([{"kernel": "count", "arguments": ["data"], "cwd": str(tmp_path)}])
    with pytest.raises(BadParameter, match="would not find 'data'"):
        fit_to_host(units, {"resource": "ssh://testhost"}, chose_folder=False)


def test_doctor_names_what_keeps_a_unit_from_starting(manager, monkeypatch):
    monkeypatch.setattr(resource, "_START_TIMEOUT", 0.2)
    (pilot,) = manager.get_pilots()
    pilot.wait(ACTIVE)
    manager.pause()
    finding = resource._Trial(manager, pilot)._folder()
    assert finding.result == "problem" and "it did not start" in finding.detail and "paused" in finding.detail
