"""Launchers that others have written for the release keep working."""

import os

from tests.support import run_script

from .installing import copy_release


def test_a_copy_of_the_released_local_launcher_runs_units_under_a_name_that_pilot_now_has(tmp_path, monkeypatch):
    """The released docs gave that file as the one to start from, and `pbs` as the name to register."""
    copy_release(tmp_path / "release")
    (metadata := tmp_path / "site/theirs-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pilot.launchers]\npbs = theirs:LocalLauncher\n")
    source = (tmp_path / "release/pilot/launchers/local.py").read_text()
    (tmp_path / "site/theirs.py").write_text(source.replace("from .base", "from pilot.launchers.base"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    script = """
        from pilot import PilotManager, Session, UnitManager

        with Session() as session:
            manager, pilot = UnitManager(session), PilotManager(session).submit_pilots({"resource": "pbs", "cores": 1})
            manager.add_pilots(pilot)
            print(manager.submit_units({"command": "echo $((6 * 7))"}).result())
            pilot.cancel()
            print(pilot.wait())
    """
    assert run_script(tmp_path, script).split() == ["42", "Canceled"]
