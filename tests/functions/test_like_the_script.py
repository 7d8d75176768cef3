"""A call gives what a plain call in the script would have given when it was submitted."""

import ast
import json
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pilot import BadParameter, Session, UnitManager, task
from pilot.client.submit.code import sources
from pilot.values import pickling
from tests.support import run_script

# `same(f, ...)` asserts that a unit gives what the plain call gives.
START = """
import os, pathlib, sys, pilot
session = pilot.Session()
manager = pilot.UnitManager(session)
def start(cores=1): manager.add_pilots(pilot.PilotManager(session).submit_pilots({"cores": cores}))
def submit(function, *args, **more): return manager.submit_units({"function": function, "args": args, **more})
def same(function, *args):
    found, plain = submit(function, *args).result(), function(*args)
    assert found == plain, (found, plain)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(source, *arguments, **files):
        for name, text in files.items():
            (path := tmp_path / f"{name.replace('__', '/', 1)}.py").parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return run_script(tmp_path, START + textwrap.dedent(source) + "session.close()\n", *arguments)

    return run


def test_a_queued_call_runs_the_code_as_it_was_and_a_retry_the_mended_code(url, run):
    physics = """
        import pathlib
        G = 9.81
        LOW, LIMIT = 0, 1
        def weight(mass):
            import units
            assert mass <= LIMIT, "too heavy"
            return G * mass * units.FACTOR, pathlib.Path(__file__).with_name("note.txt").read_text()
    """
    source = """
        import physics
        file = pathlib.Path("physics.py")
        pathlib.Path("note.txt").write_text("beside")
        physics.G = 10
        light, heavy, again = submit(physics.weight, 1), submit(physics.weight, 2), submit(physics.weight, 3, retries=1)
        file.write_text(file.read_text().replace("0, 1", "0, 5").replace("G * mass", "G * mass * 100"))
        pathlib.Path("units.py").write_text("FACTOR = 2")
        late = submit(physics.weight, 1)  # the script still has the old `physics`, and would import the new `units`
        start()
        assert (light.result(), late.result()) == ((10, "beside"), (20, "beside"))
        assert manager.wait_units([heavy, again]) == ["Failed", "Failed"] and len(again.attempts) == 2
        assert "assert mass <= LIMIT" in heavy.stderr
        assert manager.retry_units(heavy).result() == (4000, "beside")
    """
    run(
        source,
        physics=physics,
        units="FACTOR = 1",
    )


def test_a_file_that_was_edited_before_the_first_call_runs_as_it_was_imported(run):
    source = """
        import lib, rows
        pathlib.Path("lib.py").write_text(pathlib.Path("lib.py").read_text().replace("2", "7"))
        pathlib.Path("rows.py").write_text("def last(row): return row[-2]")  # The code's hash stays the same.
        start()
        same(lib.Model().cost)
        same(rows.last, "abc")
    """
    run(
        source,
        lib="RATE = 2\ndef twice(x=2): return 2 * x\nclass Model:\n    def cost(self): return twice() + RATE + 2",
        rows="def last(row): return row[-1]",
    )


def test_modules_are_found_as_in_the_script(run):
    source = """
        import importlib, importlib.util, shutil
        sys.path.append("helpers")
        import statistics, options, space.inner
        spec = importlib.util.spec_from_file_location("extra", "plugins/extra.py")
        extra = sys.modules["extra"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extra)
        calls = [lambda: statistics.mean([1, 3]), options.rate, extra.hello, space.inner.deep, lambda: sys.argv]
        calls.append(lambda: importlib.import_module("by" + "name").NAME)
        units = [submit(each) for each in calls]
        plain = [each() for each in calls]
        for each in ("plugins", "space"): shutil.rmtree(each)
        for each in ("options.py", "byname.py"): os.remove(each)
        start()
        assert [unit.result() for unit in units] == plain and plain[:3] == [2, 0.5, "loaded"]
    """
    options = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate", type=float, default=0.1)
        ARGS = parser.parse_args()
        def rate(): return ARGS.rate
    """
    run(
        source,
        *("--rate", 0.5),
        options=options,
        byname="NAME = 'computed'",
        helpers__statistics="def mean(values): return 'shadow'",
        plugins__extra="def hello(): return 'loaded'",
        space__inner="def deep():\n    from . import other\n    return other.X",
        space__other="X = 3",
    )


