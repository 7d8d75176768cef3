import functools
import os
import signal
import time
import uuid
from pathlib import Path

import pytest

import pilot
from pilot import COPY, LINK, MOVE, TRANSFER, IncorrectState, Input, Session, TaskSpace, shell, task
from pilot.client.connection.mirror import record_of
from tests.support import eventually, manager_with, run_script, start_script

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
        pilot.default_manager().counts()  # A unit that ends before its call is read counts as cached.
        if os.path.exists("resumed"):
            open("go", "w").close()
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
    (tmp_path / "resumed").touch()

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
    with pytest.warns(UserWarning, match="different arguments have cache="):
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


def ran(manager, **fields):
    unit = manager.submit_units({"cache": True, **fields})
    return unit.result(), unit.cached


@pytest.mark.parametrize(("source", "action"), [("in", COPY), ("in", LINK), ("in", MOVE), ("staging:///in", LINK)])
def test_inputs_on_the_pilots_side_count_by_their_contents(manager, tmp_path, monkeypatch, source, action):
    monkeypatch.chdir(tmp_path)
    for text, cached in (("one", False), ("one", True), ("other", False)):
        Path("in").write_text(text)
        manager.get_pilots()[0].stage_in("in")
        assert ran(manager, command="cat in", input_staging={"source": source, "action": action}) == (text, cached)


def test_an_input_that_is_not_there_yet_is_never_a_hit(session, tmp_path):
    for text in ("one", "other"):
        manager = session._unit_manager(session)
        unit = manager.submit_units({"command": "cat in", "input_staging": tmp_path / "in", "cache": True})
        (tmp_path / "in").write_text(text)
        manager.add_pilots(session._pilot_manager(session).submit_pilots({"cores": 1}))
        assert unit.result() == text
        (tmp_path / "in").unlink()


@pytest.mark.parametrize("action", [TRANSFER, COPY, LINK, MOVE])
def test_a_missing_output_is_a_miss(manager, tmp_path, monkeypatch, action):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    for source, target, made in (("f", "file", "file"), ("f", "folder", "folder/f"), ("d", "d", "d/f")):
        output = {"source": source, "target": target, "action": action}
        fields = {"command": "mkdir -p d; touch f d/f", "output_staging": output}
        assert [ran(manager, **fields)[1] for _ in "12"] == [False, True]
        Path(made).unlink()
        assert not ran(manager, **fields)[1] and Path(made).exists()


def test_a_hit_needs_the_sandbox_that_a_run_would_leave():
    for cleanup, cached in ((True, False), (False, False), (False, True)):
        with Session() as session:
            manager = manager_with(session, {"cores": 1, "cleanup": cleanup})
            unit = manager.submit_units({"command": "echo made >out", "cache": True})
            assert manager.submit_units({"command": "cat out", "input_staging": unit.file("out")}).result() == "made\n"
            assert unit.cached == cached
            assert ran(manager, command="touch out", cleanup=True)[1] != cleanup


def test_a_retry_is_keyed_by_what_it_runs(name):
    first, second = {"command": "echo $WORD; test $WORD"}, task(lambda text: text, cache=True)
    with Session(name=name, resume=True) as session:
        manager = manager_with(session)
        parent = manager.submit_units(first | {"cache": True})
        (child := second.distribute(parent)).wait()
        manager.retry_units(parent, pre_exec="WORD=changed").wait()
        assert manager.retry_units(child).result() == "changed\n"
        assert ran(manager, **first, pre_exec="WORD=changed") == ("changed\n", True)
        key = child._record.cache_key
        assert manager.retry_units(child, cores=2)._record.cache_key == key
    with Session(name=name, resume=True) as session:
        parent = manager_with(session).submit_units(first | {"cache": True})
        assert (parent.wait(), second.distribute(parent).wait()) == ("Failed", "Canceled")


