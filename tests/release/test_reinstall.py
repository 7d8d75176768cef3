"""Pilot's files are missing for a while under a running service, and then replaced."""

import shutil
import subprocess

from pilot import DONE, PilotManager, Session, UnitManager
from tests.faults.tools import service_of
from tests.support import eventually, is_running

from .installing import install


def test_work_that_is_submitted_meanwhile_runs_once_the_files_are_back(todays_wheel, tmp_path, monkeypatch):
    site = install(todays_wheel, environment := tmp_path / "environment")
    command = [environment / "bin/python", "-c", "import pilot; pilot.Session(name='s'); print(flush=True); input()"]
    monkeypatch.setattr("pilot.service.control.start", lambda *_: None)  # Only that script's supervisor can help.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as script:
        script.stdout.readline()
        session = Session(uid="s")
        manager, pilots = UnitManager(session), PilotManager(session)
        script.communicate(b"\n")
    service = service_of(session)
    supervisor = service.parent()
    shutil.rmtree(site / "pilot")
    (source := tmp_path / "input").write_text("staged")
    unit = manager.submit_units({"command": "cat input", "input_staging": [str(source)]})
    pilot = pilots.submit_pilots({"cores": 1})
    eventually(lambda: not is_running(service.pid))
    install(todays_wheel, environment)
    manager.add_pilots(pilot)
    assert (unit.wait(timeout=60), unit.stdout) == (DONE, "staged")
    assert service_of(session).parent() == supervisor
    session.close()
