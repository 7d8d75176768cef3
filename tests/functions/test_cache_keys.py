"""Calls that can give different answers have different keys, and equal calls have equal keys in every process."""

import os
import textwrap

from tests.support import run_script

PRELUDE = """
import argparse, collections, dataclasses, decimal, functools, importlib, os, random, sys, types
import numpy, pandas, pilot

session = pilot.Session()
manager = pilot.UnitManager(session)

def show(name, function, /, *args, **kwargs):
    unit = manager.submit_units({"function": function, "args": args, "kwargs": kwargs, "cache": True})
    print(name, unit._record.cache_key)

def same(*args, **kwargs):
    return args, kwargs
"""


def keys(folder, source, seed=1):
    source = PRELUDE + textwrap.dedent(source) + "\nsession.close()"
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
    for earlier in folder.glob("script_*.py"):  # `import_module` could mean any file beside the script
        earlier.unlink()
    return dict(line.rsplit(" ", 1) for line in run_script(folder, source, env=environment).splitlines())


VALUES = """
    class Tagged(set): pass
    class Bag: pass
    class Node:
        def __init__(self, rest): self.rest = rest

    def having(thing, **attributes):
        vars(thing).update(attributes)
        return thing

    def chain(end):
        return functools.reduce(lambda rest, _: Node(rest), range(150), end)

    def ring(size):
        nodes = [Node(None) for _ in range(size)]
        for node, following in zip(nodes, nodes[1:] + nodes[:1]):
            node.rest = following
        return nodes[0]

    def made(x): return x
    xy, yx, row = {"x": 1, "y": 2}, {"y": 2, "x": 1}, [0]
    grid, frame = numpy.zeros((2, 3)), pandas.DataFrame({"x": [1], "y": [2]})
    mappings = collections.OrderedDict, collections.Counter, collections.UserDict
    values = [
        1, 1.0, True, 0.0, -0.0, "1", b"1", [1], (1,), {1}, frozenset({1}), {1.0}, {1: 1}, {True: 1},
        {0, 8}, set([8, 0]), xy, yx, [xy, yx, xy], [xy, yx, yx], [row, row], [row, [0]], list(xy.items()),
        xy.keys(), yx.keys(),
        *(kind(each) for kind in mappings for each in (xy, yx)),
        *(kind(**each) for kind in (types.SimpleNamespace, argparse.Namespace) for each in (xy, yx)),
        having(Tagged("ab"), tag=1), having(Tagged("ab"), tag=2), chain(1), chain(2), ring(1), ring(2), ring(3),
        grid, grid.T, grid.astype("i8"), numpy.asfortranarray(grid), numpy.ma.array(grid, mask=True),
        frame, frame[["y", "x"]], frame.astype(float), frame.set_axis([5]), frame.rename_axis("row"),
        *(functools.update_wrapper(functools.partial(made, n), made) for n in (1, 2)),
        *(functools.partial(same, **each) for each in (xy, yx)),
        *(having(lambda: 0, factor=n) for n in (1, 2)),
        *(having(functools.cache(made), factor=n) for n in (1, 2)),
        *(having(pilot.task(made), factor=n) for n in (1, 2)),
        *(numpy.vectorize(made, otypes=kind) for kind in "id"),
        *(dataclasses.make_dataclass("Made", [("x", int, n)]) for n in (1, 2)),
        lambda *rest: rest, lambda **rest: rest, random.Random(1), random.Random(2), random.gauss, numpy.random.rand,
    ]
    for position, value in enumerate(values):
        show(position, same, value)

    def first(): pass
    def second(): pass
    for position, each in enumerate((xy, yx)):
        show(f"keywords {position}", same, **each)
        show(f"attributes {position}", lambda thing: list(vars(thing)), having(Bag(), **each))
        show(f"members {position}", lambda kind: list(kind.__dict__), type("Kind", (), each))
        show(f"global {position}", lambda: (each["x"], list(each)))
        show(f"name {position}", lambda function: function.__name__, (first, second)[position])
        os.environ["RATE"], sys.argv[1:] = str(position), [str(position)]
        show(f"environment {position}", lambda: os.environ["RATE"])
        show(f"named variable {position}", lambda name: os.getenv(name), "RATE")
        show(f"argv {position}", lambda: sys.argv[1])
        decimal.getcontext().prec = 5 + position
        show(f"precision {position}", same)
"""


def test_different_values_have_different_keys_in_every_process(tmp_path):
    found = keys(tmp_path, VALUES)
    assert [name for name, key in found.items() if list(found.values()).count(key) > 1] == []
    assert keys(tmp_path, VALUES, seed=2) == found


LIB = """
import functools, sqlite3, sys, os
import settings

def model(): return @edited
def by_globals(): return globals()["model"]()
def by_eval(): return eval("model()")
def by_modules(): return getattr(sys.modules[__name__], "model")()
def by_setting(): return globals()["settings"].RATE

class Base: pass
class Sub(Base):
    def run(self): return @edited
def by_subclass(): return Base.__subclasses__()[0]().run()

class Holder:
    @functools.cached_property
    def value(self): return model()
    @staticmethod
    @functools.cache
    def stacked(): return model()

@functools.singledispatch
def dispatched(x): pass
@dispatched.register
def _(x: int): return @edited

DATABASE = sqlite3.connect(":memory:", timeout=@edited)
def opaque(): return DATABASE
def untouched(): return settings.FIXED
"""

CODE = """
    import lib, machine, settings
    settings.RATE = @edited
    machine.THREADS = 2

    def helper(): return @edited
    class Parent: pass
    class Child(Parent):
        value = @edited

    def importing():
        import settings
        return settings.RATE

    for name in "by_globals by_eval by_modules by_subclass dispatched opaque untouched".split():
        show(name, getattr(lib, name))
    show("cached_property", lambda: lib.Holder().value)
    show("stacked wrappers", lambda: lib.Holder.stacked())
    show("getattr", lambda: getattr(settings, "RATE"))
    show("module's dict", lambda: settings.__dict__["RATE"])
    show("module as an argument", lambda module: module.RATE, settings)
    show("import in the call", importing)
    show("import_module", lambda: importlib.import_module("la" + "te").VALUE)
    show("script's globals", lambda: globals()["helper"]())
    show("script's eval", lambda: eval("settings.RATE"))
    show("script's subclass", lambda: Parent.__subclasses__()[0].value)
    show("computed by the worker", lambda: machine.THREADS)
"""


def test_an_edit_to_code_that_is_reached_indirectly_changes_the_key(tmp_path):
    def after(value, seed=1):
        (tmp_path / "lib.py").write_text(LIB.replace("@edited", value))
        (tmp_path / "settings.py").write_text("RATE = FIXED = 0")
        (tmp_path / "machine.py").write_text(f"import os\nTHREADS = os.cpu_count() * {value}")
        (tmp_path / "late.py").write_text(f"VALUE = {value}")
        return keys(tmp_path, CODE.replace("@edited", value), seed)

    first, edited = after("1"), after("22")
    assert [name for name in first if first[name] == edited[name]] == ["untouched"]
    assert after("1", seed=2) == first


def test_a_loaded_module_counts_by_the_source_that_it_was_loaded_from(tmp_path):
    source = """
        import lib
        def call(): return getattr(lib, "value")()
        show("before", call)
        open("lib.py", "w").write("def value(): return 22")
        show("edited", call)
        importlib.reload(lib)
        show("reloaded", call)
    """
    (tmp_path / "lib.py").write_text("def value(): return 1")
    first, second = keys(tmp_path, source), keys(tmp_path, source)
    assert first["before"] == first["edited"] != first["reloaded"] == second["before"]
