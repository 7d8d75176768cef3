"""`pilot run`, `retry` and `add`, as a user starts them."""

import os
import signal

from pilot import Session
from tests.support import eventually, is_running

# Notes each start in `ran`, then fails for as long as its value has a file.
FLAKY = 'echo {} >> ran; test ! -e {}.bad || { echo "cannot read {}.bad" >&2; exit 3; }; echo ok {}'
GATED = "echo $$ > {}.pid; echo begun {}; until test -e go; do sleep 0.05; done; echo ended {}"


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text()))


def test_values_stay_single_arguments_and_output_comes_whole_and_in_order(cli):
    values = ["two  words", "$(touch x); *", "-n", "007"]
    script = r"""printf '%s|%s|\377' "$PWD" {}; test {#} != 1 || { sleep 0.3; seq 30000; seq 20000 >&2; }"""
    stdin = "\r\n".join(values).encode("utf-16")
    result = cli("run", "-qk", "--lines", "-", "--", "bash", "-c", script, stdin=stdin)
    first, *rest = (f"{cli.folder}|{value}|\udcff" for value in values)
    assert result.stdout == first + "".join(f"{n + 1}\n" for n in range(30000)) + "".join(rest)
    assert result.stderr == "".join(f"{n + 1}\n" for n in range(20000))
    assert not list(cli.folder.iterdir())


def test_failures_are_grouped_then_resumed_and_retried(cli, url, name):
    for value in "2", "3", "5":
        (cli.folder / f"{value}.bad").touch()
    first = cli("run", "--name", name, "--range", "1-5,1", "--", "sh", "-c", FLAKY, status=1)
    assert sorted(first.stdout.splitlines()) == ["ok 1", "ok 1", "ok 4"]
    assert "3 done, 3 failed" in first.stderr
    assert "3 x it exited with code 3: cannot read 2.bad\n      units 2, 3, 5\n" in first.stderr
    assert f"pilot show {name} 2\n" in first.stderr

    (cli.folder / "2.bad").unlink()
    (cli.folder / "ran").unlink()
    again = ["--name", name, "--resume", "--range", "6,1-5,1,1", "--retries", 1, "--", "sh", "-c", FLAKY]
    assert cli.json("run", *again, status=1)["units"] == {"Done": 6, "Failed": 2}
    assert sorted((cli.folder / "ran").read_text().split()) == ["1", "2", "3", "3", "5", "5", "6"]

    (cli.folder / "3.bad").unlink()
    assert cli("retry", name, "3").stdout == "ok 3\n"
    status = cli.json("status", name)
    assert (status["units"], status["closed"]) == ({"Done": 7, "Failed": 1}, True)


def test_a_file_of_commands_with_limits(cli):
    (cli.folder / "jobs").write_text("# a comment\necho $WHO {} $OMP_NUM_THREADS | tr a-z A-Z\n\nsleep 100\n")
    options = ["--env", "WHO=me", "--timeout", "3s", "--cores", 3, "--pilot-cores", 6]
    result = cli("run", "--commands", "jobs", *options, status=1)
    assert result.stdout == "ME {} 3\n"
    assert "timeout" in result.stderr
    assert "unit sleep 100\n" in result.stderr


def test_bad_input_is_refused_and_leaves_nothing(cli):
    (cli.folder / "runs.csv").write_text("Title\nModel; Rate\nsmall;1e-3\nit's;007\n")
    plan = cli("run", "--dry-run", "--table", "runs.csv", "train", "--rate={rate}", "{model}")
    assert plan.stdout == "train --rate=1e-3 small\ntrain --rate=007 'it'\"'\"'s'\n"
    for arguments, message in [
        (["--table", "runs.csv", "touch", "{modle}"], "no column {modle}. It has {Model}, {Rate}"),
        (["--range", "1-2", "--memory", "4", "true"], "--memory cannot be '4'"),
        (["--range", "1-2", "no-such-program"], "no program 'no-such-program'"),
        (["--range", "1-2", "echo {} > out"], "bash -c 'echo {} > out'"),
        (["--on", "slrum", "true"], "Did you mean 'slurm'"),
        (["--name", "big", "--cores", 2, "--pilot-cores", 1, "true"], "fits no pilot"),
    ]:
        assert message in cli("run", *arguments, status=2).stderr
    assert cli.json("sessions") == []


