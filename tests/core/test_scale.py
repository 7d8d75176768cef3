"""What keeps a large run cheap, as counts. The timings are in `benchmarks/`."""

import os

from pilot import DONE, task
from tests.support import eventually, manager_with


def test_waves_travel_in_batches_and_leave_nothing_in_the_script(url, manager):
    connection, double = manager._connection, task(lambda n: 2 * n)
    for _ in range(3):
        assert [unit.result() for unit in double.map(range(2000))] == list(range(0, 4000, 2))
    eventually(lambda: not connection.mirror.units)
    connection.mirror.fold()
    batches = sum(writer.cursor for writer in connection.store.records.writers())
    assert batches + connection.mirror.position < 6000 / 5


def test_no_folder_holds_more_than_a_thousand_sandboxes(manager):
    assert set(manager.wait_units(manager.submit_units([{"executable": "echo"}] * 1100))) == {DONE}
    sizes = [len(names) for _, names, _ in os.walk(manager.get_pilots()[0].sandbox)]
    assert max(sizes) <= 1000 and sum(sizes) > 1100


def test_units_queued_behind_a_long_one_move_to_an_idle_pilot(session, tmp_path):
    manager = manager_with(session, {"cores": 1}, {"cores": 1})
    first = {"command": f"until [ -e '{tmp_path}/last' ]; do sleep 0.02; done"}
    rest = [{"executable": "true"}] * 200
    manager.submit_units([*rest, first, *rest])
    eventually(lambda: manager.counts().get(DONE) == 400)
    (tmp_path / "last").touch()
    assert set(manager.wait_units()) == {DONE}
