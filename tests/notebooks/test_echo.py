"""`echo=True`."""

import io
import sys

import pytest

from pilot import Executor, Session, shell, start, task
from pilot.client.api import echo
from tests.support import eventually, manager_with


@pytest.fixture
def printed(monkeypatch):
    """Returns what has reached the script's stdout and stderr since the first call."""
    streams = io.StringIO(), io.StringIO()

    def so_far():
        monkeypatch.setattr(sys, "stdout", streams[0])
        monkeypatch.setattr(sys, "stderr", streams[1])
        return tuple(each.getvalue() for each in streams)

    return so_far


@pytest.fixture(params=["here", "elsewhere"])
def place(request, monkeypatch):
    """Whether the script can see the sandboxes. If not, it has the store and its launcher's way to fetch a file."""
    if request.param == "elsewhere":
        monkeypatch.setattr(echo, "_is_visible", lambda pilot: False)


@task
def talk(number):
    print("out", number)
    print("err", number, file=sys.stderr)


def test_whole_lines_appear_while_the_unit_runs(url, printed, tmp_path):
    printed()
    with start(cores=1, echo=True):
        gate = f"until [ -e {tmp_path}/gate ]; do sleep 0.02; done"
        unit = shell.distribute(rf"printf 'one\ntwo \303'; echo warning >&2; {gate}; printf '\251\nlast\377'")
        eventually(lambda: printed() == ("one\n", "warning\n"))
        (tmp_path / "gate").touch()
        unit.wait()
        assert printed() == ("one\ntwo é\nlast\ufffd\n", "warning\n")


WAITS = {
    "result": lambda manager, units: [unit.result() for unit in units],
    "wait_units": lambda manager, units: manager.wait_units(),
    "as_completed": lambda manager, units: list(manager.as_completed(units)),
    "polling": lambda manager, units: [eventually(lambda u=u: u.state == "Done") and u.result() for u in units],
    "block": lambda manager, units: (units.clear(), manager.__exit__(None, None, None)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_line_is_there_once_when_a_wait_returns(printed, wait, monkeypatch):
    monkeypatch.setattr(echo.Echo, "_run", lambda self: None)  # Only the wait can print.
    printed()
    with Session(echo=True) as session:
        WAITS[wait](manager_with(session), talk.map(range(50)))
        for text, word in zip(printed(), ("out", "err"), strict=True):
            assert sorted(text.splitlines()) == sorted(f"{word} {number}" for number in range(50))


def test_every_try_is_printed(place, printed):
    printed()
    with start(cores=1, echo=True) as manager:
        line = "echo same; printf $PILOT_ATTEMPT; [ $PILOT_ATTEMPT = 3 -o $PILOT_ATTEMPT = 4 ]"
        unit = manager.submit_units({"command": line, "retries": 2})
        unit.wait()
        assert printed()[0] == "same\n1\nsame\n2\nsame\n3\n"
        manager.retry_units(unit).wait()
    assert printed()[0] == "same\n1\nsame\n2\nsame\n3\nsame\n4\n"


@pytest.mark.parametrize("cleanup", [False, True])
@pytest.mark.parametrize("count", [3, 100_000])
def test_long_output_and_removed_sandboxes(place, printed, count, cleanup):
    printed()
    with start(cores=1, echo=True) as manager:
        manager.submit_units({"command": f"echo 0; sleep 0.3; seq {count}", "cleanup": cleanup})
    assert printed()[0].splitlines() == [str(number) for number in range(count + 1)]


def test_tries_on_a_host_whose_files_come_by_ssh(mongo_url, serve_ssh, printed, monkeypatch):
    monkeypatch.setattr(echo, "_is_visible", lambda pilot: False)  # The test's host shares this one's disk.
    serve_ssh()
    printed()
    with start(database_url=mongo_url, resource="ssh://testhost", cores=1, echo=True):
        shell.with_options(retries=1).distribute("seq 20000; [ $PILOT_ATTEMPT = 2 ]").wait()
        assert printed()[0].splitlines() == [str(number) for number in range(1, 20001)] * 2


def test_a_cancelled_unit_has_printed_what_it_wrote(printed):
    printed()
    with start(cores=1, echo=True):
        unit = shell.distribute("printf 'one\ntwo'; sleep 60")
        eventually(lambda: printed()[0])
        unit.cancel()
    assert printed()[0] == "one\ntwo\n"


def test_what_did_not_run_or_went_to_a_file_is_not_printed(printed, tmp_path):
    printed()
    for _ in range(2):
        with start("again", cores=1, echo=True):
            talk.with_options(cache=True, stdout=tmp_path / "out").distribute(1)
    with start(cores=1):
        talk.distribute(2)
    assert printed() == ("", "err 1\n")


def test_a_unit_with_files_prints_only_when_it_runs_again(printed, tmp_path):
    printed()
    line = "cat in; sleep 0.3; cp in out"
    for text in ("one\n", "one\n", "two\n"):
        (tmp_path / "in").write_text(text)
        with start("again", cores=1, echo=True):
            files = {"inputs": tmp_path / "in", "outputs": tmp_path / "out"}
            shell.with_options(cache=True, cwd=tmp_path, **files).distribute(line)
    assert printed()[0] == "one\ntwo\n"


def test_a_resumed_session_prints_its_running_unit_from_the_start(printed, tmp_path):
    printed()
    manager = start("again", cores=1)
    shell.distribute("echo earlier").wait()
    shell.distribute(f"echo one; until [ -e {tmp_path}/gate ]; do sleep 0.02; done; echo two").wait("Executing")
    manager.session.detach()
    with start("again", cores=1, echo=True):
        eventually(lambda: printed()[0])
        (tmp_path / "gate").touch()
    assert printed()[0] == "one\ntwo\n"


def test_an_executor_prints_its_own_calls_only(printed, manager):
    printed()
    with Executor(manager, echo=True) as executor:
        talk.distribute_and_wait(1)
        executor.submit(print, "shared").result()
        assert printed() == ("shared\n", "")
    with Executor(cores=1, echo=True) as executor:
        assert list(executor.map(print, ["own"])) == [None]
        assert printed() == ("shared\nown\n", "")


def test_one_unit_is_echoed_from_its_beginning_whenever_that_is_asked_for(manager, printed, tmp_path):
    ended, silent = manager.submit_units([{"command": "echo ended"}, {"command": "echo silent"}])
    running = manager.submit_units(
        {"command": f"echo one; until [ -e {tmp_path}/gate ]; do sleep 0.02; done; echo two"}
    )
    manager.wait_units([ended, silent])
    eventually(lambda: running.stdout)
    printed()
    for unit in (ended, running, running):
        unit.echo()
    eventually(lambda: printed()[0] == "ended\none\n")
    (tmp_path / "gate").touch()
    running.wait()
    assert printed() == ("ended\none\ntwo\n", "")