def test_ctrl_c_stops_the_local_work_and_loses_none(cli):
    arguments = ["run", "--name", "long", "--range", "1-3", "-j", 1, "--timeout", "1h", "--", "sh", "-c", GATED]
    # A suite that runs in the background has inherited an ignored SIGINT.
    process = cli.start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    pid = pid_in(cli.folder / "1.pid")
    process.send_signal(signal.SIGINT)
    assert b"pilot retry long" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    eventually(lambda: not is_running(pid))
    assert "no pilot is running" in cli("wait", "long", status=3).stderr
    assert "Add --resume" in cli("run", "--name", "long", "true", status=2).stderr

    (cli.folder / "go").touch()
    resumed = cli("run", "--name", "long", "--resume", "--range", "1-2", "-k", "--cores", 0.5, "sh", "-c", GATED)
    assert resumed.stdout == "begun 1\nended 1\nbegun 2\nended 2\n"
    rows = [(row["name"], row["state"], row["cores"]) for row in cli.json("units", "long")]
    assert rows == [("1", "Done", 0.5), ("2", "Done", 0.5), ("3", "Canceled", 1)]
    with Session(uid="long") as session:
        assert [unit.description.timeout for unit in session.get_unit_managers()[0].get_units()] == [None, None, 3600]


def test_a_detached_run_is_watched_and_steered_from_outside(cli):
    name = cli("run", "--detach", "--range", "1-3", "-j", 1, "--", "sh", "-c", GATED).stdout.strip()
    pid_in(cli.folder / "1.pid")
    assert "waits for free slots" in cli("show", name, "3").stdout
    assert cli.json("wait", name, "--timeout", 0.1, status=124)["units"]["Executing"] == 1
    assert "Add --force" in cli("rm", name, status=2).stderr
    assert "cancelled 1 unit" in cli("cancel", name, "3").stderr

    added = cli("add", name, "--pilot-cores", 1).stdout.strip()
    pid_in(cli.folder / "2.pid")
    follower = cli.start("logs", name, "2", "--follow")
    assert follower.stdout.readline() == b"begun 2\n"
    (cli.folder / "go").touch()
    assert (follower.stdout.read(), follower.wait(60)) == (b"ended 2\n", 0)
    follower.communicate()
    assert "2 done, 1 canceled" in cli("wait", name, status=1).stderr
    assert [row["pilot_id"] == added for row in cli.json("units", name, "--state", "done")] == [False, True]

    assert "cancelled 2 pilots" in cli("cancel", name).stderr
    cli("rm", name)
    assert "no Session" in cli("status", name, status=2).stderr


def test_a_dry_run_prints_commands_that_a_shell_can_run_in_any_locale(cli):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    line = "echo héllo\n"
    assert cli("run", "--dry-run", "--commands", "-", stdin=line.encode(), env=ascii_only).stdout == line


def test_it_says_when_output_or_changed_columns_would_be_lost(cli):
    shared = cli("run", "--dry-run", "--range", "1-3", "--set", "stdout=same.txt", "--", "echo", "{}")
    assert f"3 units write their stdout to {cli.folder}/same.txt" in shared.stderr
    assert not cli("run", "--dry-run", "--range", "1-3", "--set", "stdout={#}.txt", "--", "echo", "{}").stderr
    said = []
    for group in ("control", "control", "treated"):
        (cli.folder / "table.csv").write_text(f"id,group\n1,control\n2,{group}\n")
        said.append(cli("run", "--name", "s", "--resume", "--table", "table.csv", "--", "echo", "{id}").stderr)
    assert ["changed for 1 earlier unit," in each for each in said] == [False, False, True]