@pytest.mark.parametrize("together", [True, False])
def test_a_retry_of_a_function_that_holds_a_retried_unit_is_not_taken_for_the_original(name, together):
    def submit(manager):
        held = manager.submit_units({"command": f"echo {name} $WORD", "cache": True})
        return held, task(lambda: held.result().split()[1:], cache=True).distribute()

    with Session(name=name) as session:
        held, holder = submit(manager := manager_with(session))
        assert holder.result() == []
        manager.retry_units([held, holder] if together else held, environment={"WORD": "changed"})
        if not together:
            manager.retry_units(holder)
        assert holder.result() == ["changed"]
    with Session(name=f"{name}-other") as session:
        assert submit(manager_with(session))[1].result() == []


def test_a_unit_that_an_unfinished_function_holds_is_not_retried_as_other_work(name):
    with Session(name=name) as session:
        manager = manager_with(session)
        (held := manager.submit_units({"command": f"echo {name} $WORD", "cache": True})).wait()
        gate = manager.submit_units({"command": "sleep 600", "cache": True})
        holder = task(lambda: held.result().split()[1:], cache=True).wait_for(gate).distribute()
        with pytest.raises(IncorrectState, match="holds that unit"):
            manager.retry_units(held, environment={"WORD": "changed"})
        manager.retry_units(held).wait()
        gate.cancel()
        assert holder.result() == []


@pytest.mark.parametrize("way", ["name", "put", "put in put"])
def test_a_unit_that_is_held_by_its_name_or_inside_a_stored_value_counts_as_held(manager, way):
    space = TaskSpace()

    @pilot.spawn(space[0], cache=True)
    def word():
        return os.environ.get("WORD", "first")

    (held := space[0].unit()).wait()
    stored = pilot.put([held])
    name, argument = space[0], {"name": None, "put": stored, "put in put": pilot.put([stored])}[way]

    def read_stored(found):
        while not isinstance(found, str):
            found = found[0] if isinstance(found, list) else found.result()
        return found

    holder = task(read_stored if argument else lambda _: name.result(), cache=True)
    gate = manager.submit_units({"command": "sleep 600"})
    waiting = holder.wait_for(gate).distribute(argument)
    before = holder.distribute(argument)
    assert before.result() == "first"
    with pytest.raises(IncorrectState, match="holds that unit"):
        manager.retry_units(held, environment={"WORD": "changed"})
    gate.cancel()
    assert waiting.result() == "first"
    manager.retry_units(held, environment={"WORD": "changed"}).wait()
    assert holder.distribute(argument).result() == "changed"
    key = record_of(before).cache_key
    assert manager.retry_units(before).result() == "changed" and record_of(before).cache_key != key


def test_a_held_unit_without_cache_is_not_retried_as_other_work(manager):
    (held := manager.submit_units({"command": "echo $WORD"})).wait()
    gate = manager.submit_units({"command": "sleep 600"})
    task(lambda: held.result(), cache=True).wait_for(gate).distribute()
    with pytest.raises(IncorrectState, match="holds that unit"):
        manager.retry_units(held, environment={"WORD": "changed"})
    assert manager.retry_units(held).result() == "\n"


def test_a_call_that_reads_what_its_key_does_not_cover_is_never_reused(manager, tmp_path):
    def first_of(units):
        return units[0].result()

    first, spaces = task(first_of, cache=True), [TaskSpace(), TaskSpace()]
    for number, space in enumerate(spaces):
        pilot.spawn(space[0])(lambda number=number: number)
    assert [unit.result() for unit in first.map(spaces)] == [0, 1]

    word = task(lambda: os.environ.get("WORD", "first"), cache=True)
    parent = task(lambda: [word.distribute()], cache=True).distribute()
    assert first.distribute(parent).result() == "first"
    manager.retry_units(parent.result()[0], environment={"WORD": "changed"}).wait()
    assert first.distribute(parent).result() == "changed"

    read = task(lambda path: Path(path).read_text())
    middle = task(lambda path: read.distribute(Input(path)).result())
    outer = task(lambda path: middle.distribute(str(path)).result(), cache=True)
    for text in ("old", "new"):
        (path := tmp_path / "text").write_text(text)
        assert outer.distribute(str(path)).result() == text

    # The same calls are reused if their keys cover all that they read.
    own_child = task(lambda: word.distribute().result(), cache=True)
    held = pilot.put(parent.result())
    for submit in (lambda: outer.distribute(Input(path)), own_child.distribute, lambda: first.distribute(held)):
        result = submit().result()
        again = submit()
        assert (again.result(), again.cached) == (result, True)