def test_the_scripts_definitions_are_under_main(url, run):
    source = """
        import dataclasses, enum, functools, multiprocessing, pickle
        RATE = 1
        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Model:
            x: int
            @functools.cached_property
            def double(self): return 2 * self.x
            def cost(self): return self.x * RATE
        class Node: pass
        NODES = [Node(), Node()]
        DEPTH = {node: depth for depth, node in enumerate(NODES)}
        @functools.lru_cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def build(x): return Model(x * RATE)
        def nested(method):
            with multiprocessing.get_context(method).Pool(2) as inner:
                return inner.map(build, [1, 2, 3])

        start()
        same(lambda: fib(10))
        same(fib, 11)
        same(lambda: DEPTH[NODES[1]])
        same(lambda: globals()["RA" + "TE"])
        same(lambda: pickle.loads(pickle.dumps((Model(1), Colour.RED, build)))[:2])
        same(lambda model: model.double, Model(4))
        made = submit(Model, 2)
        assert type(made.result()) is Model
        RATE = 10
        assert Model(2).cost() == 20  # reading the result has not changed the class
        same(Model(2).cost)
        assert submit(lambda model: model.cost(), made).result() == 20
        for method in ("fork", "spawn", "forkserver"):
            assert submit(nested, method).result() == [Model(10), Model(20), Model(30)]
        assert made.description.function is Model and submit(build, 1).description.function(2) == Model(20)
        assert submit(Model, 5, cache=True).result() == Model(5)  # in the second run it is the first run's result
    """
    run(source)
    run(source)


def test_workers_draw_different_numbers(run):
    source = """
        from random import gauss, random
        from numpy.random import normal
        import noisy
        start()
        for draw in (lambda: gauss(0, 1), lambda: random(), lambda: normal(), noisy.draw, noisy.SAMPLER.draw_other):
            assert len({submit(draw, isolate=True).result() for _ in range(2)}) == 2, draw
    """
    noisy = """
        import random, numpy
        RNG, OTHER = numpy.random.default_rng(), random.Random()
        def draw(): return RNG.random()
        class Sampler:
            def draw_other(self): return OTHER.random()
        SAMPLER = Sampler()
    """
    run(source, noisy=noisy)


def test_module_variables_follow_the_script_unless_they_describe_the_machine(run):
    source = """
        import warnings, lib
        start()
        pid, threads, mine = submit(lib.place, environment={"MINE": "unit"}).result()
        assert pid != os.getpid() and (threads, mine) == ("1", "unit")
        assert [submit(lib.count).result() for _ in range(3)] == [1, 2, 3]  # what calls change lasts
        lib.CALLS = 10
        assert submit(lib.count).result() == 11
        lib.LEVEL = "high"
        same(lambda: lib.LEVEL)
        lib.count = (lambda inner: __import__("functools").wraps(inner)(lambda: -inner()))(lib.count)
        assert submit(lambda: lib.count()).result() == -12
        with warnings.catch_warnings(record=True) as told:
            same(lambda: len(lib.HUGE))
        assert "lib.HUGE takes more than 16 MiB" in str(told[0].message)
    """
    lib = """
        import os
        def _pid(): return os.getpid()
        PID = _pid()
        CALLS = 0
        THREADS = os.environ.get("OMP_NUM_THREADS")
        MINE = os.environ.get("MINE")
        LEVEL = os.environ.get("LEVEL", "low")
        HUGE = bytes(17 << 20)
        def place(): return PID, THREADS, MINE
        def count():
            global CALLS
            CALLS += 1
            return CALLS
    """
    run(source, lib=lib)


def test_variables_travel_for_code_that_a_library_or_an_unsendable_object_holds(run):
    source = """
        import functools, typing, lib
        @functools.singledispatch
        def show(value): return "other"
        show.register(int, lambda value: "int")
        UserId = typing.NewType("UserId", int)
        start()
        same(lambda: (show(UserId(1)), show("")))
        lib.FACTOR, lib.OFFSET = 3, 5
        same(lambda: lib.scale(4))
        same(lambda: lib.COUNTER.shifted(4))
    """
    lib = """
        import functools, threading
        FACTOR = OFFSET = 1
        @functools.singledispatch
        def scale(value): return None
        @scale.register
        def _(value: int): return value * FACTOR
        class Counter:
            def __init__(self): self.lock = threading.Lock()
            def shifted(self, value): return value + OFFSET
        COUNTER = Counter()
    """
    run(source, lib=lib)


