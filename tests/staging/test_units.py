"""Staging through real Sessions, on local pilots."""

import fcntl
import os
import signal
from pathlib import Path

import pytest

from pilot import (
    CANCELED,
    COPY,
    DONE,
    FAILED,
    LINK,
    MOVE,
    STAGING_INPUT,
    BadParameter,
    IncorrectState,
    Session,
    UnitManager,
)
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.client.submit.drafts import Template
from pilot.model.records import Attempt, Pilot, PilotSpec
from pilot.model.work import Work
from pilot.service.rules.events import Transfer
from pilot.service.runtime.transfers import carry_out
from tests.support import eventually, manager_with, run_script

from .trees import ODD_NAMES, make, tree


def test_transfers_in_and_out(here, url, manager):
    odd = {name: str(number) for number, name in enumerate(ODD_NAMES)}
    make(here, {"a": "1", "b": "2", "data/c": "3", **{f"odd/{name}": text for name, text in odd.items()}})
    unit, names, quiet = manager.submit_units(
        [
            {
                "command": "mkdir out; cat a two data/c >out/all; echo said",
                "input_staging": ["a", f"two < file://{here}/b", Path("data")],
                "output_staging": ["out > results/first", "STDOUT > results/log"],
            },
            {
                "executable": "true",
                "input_staging": [{"source": f"odd/{name}"} for name in odd],
                "output_staging": [{"source": name, "target": "back/"} for name in odd],
            },
            {"executable": "true", "output_staging": "STDERR > results/nothing"},
        ]
    )
    assert manager.wait_units(timeout=60) == [DONE] * 3, (unit.reason, names.reason, quiet.reason)
    assert tree(here / "results") == {"first/all": "123", "log": "said\n", "nothing": ""}
    assert tree(here / "back") == odd
    assert unit.state_history == [
        *("Scheduling", *["Unscheduled"] * ("Unscheduled" in unit.state_history)),
        *("PendingInputStaging", "StagingInput", "PendingExecution", "Allocating", "Executing"),
        *("PendingOutputStaging", "StagingOutput", "Done"),
    ]


def test_a_missing_file_fails_its_own_unit_and_is_named(here, manager):
    units = manager.submit_units(
        [
            {"command": f"touch '{here}/ran'", "input_staging": "absent.txt"},
            {"command": "true", "input_staging": {"source": "staging:///unshared", "action": LINK}},
            {"command": "echo worked", "output_staging": "unwritten.txt"},
            {"command": "true", "output_staging": {"source": "uncopied", "target": "staging:///", "action": COPY}},
            {"command": "touch partial; exit 3", "output_staging": "partial"},
            {"command": "true"},
        ]
    )
    child = manager.submit_units({"command": "true", "input_staging": units[4].file("partial")})
    assert manager.wait_units(timeout=60) == [*[FAILED] * 5, DONE, CANCELED]
    assert f"'{here}/absent.txt' does not exist" in units[0].reason
    assert "/staging/unshared' does not exist" in units[1].reason
    assert f"'{units[2].sandbox}/unwritten.txt' does not exist" in units[2].reason
    assert f"'{units[3].sandbox}/uncopied' does not exist" in units[3].reason
    assert (units[2].stdout, units[4].exit_code, os.listdir(here)) == ("worked\n", 3, [])
    assert units[4].uid in child.reason
    make(here, {"absent.txt": ""})
    assert manager.retry_units(units[0]).wait(timeout=60) == DONE


def test_the_shared_area_and_other_units_files(here, session):
    manager = manager_with(session, {"cores": 1}, {"cores": 1})
    first, second = manager.get_pilots()
    make(here, {"table": "T", "once": "O", "work/seed": "S"})
    first.stage_in(["table", {"source": "once", "target": "staging:///deep/once"}])
    maker = manager.submit_units(
        {
            "command": "test -L table && cat table once copy >made && cp made gone && [[ $PILOT_ATTEMPT == 2 ]]",
            "input_staging": [
                {"source": "staging:///table", "action": LINK},
                {"source": "staging:///deep/once", "action": MOVE},
                {"source": "work/seed", "target": "copy", "action": COPY},
            ],
            "output_staging": ["gone", {"source": "gone", "target": "staging:///kept", "action": MOVE}],
            "pilot": second,
            "retries": 1,
        }
    )
    elsewhere = manager.submit_units({"command": "cat seed table >grown", "cwd": "work", "input_staging": "table"})
    user = manager.submit_units(
        {
            "command": "cat made linked kept grown",
            "input_staging": [
                maker.file("made"),
                {"source": maker.file("made"), "target": "linked", "action": LINK},
                {"source": "staging:///kept", "action": COPY},
                elsewhere.file("grown"),
            ],
            "pilot": first,
        }
    )
    assert user.result(timeout=60) == "TOS" * 3 + "ST"
    assert tree(Path(first.sandbox) / "staging") == {"table": "T", "kept": "TOS"}
    assert (here / "gone").read_text() == "TOS"

    with pytest.raises(BadParameter, match="absent' does not exist"):
        first.stage_in(["table > again", "absent"])
    assert not Path(first.sandbox, "staging/again").exists()
    first.cancel()
    first.wait(timeout=60)
    with pytest.raises(IncorrectState, match="Canceled"):
        first.stage_in("table")


