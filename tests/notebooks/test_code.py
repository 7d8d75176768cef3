"""A call runs the notebook's code as it is now, in a real kernel."""

import os
import textwrap
import time
from importlib.util import find_spec

import pytest

START = "import pilot\nmanager = pilot.start(cores=2)\n"
MODULE = """
import pilot

SCALE = {scale}

class Model:
    bias = {bias}

    def predict(self, x):
        return x + self.bias + {offset}

def helper(x):
    return x * SCALE + {term}

def compute(x):
    return {body}

@pilot.task(cache=True)
def decorated(x):
    return compute(x) + {extra}
{more}
"""
EDITS = [
    {"term": 20},
    {"offset": 300},
    {"extra": 4000},
    {"scale": 7},
    {"bias": 50_000},
    {"more": "\ndef added(x):\n    return x * 600_000\n", "body": "helper(x) + Model().predict(x) + added(x)"},
    {"more": "\ndef added(x):\n    return x * 700_000\n"},
]


def save(path, text):
    """Write a file with a later time than it had, in whole seconds, as Python's bytecode cache needs."""
    earlier = path.stat().st_mtime if path.exists() else time.time()
    path.write_text(textwrap.dedent(text))
    os.utime(path, (earlier + 2, earlier + 2))


# With "--full" IPython runs the whole module again. Otherwise it patches the edited functions where it can.
@pytest.mark.parametrize("strategy", ["", "--full"])
def test_autoreload_runs_the_new_code_and_caches_it_under_its_own_key(url, kernel, tmp_path, strategy):
    first = {"scale": 2, "bias": 0, "offset": 0, "term": 0, "extra": 0, "more": ""}
    first["body"] = "helper(x) + Model().predict(x)"
    save(path := tmp_path / "science.py", MODULE.format(**first))
    kernel.run(f"%load_ext autoreload\n%autoreload 2 {strategy}\n{START}")
    kernel.run("""
        import science
        from science import Model, compute, decorated
        model = Model()
        wrapped = pilot.task(compute, cache=True)

        @pilot.task(cache=True)
        def own(x, model):
            return science.helper(x) + model.predict(x)

        def check():
            plain = [compute(3), decorated(3), science.decorated(4), own(3, model)]
            units = [wrapped.distribute(3), decorated.distribute(3), science.decorated.distribute(4)]
            units.append(own.distribute(3, model))
            return plain, [unit.result() for unit in units], [unit.cached for unit in units]
    """)
    version, seen = first, []
    for edit in [{}, *EDITS]:
        save(path, MODULE.format(**(version := version | edit)))
        plain, results, cached = kernel.value("check()")
        assert results == plain, edit
        assert plain not in seen, f"IPython did not reload {edit}"
        assert not cached[1], edit
        seen.append(plain)
    assert kernel.value("check()") == (seen[-1], seen[-1], [True] * 4)
    save(path, MODULE.format(**first))
    assert kernel.value("check()") == (seen[0], seen[0], [True] * 4)


def test_without_autoreload_a_call_runs_the_code_that_the_notebook_has(kernel, tmp_path):
    save(path := tmp_path / "science.py", "def f():\n    return 1\n")
    assert kernel.value(START + "import science\npilot.task(science.f).distribute_and_wait()") == 1
    save(path, "def f():\n    return 2\n")
    assert kernel.value("science.f(), pilot.task(science.f).distribute_and_wait()") == (1, 1)
    assert kernel.value("import importlib\npilot.task(importlib.reload(science).f).distribute_and_wait()") == 2


def test_a_later_cell_redefines_a_function_a_class_and_a_variable(kernel):
    kernel.run(START)
    definitions = """
        from dataclasses import dataclass
        RATE = {0}

        @dataclass
        class Point:
            x: int

            def size(self):
                return self.x * {1}

        def helper():
            return {2}
    """
    kernel.run(definitions.format(1, 1, 0))
    kernel.run("""
        old = Point(5)

        @pilot.task(cache=True)
        def measure(point):
            return point.size() * RATE + helper() + Point(1).size(), Point(2)

        def check(point):
            number, made = measure.distribute_and_wait(point)
            return number, measure(point)[0], type(made) is Point
    """)
    for numbers, expected in [((1, 1, 0), 6), ((2, 1, 0), 11), ((2, 3, 0), 33), ((2, 3, 100), 133), ((1, 1, 0), 6)]:
        kernel.run(definitions.format(*numbers))
        assert kernel.value("check(Point(5))") == (expected, expected, True), numbers
        number, plain, same_class = kernel.value("check(old)")
        assert (number, same_class) == (plain, True), numbers