def test_a_computed_import_gets_the_scripts_variables_and_imports_nothing_else(run):
    source = """
        import importlib, config, plotting
        def read(name): return getattr(importlib.import_module(name), "RATE"), "plotting" in sys.modules
        start()
        for config.RATE in (5, 6):
            assert submit(read, "config").result() == (config.RATE, False)
        assert submit(read, "late").result() == (12, False)
    """
    run(source, config="RATE = 1", plotting="RATE = 2", late="from config import RATE\nRATE *= 2")


def test_settings_follow_the_script_and_its_environment_stays_out_of_the_store(run, pilot_home, monkeypatch):
    source = """
        import decimal, logging, multiprocessing, warnings, numpy
        look = lambda: [os.environ.get(name) for name in ("TOKEN", "GOING")]
        start()
        same(look)
        os.environ["TOKEN"] = "sec" + "ret-token"
        del os.environ["GOING"]
        assert submit(lambda: look() == ["sec" + look()[0][3:], None] and len(look()[0])).result() == 12
        del os.environ["TOKEN"]
        same(look)

        def talk(): logging.getLogger("sim").info("step done")
        assert (unit := submit(talk)).wait() and unit.stderr == ""
        logging.basicConfig(level=logging.INFO, format="%(name)s says %(message)s")
        assert (unit := submit(talk)).wait() and unit.stderr == "sim says step done\\n"
        logging.getLogger("sim").setLevel(logging.ERROR)
        assert (unit := submit(talk)).wait() and unit.stderr == ""

        warnings.simplefilter("error", UserWarning)
        numpy.seterr(divide="raise")
        for call, error in ((lambda: warnings.warn("odd"), "UserWarning"), (lambda: numpy.ones(1) / 0, "Floating")):
            assert (unit := submit(call)).wait() == "Failed" and error in unit.reason
        decimal.getcontext().prec = 5
        sys.setrecursionlimit(5000)
        same(lambda: (decimal.Decimal(1) / 3, sys.getrecursionlimit()))
        with multiprocessing.Manager() as shared:
            queue = shared.Queue()
            assert submit(queue.put, "progress").result() is None and queue.get() == "progress"
    """
    monkeypatch.setenv("GOING", "soon")
    run(source)
    assert not any(b"secret-token" in path.read_bytes() for path in pilot_home.glob("pilot.db*"))


def test_a_cache_in_a_module_is_emptied_when_a_variable_that_it_used_changes(run):
    model = """
        import functools, uuid
        WEIGHTS, RATE = [1, 1], 1
        def total(): return sum(WEIGHTS)
        STEPS = {"total": total}
        @functools.cache
        def table(n): return STEPS["total"]() * n
        class Fit:
            def __init__(self): self.rate = RATE
            @staticmethod
            @functools.lru_cache
            def default(): return Fit().rate
        @functools.cache
        def loaded(): return uuid.uuid4()
        def look(): return table(2), Fit.default(), loaded()
    """
    source = """
        import model
        start()
        first = submit(model.look).result()
        model.WEIGHTS[0] = 9
        second = submit(model.look, cache=True).result()
        model.RATE = 5
        third = submit(model.look).result()
        assert [first, second, third] == [(4, 1, first[2]), (20, 1, first[2]), (20, 5, first[2])], (second, third)
    """
    run(source, model=model)


@pytest.mark.parametrize(
    ("library", "change", "undo", "look"),
    [
        ("mpmath", "mp.dps = 40", "mp.prec = 53", "mpf(1).__truediv__(3).man"),
        ("sklearn", "set_config(assume_finite=True)", "set_config(assume_finite=False)", "get_config()"),
        ("torch", "set_default_dtype(torch.float64)", "set_default_dtype(torch.float32)", "ones(1).div(3).item()"),
    ],
    ids=["mpmath", "sklearn", "torch"],
)
def test_the_numerical_settings_of_a_library_travel_and_count_in_the_key(run, library, change, undo, look):
    pytest.importorskip(library)
    run(f"""
        import {library}
        start()
        def look(): return {library}.{look}
        before = submit(look, cache=True).result()
        {library}.{change}
        assert submit(look, cache=True).result() == look() != before
        {library}.{undo}
        assert submit(look).result() == look() == before
    """)


