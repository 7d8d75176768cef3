"""Work that ends while the store is away is kept, although its agent ends too."""

import psutil

from pilot import DONE, EXECUTING, Session, task
from tests.faults.tools import Gate, agent_of, service_of, write_lock
from tests.servers.mongo import Mongod
from tests.support import eventually, is_running, manager_with


def spooled(home):
    return b"".join(path.read_bytes() for path in home.glob("sessions/*/pilots/*/spool/*.batch"))


def test_results_outlast_the_store_the_service_and_a_killed_agent(tmp_path, pilot_home):
    gate, calls = Gate(tmp_path), tmp_path / "calls"

    @task
    def wide():
        with open(calls, "a") as file:
            print("called", file=file)
        eventually((tmp_path / "gate.open").exists)
        return "result" * 5000

    with Mongod(tmp_path / "mongod") as server, Session(f"{server.url}/spool") as session:
        manager = manager_with(session)
        command, call = manager.submit_units(gate.unit("seq 5000")), wide.distribute()
        manager.wait_units([command, call], EXECUTING)
        first, agent, service = gate.await_try(), agent_of(manager.get_pilots()[0]), service_of(session)
        server.kill()
        gate.open()
        eventually(lambda: b"\n5000\n" in spooled(pilot_home) and b"resultresult" in spooled(pilot_home))
        agent.kill()
        service.kill()
        server.start()
        assert manager.wait_units([command, call], timeout=90) == [DONE, DONE]
        assert (command.stdout.split()[-2:], call.result()) == (["5000", str(first)], "result" * 5000)
        assert (gate.tries, calls.read_text(), len(command.attempts)) == ([first], "called\n", 1)
        eventually(lambda: not list(pilot_home.glob("sessions/*/pilots/*/spool/*.batch")))


def test_an_agent_that_is_told_to_stop_leaves_its_reports_and_does_not_wait_for_a_frozen_store(tmp_path, open_session):
    url, ending, cut = f"sqlite:///{tmp_path}/store.db", Gate(tmp_path, "ending"), Gate(tmp_path, "cut")
    manager = manager_with(open_session(url))
    units = manager.submit_units([ending.unit(restartable=False), cut.unit()])
    manager.wait_units(units, EXECUTING)
    pilot = manager.get_pilots()[0]
    agent = agent_of(pilot)
    with write_lock(url):
        ending.open()
        eventually(lambda: not psutil.pid_exists(ending.await_try()))
        agent.terminate()  # Its supervisor is not told, and so would never kill it.
        eventually(lambda: not is_running(agent.pid))
    assert (pilot.wait(), pilot.reason) == (DONE, "its agent got SIGTERM")
    assert (units[0].wait(), units[0].stdout) == (DONE, f"{ending.tries[0]}\n")
    assert "stopped as its pilot ended" in units[1].attempts[0].reason