def test_a_cached_object_keeps_its_class_if_the_new_one_differs(kernel):
    kernel.run(START + "class Rate:\n    value = 1\nmake = pilot.task(lambda: Rate(), cache=True)")
    kernel.run("make.distribute().wait()\nunit = make.distribute()")
    assert kernel.value("unit.result().value, unit.cached") == (1, True)
    assert kernel.value("class Rate:\n    value = 2\nunit.result().value, make.distribute_and_wait().value") == (1, 2)


def test_the_environment_and_logging_change_between_cells(kernel):
    kernel.run(
        "import logging, os, pilot\nmanager = pilot.start(cores=1, echo=True)\n"
        "@pilot.task\ndef look():\n    logging.getLogger('mine').info('looking')\n    return os.environ.get('MODE')"
    )
    cell = kernel.run("[look.distribute_and_wait()]")
    assert (cell.value, cell.stderr) == ("[None]", "")
    kernel.run("os.environ['MODE'] = 'fast'\nlogging.basicConfig(level=logging.INFO, format='%(name)s: %(message)s')")
    cell = kernel.run("look.distribute_and_wait()")
    assert (cell.value, cell.stderr) == ("'fast'", "mine: looking\n")
    assert kernel.value("%env MODE=slow\nlook.distribute_and_wait()") == "slow"
    cell = kernel.run("del os.environ['MODE']\nlogging.root.setLevel('ERROR')\n[look.distribute_and_wait()]")
    assert (cell.value, cell.stderr) == ("[None]", "")


def test_variables_that_magics_set(kernel, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("inside")
    kernel.run(START + "%cd data\nfiles = !ls\nhere = %pwd\n%time quick = 6 * 7")
    kernel.run("%%capture caught\nprint('said')")
    kernel.run("%%time\ndef timed():\n    return quick")
    kernel.run("100")
    source = """
        last = _
        @pilot.task(cache=True)
        def use():
            return [open(name).read() for name in files], files.s, here, timed(), last, caught.stdout
        use.distribute_and_wait()
    """
    assert kernel.value(source) == (["inside"], "a.txt", str(tmp_path / "data"), 42, 100, "said\n")


def test_a_function_that_takes_a_variable_by_a_computed_name(kernel):
    kernel.run(START + "a = 1\n@pilot.task(cache=True)\ndef get(name):\n    return globals()[name]")
    assert kernel.value("get.distribute_and_wait('a')") == 1
    assert kernel.value("a = 2\nget.distribute_and_wait('a')") == 2


def test_a_magic_inside_a_function_is_refused_with_the_remedy(kernel):
    kernel.run(START + "@pilot.task\ndef listing():\n    found = !ls\n    return found")
    error = kernel.finish(kernel.begin("listing.distribute_and_wait()")).error
    assert error.startswith("BadCall: listing") and "subprocess" in error, error


def test_a_traceback_shows_the_lines_of_the_cell(kernel):
    kernel.run(START + "@pilot.task\ndef fail():\n    return 1 / 0  # the culprit")
    assert "the culprit" in kernel.finish(kernel.begin("fail.distribute_and_wait()")).traceback


def test_top_level_await(kernel):
    source = """
        import asyncio, pilot
        manager = pilot.start(cores=2)

        @pilot.task
        async def double(x):
            await asyncio.sleep(0)
            return 2 * x

        await double.distribute(1), await asyncio.gather(*double.map([2, 3])), double.distribute_and_wait(4)
    """
    assert kernel.value(source) == (2, [4, 6], 8)


def test_a_spawned_pool_over_a_class_of_the_notebook(kernel):
    kernel.run(START + "FACTOR = 3\nclass Rows:\n    def __getitem__(self, index):\n        return index * FACTOR")
    source = """
        import multiprocessing

        @pilot.task
        def load(rows):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(rows.__getitem__, range(3))

        load.distribute_and_wait(Rows())
    """
    assert kernel.value(source) == [0, 3, 6]


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
def test_a_data_loader_with_spawn_over_a_class_of_the_notebook(kernel):
    source = """
        import pilot, torch
        manager = pilot.start(cores=2)

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.tensor(index * index)

        def collate(rows):
            return torch.stack(rows) + 1

        @pilot.task
        def train():
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
            return [batch.tolist() for batch in torch.utils.data.DataLoader(Squares(), 2, **options)]

        train.distribute_and_wait()
    """
    assert kernel.value(source) == [[1, 2], [5, 10]]