def test_a_patch_or_a_variable_that_the_script_has_removed_is_gone_from_the_worker(run):
    source = """
        from unittest import mock
        import lib
        start()
        with mock.patch.object(lib, "force", lambda: "patched"), mock.patch.object(lib.Child, "rate", 2):
            same(lib.report)
        same(lib.report)
        assert lib.report() == ("real", 1)
        def smallest(): return min(1, 2)
        min = max
        same(smallest)
        del min
        same(smallest)
    """
    lib = """
        class Base: rate = 1
        class Child(Base): pass
        def force(): return "real"
        def report(): return force(), Child.rate
    """
    run(source, lib=lib)


def test_variables_that_share_an_object_on_the_worker_follow_the_script_apart(run):
    source = """
        import lib
        start()
        lib.CURRENT = {"steps": 2}
        lib.PRESET = {"steps": 3}
        for call in (lib.current, lib.defaults, lib.current, lib.both):
            same(call)
    """
    lib = """
        CURRENT = DEFAULTS = {"steps": 1}
        PRESET = {"steps": 1}
        ALL = [PRESET]
        def current(): return CURRENT
        def defaults(): return DEFAULTS
        def both(): return ALL, PRESET
    """
    run(source, lib=lib)


def test_a_change_in_place_is_seen_by_the_next_call(run):
    source = """
        import lib
        start()
        same(lib.look)
        for change in ("TABLE['a'] = 1.0", "TABLE['b'] = TABLE.pop('a')", "ROW.append(2)", "GRID[-1, -1] = 5"):
            exec(change, vars(lib))
            same(lib.look)
    """
    lib = """
        import numpy
        TABLE, ROW, GRID = {"a": 1}, [1], numpy.zeros((300, 300), order="F")
        def look(): return repr((TABLE, ROW, GRID.sum()))
    """
    run(source, lib=lib)


def test_a_built_in_method_follows_the_object_that_it_is_bound_to(run):
    source = """
        import lib
        start()
        for rate in (1, 2, 3):
            lib.TABLE["rate"] = rate
            same(lib.look)
    """
    run(source, lib="TABLE = {}\nlookup = TABLE.get\ndef look(): return lookup('rate')")


def test_a_variable_is_not_taken_for_its_namesake_that_describes_the_machine(run):
    source = """
        import host, model, user
        start()
        model.resize(5)
        same(lambda: (host.SIZE > 0, model.size()))
        assert os.getpid() not in submit(user.look).result()
    """
    model = """
        SIZE = 1
        def resize(new):
            global SIZE
            SIZE = new
        def size(): return SIZE
    """
    user = """
        import host
        from host import SIZE, SIZE as RENAMED
        COPY = SIZE
        OTHER = host.SIZE
        def look(): return SIZE, RENAMED, COPY, OTHER
    """
    run(source, host="import os\nSIZE = os.getpid()", model=model, user=user)


def test_a_module_that_only_the_call_imports_sees_the_scripts_values(run):
    source = """
        import config
        def late():
            import outer
            return outer.rate()
        config.RATE = 5
        start()
        same(late)
    """
    run(
        source, config="RATE = 1", outer="from inner import rate", inner="import config\ndef rate(): return config.RATE"
    )


def test_sentinels_and_open_files_stay_themselves(run):
    source = """
        import warnings, lib
        SKIP = object()
        start()
        lib.STATE = lib.MISSING
        same(lib.is_missing, lib.MISSING)
        same(lambda value: value is SKIP, SKIP)
        same(lambda: (SKIP, lib.MISSING))
        same(lambda: lib.FILE.name)
        lib.OTHER = open(__file__)
        with warnings.catch_warnings(record=True) as told:
            submit(lambda: (lib.FILE.name, lib.OTHER))
        assert [str(each.message).split(" (")[0] for each in told] == ["lib.OTHER cannot be pickled"]
    """
    lib = """
        STATE = OTHER = None
        MISSING = object()
        FILE = open(__file__)
        def is_missing(given, default=MISSING): return given is MISSING, default is MISSING, STATE is MISSING
    """
    run(source, lib=lib)