UNSEEN = """
    import pickle, sys, pilot, library
    LIMIT = int(sys.argv[1])

    def in_script():
        return len(library.table().query("y > @LIMIT"))

    def unpickled(data):
        return pickle.loads(data).predict()

    with pilot.start(cores=1):
        calls = [(in_script,), (library.count,), (library.shown,), (library.patched,), (library.by_accessor,)]
        calls += [(unpickled, pickle.dumps(library.Model())), (library.unrelated,)]
        units = [pilot.task(function, cache=True).distribute(*arguments) for function, *arguments in calls]
        assert [unit.result() for unit in units] == [function(*arguments) for function, *arguments in calls]
        print(*(int(unit.cached) for unit in units))
"""
LIBRARY = """
import pandas as pd
CUT = {0}
DIGITS = {1}
pd.set_option("display.precision", DIGITS)
def table(): return pd.DataFrame({{"y": [1.23456, 5, 9]}})
def count(): return len(table().query("y > @CUT"))
def shown(): return table().to_string()
def total(frame): return int(frame.y.sum()) + {2}
pd.DataFrame.total = total
def patched(): return table().total()
@pd.api.extensions.register_dataframe_accessor("mine")
class Mine:
    def __init__(self, frame): self.extra = {3}
def by_accessor(): return table().mine.extra
class Model:
    def predict(self): return {4}
def unrelated(): return 1
"""


def test_code_that_only_text_a_pickle_or_a_library_leads_to_counts(tmp_path):
    def run(limit, *values):
        (tmp_path / "library.py").write_text(LIBRARY.format(*values))
        return run_script(tmp_path, UNSEEN, limit, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})

    assert run(4, 4, 2, 100, 100, 100) == "0 0 0 0 0 0 0\n"
    assert run(4, 4, 2, 100, 100, 100) == "1 1 1 1 1 1 1\n"
    assert run(6, 6, 2, 100, 100, 200) == "0 0 1 1 1 0 1\n"
    for values in ((4, 100, 100), (4, 200, 100), (4, 200, 200)):
        assert run(6, 6, *values, 200) == "0 0 0 0 0 0 0\n"


def test_an_input_inside_a_wrapped_function_is_declared(manager, tmp_path):
    source = Input(tmp_path / "source")

    def read(prefix, path=source):
        return prefix + path.read_text()

    def positional(prefix="<", path=source, /):
        return prefix + path.read_text()

    class Reader:
        def __call__(self, path=source):
            return "<" + path.read_text()

    forms = {
        "decorated": functools.wraps(read)(lambda: read("<")),
        "partial": functools.partial(read, "<"),
        "bound": functools.partial(lambda path: "<" + path.read_text(), source),
        "positional": positional,
        "object": Reader(),
    }
    for text in ("one", "two"):
        source.write_text(text)
        units = {form: task(function, cache=True).distribute() for form, function in forms.items()}
        assert {form: unit.result() for form, unit in units.items()} == dict.fromkeys(forms, f"<{text}")


def test_an_input_that_is_a_default_is_declared_unless_the_call_replaces_it(manager, tmp_path):
    first, second = Input(tmp_path / "first"), Input(tmp_path / "second")

    @task(cache=True)
    def read(path=first, *, more=second):
        return path.read_text() + more.read_text()

    second.write_text("!")
    assert read.distribute(second).result() == read.distribute(path=second).result() == "!!"
    for text in ("one", "two"):
        first.write_text(text)
        assert read.distribute().result() == f"{text}!"
    second.write_text("?")
    assert read.distribute().result() == "two?"


