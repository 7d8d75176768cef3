"""What a command is given, and what is recorded of it."""

import json
import os
import signal
import sys
from datetime import UTC
from pathlib import Path

import psutil
import pytest

from pilot import DONE, FAILED, DoesNotExist, UnitFailed, UnitManager
from tests.support import eventually, manager_with

ODD = ["", " two  spaces ", "'", '"', "'both\"", "$HOME", "`id`", "*", "a;b", "new\nline", "é ü 漢", "\\", "-n"]
NOT_UTF8 = os.fsdecode(b"caf\xe9")
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))"


def show(*arguments, **fields):
    return {"executable": sys.executable, "arguments": ["-ISc", SHOW, *arguments], **fields}


def test_odd_text_arrives_byte_for_byte(url, session, tmp_path):
    manager = manager_with(session, {"cores": 2, "sandbox": tmp_path / "sand box"})
    words = [*ODD, NOT_UTF8]
    variables = {"a.b": "$dot", "$c": "x.y"} | {f"V{n}": word for n, word in enumerate(words)}
    metadata = {"a.b": {"$set": ODD}, "$c": None, "": 1.5}
    shells = [{}, {"pre_exec": "true"}, {"post_exec": "true"}, {"pre_exec": "true", "post_exec": "true"}]
    manager.submit_units(show(*words, environment=variables, metadata=metadata, name=ODD[4], **s) for s in shells)
    assert manager.wait_units() == [DONE] * 4
    for unit in UnitManager.reconnect(manager.uid).get_units():
        arguments, environment, folder = json.loads(unit.stdout)
        assert arguments == words
        assert variables.items() <= environment.items()
        assert folder == unit.sandbox == unit.working_directory
        assert Path(folder).is_relative_to(tmp_path / "sand box")
        assert (unit.description.metadata, unit.description.environment, unit.name) == (metadata, variables, ODD[4])
        assert url not in environment.values()