def test_what_the_script_assigns_overrules_the_machine_and_survives_a_retry(run):
    source = """
        import random, lib
        from lib import OPTIONS
        start()
        lib.JOBS, lib.RNG, lib.Model.order, OPTIONS.rate = 77, random.Random(5), 2, 3
        vars(lib).update(BACKEND="cpu", SPEED=4)
        same(lib.look)
        assert (unit := submit(lib.broken)).wait() == "Failed"
        pathlib.Path("lib.py").write_text(pathlib.Path("lib.py").read_text().replace("int(0)", "int(1)"))
        assert manager.retry_units(unit).result() == (77, 2, 3)
    """
    lib = """
        import os, random, types
        JOBS = os.cpu_count()
        RNG = random.Random(1)
        BACKEND = "cuda"
        mps = 1
        SPEED = 3 * mps
        OPTIONS = types.SimpleNamespace(rate=1)
        DIVISOR = int(0)
        class Model: order = 1
        def look(): return JOBS, RNG.random(), BACKEND, SPEED
        def broken(): return JOBS // DIVISOR, Model.order, OPTIONS.rate
    """
    run(source, lib=lib)


def test_the_scripts_settings_overrule_those_that_a_module_makes_on_import(run):
    source = """
        import decimal, logging, warnings, lib, later
        os.environ["MODE"] = "script"
        lib.log.setLevel(logging.DEBUG)
        warnings.simplefilter("error")
        start()
        assert (unit := submit(lib.talk)).result() == ("script", "raised", 17 << 20), unit.result()
        assert unit.stderr.count("detail") == 1 and "detail" in pathlib.Path("lib.log").read_text()
        submit(lambda: setattr(decimal.getcontext(), "prec", 7)).result()
        assert submit(later.precision).result() == 7  # An import that changes nothing leaves what a call has set.
    """
    lib = """
        import logging, os, warnings
        warnings.warn("an old module")
        warnings.simplefilter("ignore")
        os.environ["MODE"] = "module"
        logging.basicConfig(level="INFO", handlers=[logging.FileHandler("lib.log"), logging.StreamHandler()])
        log = logging.getLogger("sim")
        log.setLevel(logging.WARNING)
        HUGE = bytes(17 << 20)
        def talk():
            log.debug("detail")
            try: warnings.warn("odd")
            except UserWarning: return os.environ["MODE"], "raised", len(HUGE)
    """
    run(source, lib=lib, later="import decimal\ndef precision(): return decimal.getcontext().prec")


def test_secrets_that_a_module_reads_from_the_environment_stay_out_of_the_store(run, pilot_home, monkeypatch):
    source = """
        import lib
        start()
        lib.CONFIG["tries"] = 3
        same(lib.digest)
        assert (unit := submit(lambda: lib.STORE)).result() is None and "secret $PILOT_DB_PASSWORD" in unit.stderr
    """
    lib = """
        import hashlib, os
        from os import environ
        TOKEN = os.environ["API_TOKEN"]
        STORE = os.environ.get("PILOT_DB_PASSWORD")
        CONFIG = {"header": f"Bearer {TOKEN}".encode(), "archive": environ["ARCHIVE"], "tries": 1}
        def digest(): return hashlib.sha256(repr((TOKEN, CONFIG, environ["OTHER"])).encode()).hexdigest()
    """
    monkeypatch.setenv("API_TOKEN", "hidden-1")
    monkeypatch.setenv("ARCHIVE", "ftp://me:hidden-2@localhost")
    monkeypatch.setenv("OTHER", "hidden-3")
    monkeypatch.setenv("PILOT_DB_PASSWORD", "hidden-4")
    run(source, lib=lib)
    stored = b"".join(path.read_bytes() for path in pilot_home.glob("pilot.db*"))
    assert b"Bearer" in stored and b"hidden-" not in stored


def test_an_exception_from_deep_recursion_arrives(manager):
    def descend(levels):
        return descend(levels - 1) if levels else 1 / 0

    with pytest.raises(ZeroDivisionError):
        task(descend).distribute_and_wait(800)
    with pytest.raises(RecursionError):
        task(descend).distribute_and_wait(-1)


