"""`pilot serve` after a reboot."""

import os

import pytest

from pilot import ACTIVE, PilotManager, Session, UnitManager
from tests.faults.tools import Gate, agent_of
from tests.support import end_processes_of, eventually, is_running


@pytest.mark.parametrize("shutdown", ["power cut", "orderly"])
def test_a_detached_run_finishes_in_its_own_environment(url, cli, name, pilot_home, shutdown):
    script = 'touch started; until [ -e go ]; do sleep 0.1; done; echo "$ONLY_AT_FIRST" >> said'
    environment = os.environ | {"ONLY_AT_FIRST": "kept"}
    cli("run", "--name", name, "--detach", "-j", 1, "--range", "1-2", "--", "sh", "-c", script, env=environment)
    eventually((cli.folder / "started").exists)
    assert len(cli.json("serve", name)[0]["pilots"]) == 1
    if shutdown == "orderly":
        with Session(uid=name) as session:
            agent = agent_of(*session.get_unit_managers()[0].get_pilots())
        agent.terminate()
        eventually(lambda: not is_running(agent.pid))
    end_processes_of(pilot_home)
    for _ in range(2):
        assert len(cli.json("serve", name)[0]["pilots"]) == 2
    (cli.folder / "go").touch()
    assert cli.json("wait", name)["units"] == {"Done": 2}
    assert (cli.folder / "said").read_text() == "kept\nkept\n"


def test_no_lost_pilot_is_replaced_once_its_manager_has_been_given_another(session, tmp_path):
    pilots, manager = PilotManager(session), UnitManager(session)
    manager.add_pilots(lost := pilots.submit_pilots([{"cores": 1}] * 2))
    for pilot in lost:
        pilot.wait(ACTIVE)
        agent_of(pilot).terminate()
        pilot.wait()
    manager.add_pilots(pilots.submit_pilots({"cores": 1}))
    manager.submit_units(Gate(tmp_path).unit())
    assert session.restart_local_pilots() == []