def test_functions_stage_files_too(here, manager):
    make(here, {"in": "abc"})
    shout = {"function": lambda: Path("out").write_text(Path("given").read_text().upper())}
    staged = manager.submit_units(shout | {"input_staging": "in > given", "output_staging": "out > result"})
    at_home = manager.submit_units({"function": lambda: Path("note").write_text("!")})
    reader = manager.submit_units(
        {"command": "cat out note", "input_staging": [staged.file("out"), at_home.file("note")]}
    )
    assert reader.result(timeout=60) == "ABC!"
    assert tree(here) == {"in": "abc", "result": "ABC", "note": "!"}


def test_cleanup_waits_for_the_transfers_and_a_pilots_for_its_end(here, session):
    manager = manager_with(session, {"cores": 2, "cleanup": True})
    own, plain, failed = manager.submit_units(
        [
            {"command": "echo 1 >a", "output_staging": "a", "cleanup": True},
            {"command": "echo 2 >b", "output_staging": "b"},
            {"command": "echo 3 >c", "output_staging": "typo", "cleanup": True},
        ]
    )
    assert manager.submit_units({"command": "cat b", "input_staging": plain.file("b")}).result(timeout=60) == "2\n"
    manager.wait_units(timeout=60)
    assert [os.path.exists(unit.sandbox) for unit in (own, plain, failed)] == [False, True, True]
    session.close()
    assert [os.path.exists(unit.sandbox) for unit in (own, plain, failed)] == [False, False, True]
    assert tree(here) == {"a": "1\n", "b": "2\n"}


def test_a_delivery_that_a_killed_service_did_not_record_still_counts(here, session, tmp_path):
    template = Template(ComputeUnitDescription.checked({"command": "x", "output_staging": "a", "cleanup": True}))
    unit = template.unit("unit", "manager", Work(template.settings), {})
    sandbox = make(tmp_path / "sandbox", {"a": "1"})
    transfer = Transfer(unit, False, Pilot("pilot", None, PilotSpec(), root=str(tmp_path)), str(sandbox), {})
    connection = session._connection

    def deliver(started):
        unit.attempts = (Attempt("pilot", started, started, ()),)
        return carry_out(transfer, connection.store, connection.address, connection.folder)

    assert (deliver(1.5), sandbox.exists(), deliver(1.5), tree(here)) == (None, False, None, {"a": "1"})
    assert "does not exist" in deliver(2.5)  # a later try that wrote nothing


def test_files_move_after_the_script_has_left_and_its_service_was_killed(here, name):
    make(here, {"in": "1"})
    script = """
        import os, sys
        from pilot import PilotManager, Session, UnitManager
        session = Session(name=sys.argv[1])
        manager = UnitManager(session)
        manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
        gate = manager.submit_units({"command": "until [ -e go ]; do sleep 0.05; done; echo 2 >late", "cwd": "."})
        files = {"input_staging": ["in", "late"], "output_staging": "out"}
        manager.submit_units({"command": "cat in late >out", "depends_on": gate, **files})
        gate.wait("Executing")
        print(session.status()["service"]["pid"], manager.uid)
    """
    pid, uid = run_script(here, script, name).split()
    os.kill(int(pid), signal.SIGKILL)
    (here / "go").touch()
    eventually((here / "out").exists)
    assert (here / "out").read_text() == "12\n"
    assert UnitManager.reconnect(uid).wait_units(timeout=60) == [DONE, DONE]


def test_slow_transfers_are_bounded_and_hold_up_nothing_else(here):
    """A lease makes every other process wait to open the file."""
    make(here, {"slow": "data"})
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with Session() as session, open(here / "slow", "r+") as held:
            manager = manager_with(session, {"cores": 1}, input_transfer_workers=2, scheduler="round_robin")
            manager.get_pilots()[0].wait("Active")
            try:
                fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except OSError:
                pytest.skip("This file system has no leases")
            slow = manager.submit_units([{"command": "cat slow", "input_staging": "slow"}] * 4)
            assert manager.submit_units({"command": "echo quick"}).result(timeout=30) == "quick\n"
            assert [unit.state for unit in slow] == [STAGING_INPUT] * 2 + ["PendingInputStaging"] * 2
            slow[0].cancel()
            assert slow[0].wait(timeout=10) == CANCELED
        assert [unit.stdout for unit in slow[1:]] == ["data"] * 3
    finally:
        signal.signal(signal.SIGIO, previous)