def test_the_optimization_level_is_the_scripts(manager, tmp_path):
    (tmp_path / "lib.py").write_text("def checked():\n    assert False\n    return __debug__")
    source = f"""if True:
        import lib, pilot
        print(pilot.UnitManager.reconnect({manager.uid!r}).submit_units(dict(function=lib.checked)).result())
    """
    assert subprocess.check_output([sys.executable, "-O", "-c", source], cwd=tmp_path, text=True) == "False\n"


def test_a_call_leaves_no_alarm_and_no_unfinished_thread(url, manager, tmp_path):
    def leave_alarm():
        import signal

        signal.alarm(600)

    def time_to_alarm():
        import signal

        return os.getpid(), signal.alarm(0)

    def save_later(path):
        import threading

        threading.Timer(1.5, path.write_text, ["weights"]).start()

    def keep_a_pool():
        import concurrent.futures

        sys.pool = concurrent.futures.ThreadPoolExecutor()
        return sys.pool.submit(os.getpid).result()

    whole = {"cores": 2}
    pid = task(keep_a_pool, **whole).distribute().result(timeout=30)
    task(leave_alarm, **whole).distribute_and_wait()
    assert task(time_to_alarm, **whole).distribute_and_wait() == (pid, 0)
    task(save_later, isolate=True).distribute_and_wait(tmp_path / "saved")
    assert (tmp_path / "saved").read_text() == "weights"


class Slotted(Exception):
    __slots__ = ("step",)

    def __init__(self, step, *, detail):
        super().__init__(f"step {step}: {detail}")
        self.step, self.detail = step, detail


def _raise(error):
    raise error


FAILING = [
    lambda: b"caf\xe9 au lait".decode(),
    lambda: ast.literal_eval("[1,"),
    lambda: open("/no/such/file"),  # noqa: SIM115
    lambda: os.rename("/no/such", "/file"),
    lambda: json.loads("{"),
    lambda: __import__("no_such_module"),
    lambda: os.environ.nothing,
    lambda: next(iter(())),
    lambda: {}["key"],
    lambda: subprocess.run(["false"], check=True),
    lambda: _raise(ValueError("bad header in " + os.fsdecode(b"r\xe9sum\xe9.txt"))),
    lambda: _raise(Slotted(3, detail="diverged")),
    lambda: _raise(ExceptionGroup("several", [Slotted(1, detail="a"), KeyError(2)])),
    lambda: __import__("numpy").zeros(3).sum(axis=4),
]


def test_exceptions_keep_their_type_text_and_fields(url, manager):
    fields = ("args", "errno", "filename", "filename2", "lineno", "pos", "start", "name", "returncode", "step", "axis")

    def outcome(call):
        with pytest.raises(Exception) as caught:
            call()
        return type(caught.value), str(caught.value), [repr(getattr(caught.value, name, None)) for name in fields]

    units = manager.submit_units([{"function": each} for each in FAILING])
    assert [outcome(unit.result) for unit in units] == [outcome(each) for each in FAILING]

    def compiled():
        __import__("pydantic").TypeAdapter(int).validate_python("x")

    assert outcome(task(compiled).distribute_and_wait)[:2] == outcome(compiled)[:2]


def test_loading_a_class_again_changes_nothing():
    registered = []

    class Base:
        def __init_subclass__(cls):
            registered.append(cls)

    class Local(Base):
        limit = 1

    Base.__init_subclass__ = classmethod(lambda cls: None)
    data = pickling.dumps(Local())
    Local.limit = 2
    assert type(pickle.loads(data)) is Local and Local.limit == 2 and Base.__subclasses__() == registered == [Local]


def test_too_much_source_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sources, "MOST_SNAPSHOT_BYTES", 4 << 20)
    Path(tmp_path, "bulky.py").write_text("#" * (5 << 20))

    def uses_it():
        import bulky  # noqa: F401

    with Session() as session:
        manager = UnitManager(session)
        with pytest.raises(
            BadParameter, match=r"limit of 4 MiB.*'bulky'.*PILOT_INSTALLED=bulky.*Nothing was submitted"
        ):
            manager.submit_units({"function": uses_it})
        monkeypatch.setenv("PILOT_INSTALLED", "bulky")
        manager.submit_units({"function": uses_it}).cancel()
