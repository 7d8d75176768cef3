"""Large sweeps, and the status of a Session whose records lag."""

import tracemalloc

import pytest

from pilot import BadParameter, Overview, Session, State, UnitManager
from pilot.cli.sweep import Sweep, descriptions
from pilot.client.connection.addresses import resolve_address
from pilot.model import messages as m
from pilot.store import connect
from pilot.store.session_store import SessionStore
from tests.simulation.machine import new_unit
from tests.support import eventually, run_script

IN_SMALL_PARTS = """
    import gc, sys
    from pilot import UnitManager
    from pilot.cli import monitor
    from pilot.cli.commands import run
    from pilot.cli.entry_point import main
    from pilot.cli.sweep import packed

    packed.PART = run.PART = monitor._WINDOW = 4
    submit, whole_output = UnitManager.submit_units, monitor.whole_output

    def counted_submit(manager, part):
        assert len(part) <= 4 and not manager._connection.mirror.units
        return submit(manager, part)

    def counted_output(unit, stream):
        gc.collect()
        assert len(unit._connection.mirror.units) <= 8
        return whole_output(unit, stream)

    UnitManager.submit_units, monitor.whole_output = counted_submit, counted_output
    sys.exit(main())
"""


def test_the_descriptions_of_a_sweep_take_little_memory_and_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("pilot.cli.sweep.packed.PART", 200)
    Sweep(range="1").descriptions(["sleep", "{}"])
    tracemalloc.start()
    try:
        described = Sweep(range="1-10000").descriptions(["sleep", "{}"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / len(described) < 250 and described[9999]["arguments"] == ["10000"]

    with pytest.raises(BadParameter, match="more than 5,000,000 values"):
        Sweep(range="0-5000000").descriptions(["true"])
    monkeypatch.setattr(descriptions, "MAX_VALUES", 2)
    (tmp_path / "list").write_text("a\nb\nc\n")
    with pytest.raises(BadParameter, match="more than 2 values"):
        Sweep(lines=str(tmp_path / "list")).descriptions(["true"])


@pytest.mark.parametrize("order", [["-k"], []])
def test_a_large_sweep_is_submitted_and_followed_with_few_handles(tmp_path, order):
    printed = run_script(tmp_path, IN_SMALL_PARTS, "run", "-q", *order, "--range", "1-30", "--", "echo", "{}")
    numbers = [int(word) for word in printed.split()]
    assert (numbers if order else sorted(numbers)) == list(range(1, 31))


def test_nothing_of_a_large_sweep_runs_if_its_units_fit_no_pilot(cli):
    refused = cli("run", "--range", "1-10001", "--cores", 2, "--pilot-cores", 1, "--", "touch", "{}", status=2)
    assert "fits no pilot" in refused.stderr
    assert not list(cli.folder.iterdir()) and cli.json("sessions") == []


def test_status_gives_exact_counts_without_folding_the_units(cli, url, name):
    with Session(name=name) as session:
        manager = UnitManager(session).uid
    store = SessionStore(connect(resolve_address()), name)
    eventually(lambda: not store.records.heartbeats(role="SERVICE"))
    for state in (State.UNSCHEDULED, State.DONE):  # The test plays a service whose fold has fallen behind.
        number, (record,) = store.journal.outlined_through() + 1, store.records.managers()
        units = [new_unit(f"{'u' * 200}.{at}", manager, state=state, entry=number, order=at + 1) for at in range(3000)]
        record.counts, record.entry = {state: 3000}, number
        store.journal.append(m.Entry(number, "test", managers=[record], units=units), {})
        with Overview() as overview:
            assert overview.session(name)["units"] == {str(state): 3000} and overview.is_catching_up(name)
    assert "3,000 done" in cli("status", name).stdout
    assert cli.json("status", name)["units"] == {"Done": 3000}
    assert store.records.count_units() == 0
    with Overview() as overview:
        assert overview.count_units(name, "Done") == 3000 and not overview.is_catching_up(name)
    store.backend.close()