def test_two_gigabytes_of_output_beside_short_units(manager, gate):
    assert manager.submit_units({"executable": "true"}).wait() == DONE
    agent = psutil.Process(manager.session.status()["pilots"][0]["agents"][0]["pid"])

    def peak_kib():
        return int(Path(f"/proc/{agent.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    before, size = peak_kib(), 2 << 30
    loud = manager.submit_units({"command": f"dd if=/dev/zero bs=1M count={size >> 20} status=none; printf end"})
    try:
        binary = manager.submit_units({"command": r"printf 'a\377\376b'"})
        short = manager.submit_units({"executable": "echo", "arguments": [n]} for n in range(100))
        assert set(manager.wait_units()) == {DONE}
        assert os.path.getsize(loud.output_path()) == size + 3
    finally:
        Path(loud.output_path() or gate.path).unlink(missing_ok=True)
    mark, tail = loud.stdout.split("\n")
    assert (mark, tail) == (f"[... {size + 3 - 65536} earlier bytes cut ...]", "\0" * 65533 + "end")
    assert peak_kib() - before < 20_000
    assert Path(binary.output_path()).read_bytes() == binary.output() == b"a\xff\xfeb"
    assert binary.stdout == "a\ufffd\ufffdb"
    assert [unit.stdout for unit in short] == [f"{n}\n" for n in range(100)]


def test_failures_are_recorded_with_a_plain_reason(manager, tmp_path):
    (plain := tmp_path / "plain").write_text("text")
    cases = [
        ({"command": "echo oops >&2; exit 3"}, 3, "oops", "exited with code 3: oops"),
        ({"executable": "no-such-program"}, 127, "no-such-program", "No such file"),
        ({"executable": "no-such-program", "pre_exec": "true"}, 127, "no-such-program", "not found"),
        ({"executable": plain}, 126, "plain", "chmod"),
        ({"command": "echo bye >&2; kill -SEGV $$", "pre_exec": "ulimit -c 0"}, -signal.SIGSEGV, "bye", "SIGSEGV"),
        ({"executable": "true", "cwd": tmp_path / "nowhere"}, None, "", "nowhere"),
    ]
    units = manager.submit_units(case[0] for case in cases)
    for unit, (_, code, stderr, reason) in zip(units, cases, strict=True):
        assert (unit.wait(), unit.exit_code) == (FAILED, code)
        assert stderr in unit.stderr
        assert reason in unit.reason
        assert unit.submission_time <= unit.start_time <= unit.stop_time
        assert unit.stop_time.tzinfo is UTC
        assert [(each.exit_code, each.reason) for each in unit.attempts] == [(code, unit.reason)]
        with pytest.raises(UnitFailed, match=reason):
            unit.result()


def test_pre_exec_and_post_exec(manager):
    cases = [
        ({"pre_exec": ["export A=1", "f() { echo f$A; }"], "command": "f", "post_exec": "echo p$A"}, 0, "f1\np1\n"),
        ({"pre_exec": ["export A=2"], "executable": "printenv", "arguments": "A"}, 0, "2\n"),
        ({"pre_exec": ["(exit 4)", "echo never"], "command": "echo never"}, 4, ""),
        ({"command": "echo ran", "post_exec": ["(exit 5)"]}, 5, "ran\n"),
        ({"command": "exit 6", "post_exec": ["echo after", "exit 0"]}, 6, "after\n"),
        ({"executable": "false", "post_exec": ["(exit 7)"]}, 1, ""),
        ({"pre_exec": "echo() { :; }", "executable": "echo", "arguments": "file", "post_exec": ":"}, 0, "file\n"),
    ]
    units = manager.submit_units(case[0] for case in cases)
    assert manager.wait_units(units) == [FAILED if code else DONE for _, code, _ in cases]
    assert [(unit.exit_code, unit.stdout) for unit in units] == [case[1:] for case in cases]
    assert "pre_exec failed: (exit 4)" in units[2].reason
    assert "post_exec failed: (exit 5)" in units[3].reason


def test_expand(monkeypatch, session):
    monkeypatch.setenv("BASE", "base")
    manager = manager_with(session)
    monkeypatch.setenv("BASE", "changed after the pilot was submitted")
    words = {"$OWN": "base/own *", "${BASE}x": "basex", '"a $BASE"': "a base", "'$BASE'": "$BASE", "$UNSET": ""}
    words |= {"$(id);*": "$(id);*", "it's": "it's", "$PILOT_ATTEMPT": "1"}
    fields = {"environment": {"OWN": "$BASE/own *"}, "expand": True}
    for unit in manager.submit_units([show(*words, **fields), show(*words, **fields, pre_exec="true")]):
        arguments, environment, _ = json.loads(unit.result())
        assert (arguments, environment["OWN"]) == (list(words.values()), "base/own *")
    assert json.loads(manager.submit_units(show("$LATE", pre_exec="LATE=1", expand=True)).result())[0] == ["1"]


def test_surroundings_of_a_command(manager, tmp_path, gate):
    (tmp_path / "in").write_text("from a file")
    wide, own, piped, silent, long, busy = manager.submit_units(
        [
            show(cores=2),
            show(cores=0.5, environment={"OMP_NUM_THREADS": 7}),
            {"command": "cat; echo e >&2", "cwd": tmp_path, "stdin": "in", "stdout": "logs/out", "stderr": "err"},
            {"executable": "cat"},
            {"executable": "seq", "arguments": [30000]},
            {"executable": sys.executable, "arguments": ["-c", "x = b'x' * (200 << 20); sum(range(10**6))"]},
        ]
    )
    assert set(manager.wait_units()) == {DONE}
    expected = {"PILOT_SESSION_ID": manager.session.uid, "PILOT_ID": wide.pilot_id, "PILOT_UNIT_ID": wide.uid}
    expected |= {"PILOT_ATTEMPT": "1", "CUDA_VISIBLE_DEVICES": "", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "2"}
    expected |= {f"{each}_NUM_THREADS": "2" for each in ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")}
    assert expected.items() <= json.loads(wide.stdout)[1].items()
    assert {"OMP_NUM_THREADS": "7", "MKL_NUM_THREADS": "1"}.items() <= json.loads(own.stdout)[1].items()
    assert (tmp_path / "logs/out").read_text() == piped.stdout == "from a file"
    assert (tmp_path / "err").read_text() == piped.stderr == "e\n"
    assert not os.path.exists(silent.sandbox)
    assert long.result().split() == [str(n + 1) for n in range(30000)]
    assert long.stdout.startswith("[...")
    assert busy.usage.cpu_time > 0
    assert busy.usage.peak_memory > 200 << 20

    running = manager.submit_units(gate.unit(pre_exec="echo so far"))
    eventually(lambda: running.stdout == "so far\n")
    with pytest.raises(TimeoutError, match=running.uid):
        running.result(timeout="10ms")


def test_cleanup_keeps_a_result_that_the_store_has_only_the_end_of(manager):
    long, short = manager.submit_units({"command": f"touch junk; seq {n}", "cleanup": True} for n in (30000, 3))
    assert long.result().split() == [str(n + 1) for n in range(30000)] and short.result() == "1\n2\n3\n"
    assert os.listdir(long.sandbox) == ["STDOUT"] and not os.path.exists(short.sandbox)


def test_a_long_output_is_never_taken_from_a_file_that_another_unit_has_overwritten(manager, tmp_path):
    shared = {"stdout": str(tmp_path / "log")}
    first, expected = manager.submit_units(shared | {"command": "seq 30000"}), [str(n + 1) for n in range(30000)]
    assert first.result().split() == expected
    manager.submit_units({"command": f"echo more >> {shared['stdout']}"}).result()
    assert first.output().decode().split() == expected
    for command in ("seq 2 40000", "echo short"):
        manager.submit_units(shared | {"command": command}).result()
        with pytest.raises(DoesNotExist, match="overwritten"):
            first.output()
