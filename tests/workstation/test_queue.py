"""`pilot submit` and the commands that steer its queue."""

import itertools
import json
import os
import random
import subprocess
import sys

from typer.main import get_command

from pilot import BadParameter, ComputeUnitDescription, Overview, Session
from pilot.cli.app import app
from pilot.cli.commands import submit as submit_command
from pilot.cli.options import with_groups
from pilot.cli.quick_parser import parse_plainly
from pilot.client.describe.lazy import checked_command
from tests.support import end_processes_of, eventually


def test_a_days_use(cli, url, name, tmp_path, pilot_home):
    """On SQLite the Session is the default one. The MongoDB is shared by all tests, so there it is named."""
    default = url.startswith("sqlite")
    queue, named = ("queue", []) if default else (name, [name])
    log, terminals, submitted_from = tmp_path / "log", {}, {}
    for each in "abc":
        (folder := tmp_path / each).mkdir()
        (folder / "job").write_text(
            f'#!/bin/bash\necho $1 {each} $(basename $PWD) "$SECRET" ${{ONLY_A-unset}} >> {log}\n'
            f"while [ -e {tmp_path}/hold.$1 ]; do sleep 0.05; done\necho out $1\n[ ! -e {tmp_path}/fail.$1 ]\n"
        )
        (folder / "job").chmod(0o755)
        own = {"SECRET": f"hunter2 {each}", "PATH": f"{folder}:{os.environ['PATH']}"}
        terminals[each] = type(cli)(folder), os.environ | own | ({"ONLY_A": "set"} if each == "a" else {})

    def submit(where, word, *options):
        (terminal, environment), submitted_from[word] = terminals[where], where
        return terminal("submit", *(["--to", name] if named else []), *options, "--", "job", word, env=environment)

    def rows():
        with Overview() as overview:
            return [(row["uid"], row["state"] == "Executing") for row in overview.queue(queue)]

    def started():
        return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []

    for flag in ("hold.one", "hold.five", "fail.three"):
        (tmp_path / flag).touch()
    ids = [submit("a", "one", "-j", 1), submit("b", "two"), submit("c", "three"), submit("a", "four", "--after", 3)]
    ids += [submit("b", "five"), submit("c", "six", "--priority", 1)]
    assert [each.stdout for each in ids] == [f"{number}\n" for number in range(1, 7)]
    cli("priority", *named, 5, 2)
    cli("priority", queue, 2, -1)
    assert "Executing" in cli("priority", *named, 1, 3, status=2).stderr
    listed = [row for row in cli.json("queue") if row["session"] == queue]
    assert [(row["uid"], row["priority"]) for row in listed] == list(zip("156342", (0, 2, 1, 0, 0, -1), strict=True))
    assert "waits for 3 (job) to be Done" in cli("queue").stdout

    cli("pause", *named)
    cli("cancel", *named, 6)
    (tmp_path / "hold.one").unlink()
    cli("wait", *named, 1)
    assert "is paused" in submit("c", "seven").stderr and "paused" in cli("status", queue).stdout
    assert started() == ["one"] and not any(runs for _, runs in rows())
    cli("resume", *named)
    eventually(lambda: started() == ["one", "five"] and rows()[0] == ("5", True))

    end_processes_of(pilot_home)
    assert f"{queue}: its service is down" in cli("queue").stderr
    (tmp_path / "hold.five").unlink()
    assert submit("b", "eight").stdout == "8\n"
    summary = cli("wait", queue, status=1).stderr
    assert "unit 3 (job)" in summary and f"pilot retry {queue} 3\n" in summary
    assert started() == ["one", "five", "five", "three", "seven", "eight", "two"]
    assert "its dependency 3 (job) ended Failed" in cli("show", *named, 4).stdout
    (tmp_path / "fail.three").unlink()
    assert cli("retry", *named, 3, 4).stdout == "out three\nout four\n"
    assert cli("logs", *named, 2).stdout == "out two\n"

    for line in log.read_text().splitlines():  # Each had the program, folder and variables of its own terminal.
        word, where, *rest = line.split()
        assert where == submitted_from[word]
        assert rest == [where, "hunter2", where, "set" if where == "a" else "unset"]
    holders = [path for path in pilot_home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert {path.parent.name for path in holders} == {"environments", "origins"}
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
    assert [row["size"] > 8 * 4096 for row in cli.json("sessions") if row["uid"] == queue] == [True]
    assert cli("rm", "--done", *named).stderr.startswith(f"{queue}: deleted")
    assert queue not in cli("sessions").stdout and not any(path.exists() for path in holders)


def test_twenty_terminals_at_once_make_one_session_and_one_pilot(cli, tmp_path):
    terminals = [cli.start("submit", "--", "touch", f"file{number}") for number in range(20)]
    answers = [terminal.communicate(timeout=170) for terminal in terminals]
    assert sorted(int(stdout or 0) for stdout, _ in answers) == list(range(1, 21)), answers
    cli("wait", "queue")
    (session,) = cli.json("sessions")
    assert (session["units"], len(session["pilots"]), len(list(tmp_path.glob("file*")))) == ({"Done": 20}, 1, 20)


def test_what_cannot_run_is_refused_and_a_closed_queue_reopens(cli):
    for words, complaint in [
        ([], "Give a command"),
        (["no-such-program"], "There is no program"),
        (["RATE=1", "true"], "put --env before it"),
        (["sort a | uniq"], "bash -c"),
        (["--memory", "lots", "true"], "--memory cannot be"),
        (["--gpus", 1.5, "true"], "neither whole"),
    ]:
        assert complaint in cli("submit", *words, status=2).stderr
    in_deleted_folder = [
        "bash",
        "-c",
        'mkdir gone; cd gone; rmdir ../gone; exec "$0" -m pilot submit true',
        sys.executable,
    ]
    assert (
        "has been deleted" in subprocess.run(in_deleted_folder, cwd=cli.folder, capture_output=True, text=True).stderr
    )
    assert cli.json("sessions") == []
    for _ in range(2):  # The pilot's size is unknown only the first time.
        assert "fits no pilot" in cli("submit", "--cores", 9999, "true", status=2).stderr
    assert "'99', which is no unit" in cli("submit", "--after", 99, "true", status=2).stderr
    cli("cancel", "queue")
    uid = cli("submit", "--name", 1, "echo", "{}", "--db").stdout.strip()
    assert cli("logs", "--follow", uid).stdout == "{} --db\n"
    assert cli.json("show", 1)["state"] == "Canceled"


def test_a_plain_submit_does_not_load_pydantic():
    code = "import sys, pilot.cli\ntry: pilot.cli.main()\nfinally: print('pydantic' in sys.modules)"
    words = ["submit", "--cores", "1", "--memory", "10M", "--timeout", "1h", "--", "true"]
    assert subprocess.check_output([sys.executable, "-c", code, *words], text=True) == "1\nFalse\n"


def test_the_quick_parser_agrees_with_typer():
    command, dice, sure = get_command(app).commands["submit"], random.Random(0), 0
    flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
    values = ["1", "-2", "0.5", "0", "", "a=b", "--", "-", "1_0", "é\udcff", "-c2"]
    for _ in range(1500):
        pairs = [(dice.choice(flags), dice.choice(values)) for _ in range(dice.randrange(4))]
        words = [word for pair in pairs for word in dice.choice([pair, ["=".join(pair)]])]
        words += dice.choices(["--", "ls", "--to", *values], k=dice.randrange(4))
        if (quick := parse_plainly(with_groups(submit_command.submit), words)) is not None:
            sure += 1
            full = command.make_context("submit", list(words)).params
            assert quick == {
                name: list(each) or None if isinstance(each, tuple | list) else each for name, each in full.items()
            }
    assert sure > 300


def test_the_quick_check_of_a_command_agrees_with_the_full_one():
    values = [
        "",
        " ",
        "a",
        "é",
        "a\0",
        "4G",
        "5",
        "2h",
        "0",
        "x" * 1001,
        0,
        1,
        -1,
        0.0,
        1.0,
        0.5,
        2.0,
        1e10,
        True,
        None,
    ]
    values += [float("nan"), [], ["a", ""], [1], ["\0"], {}, {"A": 1}]

    def outcome(check, fields):
        try:
            return json.dumps(check(fields), default=repr)
        except BadParameter as error:
            return str(error)

    for field, value in itertools.product(ComputeUnitDescription.model_fields, values):
        assert outcome(checked_command, {field: value}) == outcome(ComputeUnitDescription.checked, {field: value})


def test_rm_chooses_only_sessions_that_have_finished(cli):
    cli("run", "--name", "failed", "false", status=1)
    cli("run", "--name", "busy", "--detach", "sleep", 300)
    with Session(name="script") as session:
        assert "takes a time with its unit" in cli("rm", "--older-than", 30, status=2).stderr
        assert "minutes or months" in cli("rm", "--older-than", "6M", status=2).stderr
        assert "No Session has finished" in cli("rm", "--older-than", "30min").stderr
        assert cli("rm", "--older-than", "1ms", "--dry-run").stdout == "failed\n"
        cli("rm", status=2)
        cli("rm", "--done")
        assert [row["uid"] for row in cli.json("sessions")] == ["busy", session.uid]
