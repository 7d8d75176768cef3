"""The commands that show, export and check."""

import contextlib
import csv
import itertools
import json
import os
import pty

import psutil
import pytest

from pilot import ACTIVE, Failure, Session, UnitManager, group_failures
from tests.faults.tools import pause
from tests.support import eventually, processes_of

NAMES = ["=HYPERLINK(1)", "\x1b]0;title\x07[red]x", "-1.5", "a;=b"]


def on_terminal(cli, *arguments):
    """All that the command writes to a terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = cli.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while data := screen.read(65536):
            shown += data
    process.wait(60)
    return shown.decode()


def test_a_script_s_session_is_shown_and_exported_with_text_as_text(cli, session, manager):
    command = r"printf '\033[2Jout'; printf 'bad \033[2J' >&2; sleep 0.1; exit 1"
    units = manager.submit_units([{"command": command, "name": name, "metadata": {"@key": name}} for name in NAMES])
    manager.wait_units()
    assert cli.json("status") == session.status()
    for arguments, expected in [
        (["status"], "4 x it exited with code 1: bad \\x1b[2J"),
        (["units", session.uid], "\\x1b]0;title\\x07[red]x"),
        (["show", session.uid, units[1].uid], "Allocating"),
        (["logs", session.uid], "\\x1b[2Jout"),
        (["export", session.uid], "\\x1b]0;title"),
    ]:
        shown = on_terminal(cli, *arguments)
        assert expected in shown
        assert not any(raw in shown for raw in ("\x1b[2J", "\x1b]", "\x07"))
    assert cli("logs", session.uid, "a;=b").stdout == "\x1b[2Jout"

    for ending in ("csv", "jsonl", "json"):
        cli("export", session.uid, "-o", f"units.{ending}")
    with open(cli.folder / "units.csv", newline="") as file:
        assert [row["'@key"] for row in csv.DictReader(file)] == ["'=HYPERLINK(1)", NAMES[1], "-1.5", "a;'=b"]
    assert [json.loads(line)["name"] for line in (cli.folder / "units.jsonl").read_text().splitlines()] == NAMES
    slices = [each for each in json.loads((cli.folder / "units.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert sorted(each["name"] for each in slices) == sorted(NAMES)
    assert all(each["dur"] >= 100_000 for each in slices)
    assert len({each["tid"] for each in slices}) <= 2
    for first, second in itertools.combinations(slices, 2):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


def test_progress_shows_the_rate_and_the_time_left(cli):
    shown = on_terminal(cli, "run", "--range", "1-8", "-j", 1, "--", "sh", "-c", "sleep 0.3; echo out {}")
    assert all(f"out {n + 1}\r\n" in shown for n in range(8))
    assert "/8  " in shown
    assert "s left" in shown


def test_causes_ignore_what_differs_from_unit_to_unit():
    reasons = [
        "code 1: no file a.txt",
        "code 1: no file /b/c",
        "code 1: no file x",
        "code 2: no file d.txt",
        "code 1: full",
    ]
    groups = group_failures(Failure(str(number), "x", reason) for number, reason in enumerate(reasons))
    assert [[each.uid for each in group] for group in groups] == [["0", "1", "2"], ["3"], ["4"]]
    exact = group_failures((Failure("0", None, reason) for reason in ("a 1", "a 2\nx", "a 2\ny")), exact=True)
    assert [(group[0].cause, len(group)) for group in exact] == [("a 2", 2), ("a 1", 1)]


def test_status_does_not_read_the_units(cli):
    def cpu_time(count):
        session = Session()
        UnitManager(session).submit_units([{"executable": "true"}] * count)
        session.detach()
        cli("status")  # The first reader may have to fold the journal.
        before = os.times().children_user
        assert f"{count:,} waiting" in cli("status").stdout
        return os.times().children_user - before

    assert cpu_time(30_000) < 1.5 * cpu_time(1) + 0.1


@pytest.fixture
def own_store(url, name, monkeypatch):
    """On MongoDB, a database without other tests' Sessions."""
    if url.startswith("mongo"):
        monkeypatch.setenv("PILOT_DB_URL", f"{url}-{name}")


def test_serve_brings_back_a_service_that_is_gone(own_store, cli, pilot_home, session, manager):
    manager.get_pilots()[0].wait(ACTIVE)
    manager.submit_units({"command": "until test -e go; do sleep 0.05; done", "cwd": cli.folder})
    service = psutil.Process(session.status()["service"]["pid"])
    session.detach()
    both = service.parent(), service
    assert set(both) <= set(processes_of(pilot_home))
    for process in both:  # Both are paused first, or the survivor would replace the other.
        pause(process)
    for process in both:
        process.kill()
    eventually(lambda: service not in processes_of(pilot_home))
    (served,) = cli.json("serve")
    assert served["service"]["pid"] != service.pid
    (cli.folder / "go").touch()
    assert cli.json("wait", session.uid)["units"] == {"Done": 1}


def test_doctor_names_each_problem_and_its_mend(cli):
    programs = cli.folder / "bin"
    programs.mkdir()
    (programs / "bash").symlink_to("/bin/bash")
    environment = os.environ | {"PATH": str(programs), "CUDA_VISIBLE_DEVICES": "0"}
    results = {each["check"]: each["result"] for each in cli.json("doctor", env=environment)}
    assert results == dict.fromkeys(("folder", "store", "pilot", "cores", "GPUs"), "ok") | {"Slurm": "absent"}
    assert cli.json("sessions") == []

    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        (programs / name).write_text("#!/bin/sh\necho Unable to contact slurm controller >&2; exit 1\n")
        (programs / name).chmod(0o755)
    report = cli("doctor", "--db", "mongo://me:secret@nowhere", env=environment, status=1).stdout
    assert report.count("Mend:") == 2
    assert "Unable to contact" in report
    assert "secret" not in report


@pytest.mark.usefixtures("mongod")  # The fixture fetches a mongod for the command to find.
def test_the_managed_database(cli):
    assert "pilot db start" in cli("db", "url", status=3).stderr
    try:
        started = cli("db", "start")
        password = cli("db", "url").stdout.partition("@")[0].rpartition(":")[2]
        assert password not in started.stdout + started.stderr
        assert "pilot retry one --db managed" in cli("run", "--db", "managed", "-n", "one", "false", status=1).stderr
    finally:
        cli("db", "stop")
    assert json.loads(cli("db", "status", "--json").stdout)["state"] == "stopped"


def test_the_shell_completes_session_names(cli):
    Session(name="nightly").detach()
    asked = {"_PILOT_COMPLETE": "complete_bash", "COMP_WORDS": "pilot status ni", "COMP_CWORD": "2"}
    assert cli(env=os.environ | asked).stdout.split() == ["nightly"]
