import os
import signal
import time
import uuid
from pathlib import Path

from pilot import Session, shell, task
from tests.support import eventually, run_script, start_script

SWEEP = """
    import os, sys, time, pilot

    def helper(x):
        return x * FACTOR

    @pilot.task(cache=True)
    def point(x, labels):
        while x >= 10 and not os.path.exists("go"):
            time.sleep(0.01)
        with open("runs", "a") as runs:
            print(x, file=runs)
        return helper(x)

    with pilot.Session(name=sys.argv[1], resume=True):
        units = point.map(range(20), labels={"a", "b", "c", sys.argv[1]})
        print(sum(unit.result() for unit in units), sum(unit.cached for unit in units))
"""


def test_a_killed_sweep_runs_only_what_is_missing(url, name, tmp_path):
    runs = tmp_path / "runs"
    runs.touch()
    with start_script(tmp_path, SWEEP.replace("FACTOR", "2"), name) as script:
        try:
            eventually(lambda: len(runs.read_text().split()) == 10)
            session = Session(uid=name)
            eventually(lambda: session.status()["units"].get("Done") == 10)
        finally:
            script.kill()
    (pilot,) = session.get_unit_managers()[0].get_pilots()
    os.kill(pilot.resource_detail["nodes"][0]["pid"], signal.SIGKILL)
    pilot.wait()
    session.detach()
    (tmp_path / "go").touch()

    assert run_script(tmp_path, "\n    # The lines have moved." + SWEEP.replace("FACTOR", "2"), name) == "380 10\n"
    assert sorted(map(int, runs.read_text().split())) == list(range(20))
    with Session(uid=name) as session:
        assert session.status()["units"] == {"Done": 20}

    assert run_script(tmp_path, SWEEP.replace("FACTOR", "3"), name) == "570 0\n"
    assert len(runs.read_text().split()) == 40


def test_what_counts_as_the_same_work(url, manager, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    salt = uuid.uuid4().hex  # the store may be shared

    @task(cache=True)
    def draw(*args):
        time.sleep(0.05)
        return salt, os.urandom(5000)

    first, twin = draw.distribute(1), draw.distribute(1)
    assert first.result() == twin.result() and (first.cached, twin.cached) == (False, True)
    assert draw.with_options(cores=2).distribute_and_wait(1) == first.result()
    assert draw.with_options(environment={"A": 1}).distribute_and_wait(1) != first.result()
    assert draw.distribute_and_wait(1.0) != first.result()
    assert draw.distribute_and_wait(first) == draw.distribute_and_wait(twin)
    plain = draw.with_options(cache=False)
    assert draw.distribute_and_wait(plain.distribute()) != draw.distribute_and_wait(plain.distribute())
    named = draw.with_options(cache=salt)
    assert named.distribute_and_wait(1) == named.distribute_and_wait(2) != first.result()

    failing = task(lambda: (salt, Path("needed").read_text()), cache=True)
    assert failing.distribute().wait() == "Failed"
    Path("needed").write_text("now")
    assert failing.distribute_and_wait() == (salt, "now")

    copy = shell.with_options(cache=True, input_staging="in", output_staging="out")

    def copied():
        unit = copy.distribute(f"cp in out # {salt}")
        unit.result()
        return unit.cached, Path("out").read_text()

    Path("in").write_text("one")
    assert [copied(), copied()] == [(False, "one"), (True, "one")]
    Path("out").unlink()
    assert copied() == (False, "one")
    Path("in").write_text("other")
    assert copied() == (False, "other")

    expected = first.result()
    manager.session.close()
    with Session() as later:
        later._unit_manager(later)  # without a pilot
        again = draw.distribute(1)
        again.wait()
        Session(uid=manager.session.uid).close(cleanup=True)
        assert again.cached and again.result() == expected


KEYS = """
    import dataclasses, enum, functools, numpy, beside, pilot
    from pilot.client.fingerprint import fingerprint

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: frozenset
        def norm(self): return @method

    @functools.cache
    def memoized(): return @memoized

    @pilot.task
    def recursive(n): return recursive(n - 1) + @recursive

    def closing(value):
        return lambda: value

    def importing():
        import late
        return late.VALUE

    CONSTANT = @constant
    cases = {
        "method": Point(frozenset("abcdef")),
        "memoized": lambda: memoized(),
        "recursive": recursive,
        "constant": lambda: [CONSTANT for _ in "ab"],
        "closure": closing(@closure),
        "partial": functools.partial(pow, @partial),
        "array": numpy.arange(@array),
        "module": lambda: beside.outer(),
        "imported": importing,
        "untouched": (lambda x: x in {"a", "b", "c"}, Colour.RED, numpy.sum, beside.same, dict.fromkeys({"x", "y"})),
    }
    for name, case in cases.items():
        print(name, fingerprint(case, str).hex())
"""


def test_keys_follow_the_code_and_nothing_else(tmp_path):
    def keys(value, seed):
        module = f"import threading\nL = threading.Lock()\ndef inner(): return {value}\n"
        (tmp_path / "beside.py").write_text(module + "def outer(): return L, inner()\ndef same(): pass\n")
        (tmp_path / "late.py").write_text(f"VALUE = {value}")
        source = "\n" * seed + KEYS
        for name in ("method", "memoized", "recursive", "constant", "closure", "partial", "array"):
            source = source.replace(f"@{name}", str(value))
        output = run_script(tmp_path, source, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        return dict(line.split() for line in output.splitlines())

    first, edited = keys(1, seed=1), keys(22, seed=1)
    assert keys(1, seed=2) == first
    assert [name for name in first if first[name] == edited[name]] == ["untouched"]