MENDING = """
    import pathlib, sys, pilot, model

    @pilot.task(cache=True)
    def doubled(x):
        return 2 * x

    with pilot.Session(name=sys.argv[1], resume=True) as session:
        parent = pilot.task(model.value, cache=True).distribute(sys.argv[2])
        (child := doubled.distribute(parent)).wait()
        if sys.argv[3:]:
            pathlib.Path("model.py").write_text("def value(salt): return 21")
            manager = session.get_unit_managers()[0]
            manager.retry_units([parent, child])[1].wait()
        print(child.result())
"""


def test_a_retry_with_mended_code_is_never_taken_for_the_original(url, name, tmp_path, monkeypatch):
    def run(*arguments):
        (tmp_path / "model.py").write_text("def value(salt): return 1")
        return run_script(tmp_path, MENDING, *arguments)

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert run(name, name, "mend") == "42\n"
    assert run(f"{name}-other", name) == run(name, name) == "2\n"


def test_a_resumed_script_does_not_take_an_unfinished_retry_for_its_own_unit(name):
    fields = {"command": "echo $WORD", "cache": True}
    manager = manager_with(session := Session(name=name, resume=True))
    (first := manager.submit_units(fields)).wait()
    manager.retry_units(first, pre_exec="sleep 600; WORD=changed")
    session.detach()
    session = Session(name=name, resume=True)
    again = session._unit_manager(session).submit_units(fields)
    assert again.uid != first.uid and again._record.manager == manager.uid
    session.close()


def test_code_that_a_released_pilot_would_import_from_disk_is_not_stored(tmp_path, monkeypatch):
    source = """
        import pathlib, sys, pilot, model
        from pilot.client.connection.peers import Peers

        if sys.argv[1] == "released":
            Peers.support = lambda *_: False
        with pilot.Session() as session:
            manager = pilot.UnitManager(session)
            units = manager.submit_units([{"function": each, "cache": True} for each in (model.value, lambda: 0)])
            pathlib.Path("model.py").write_text("def value(): return 22")
            manager.add_pilots(pilot.PilotManager(session).submit_pilots({"cores": 1}))
            print(units[0].result(), *(unit.wait() and unit.cached for unit in units))
    """

    def run(pilots):
        (tmp_path / "model.py").write_text("def value(): return 1")
        return run_script(tmp_path, source, pilots).strip()

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert [run("released"), run("present"), run("released")] == ["22 False False", "1 False True", "1 True True"]


KEYS = """
    import dataclasses, enum, functools, numpy, beside, pilot
    from pilot.client.submit.cache.fingerprint import fingerprint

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

    def importing_what_imports():
        from package import front
        return front.VALUE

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
        "imported in turn": importing_what_imports,
        "handed on": lambda: getattr(beside, "outer")(),
        "untouched": (lambda x: x in {"a", "b", "c"}, Colour.RED, numpy.sum, beside.same, {"x", "y"}),
    }
    for name, case in cases.items():
        print(name, fingerprint(case, str).hex())
"""


def test_keys_follow_the_code_and_nothing_else(tmp_path):
    def keys(value, seed):
        module = f"import threading\nL = threading.Lock()\ndef inner(): return {value}\n"
        (tmp_path / "beside.py").write_text(module + "def outer(): return L, inner()\ndef same(): pass\n")
        (tmp_path / "late.py").write_text(f"VALUE = {value}")
        (tmp_path / "package").mkdir(exist_ok=True)
        (tmp_path / "package/front.py").write_text("from .back import VALUE")
        (tmp_path / "package/back.py").write_text("from . import front\nfrom late import VALUE")
        source = "\n" * seed + KEYS
        for name in ("method", "memoized", "recursive", "constant", "closure", "partial", "array"):
            source = source.replace(f"@{name}", str(value))
        output = run_script(tmp_path, source, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        return dict(line.rsplit(" ", 1) for line in output.splitlines())

    first, edited = keys(1, seed=1), keys(22, seed=1)
    assert keys(1, seed=2) == first
    assert [name for name in first if first[name] == edited[name]] == ["untouched"]
