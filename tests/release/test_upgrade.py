"""Sessions that the release began are finished by today's code, beside the release's processes or after them."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from pilot.managed_db.server import Server
from tests.support import end_processes_of, is_running, processes_of
from tests.test_examples import output_of

from .installing import install


@pytest.fixture
def study(tmp_path, name):
    """Runs steps of `user/study.py` with an interpreter, and gives the Session's status after them."""
    folder = shutil.copytree(Path(__file__).with_name("user"), tmp_path / "user")
    return lambda python, *steps: json.loads(output_of([python, "study.py", name, *steps], folder))


def interpreters(status):
    """Those of the service and of the live agents."""
    processes = [status["service"], *(agent for each in status["pilots"] for agent in each["agents"])]
    return [psutil.Process(each["pid"]).cmdline()[0] for each in processes]


def test_a_released_service_and_agent_run_the_calls_of_both_versions(url, study, released_python):
    study(released_python, "start", "close_gate", "submit:old")
    status = study(sys.executable, "submit:new", "open_gate", "check:old", "check:new")
    assert interpreters(status) == [str(released_python)] * 2


def test_todays_service_and_agent_finish_what_the_release_left(url, study, released_python, pilot_home):
    study(released_python, "start", "cancel_pilots", "close_gate", "submit:old")
    end_processes_of(pilot_home)
    status = study(sys.executable, "add_pilot", "submit:new", "open_gate", "check:old", "check:new")
    assert interpreters(status) == [sys.executable] * 2
    study(released_python, "check:old")  # today's workers answer a released script in the form that it can load


def test_released_processes_go_on_when_their_files_are_replaced(
    study, released_wheel, todays_wheel, tmp_path, pilot_home
):
    install(released_wheel, environment := tmp_path / "environment")
    python = environment / "bin/python"
    before = study(python, "start", "close_gate", "submit:old")
    service, (first,) = psutil.Process(before["service"]["pid"]), before["pilots"]
    install(todays_wheel, environment)
    for process in processes_of(pilot_home):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "pilot.agent.worker" in " ".join(process.cmdline()):
                process.kill()  # a released worker can no longer import the rest of the release

    # The released agent starts today's workers, and the released service starts today's agent.
    status = study(python, "open_gate", "check:old", "add_pilot")
    assert status["service"] == before["service"] and status["pilots"][0]["agents"] == first["agents"]

    # The released service exits at its first transfer, and its supervisor starts today's with the scheduler class.
    supervisor = service.parent()
    status = study(python, "transfer", "submit:new", "check:new")
    assert not is_running(service.pid) and psutil.Process(status["service"]["pid"]).parent() == supervisor


@pytest.mark.server
def test_both_versions_share_one_managed_server(released_python, pilot_home, tmp_path):
    def run(python, code):
        module = "pilot.managed_db.control" if python == sys.executable else "pilot.store.managed"
        return output_of([python, "-c", f"import pilot, {module} as managed; print({code})"], tmp_path).strip()

    def server():
        [found] = Server(pilot_home.resolve() / "mongodb").processes()[1]
        return found

    run(released_python, "pilot.Session('managed', name='old').detach()")
    released = server()
    assert run(sys.executable, "pilot.Session('managed', uid='old').uid") == "old"
    assert server() == released

    end_processes_of(pilot_home)
    assert run(sys.executable, "pilot.Session(uid='old').uid") == "old"
    todays = server()
    assert run(released_python, "pilot.list_sessions('managed'), managed.status().state") == "['old'] running"
    assert server() == todays != released

    assert run(released_python, "managed.stop(), pilot.list_sessions('managed')") == "True ['old']"
    assert run(sys.executable, "pilot.list_sessions('managed'), managed.stop()") == "['old'] True"
