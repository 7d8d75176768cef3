"""`inputs`, `outputs`, `Input` and `Output`."""

import functools
import os
from pathlib import Path

import pytest

from pilot import BadParameter, Executor, Input, Output, Session, shell, spawn, task
from tests.support import eventually, manager_with, run_script

pytestmark = pytest.mark.usefixtures("here")
GATE = "until [ -e go ]; do sleep 0.02; done"

PIPELINE = """
    import os, sys, pilot
    from pilot import Input, Output

    def note(step, path):
        with open("runs", "a") as runs:
            print(f"{step}:{path.stem}", file=runs)

    @pilot.task(cache=True)
    def clean(source, target):
        note("clean", target)
        with open("noise") as noise:
            target.write_text(source.read_text().strip() + noise.read())

    @pilot.task(cache=True)
    def score(source, target):
        note("score", target)
        target.write_text(f"{source.read_text()} STEP")
        return target.read_text()

    @pilot.task(cache=True)
    def report(text, target):
        note("report", target)
        target.write_text(f"<{text}>")

    with pilot.Session(name=sys.argv[1], resume=True) as session:
        for n in range(50):
            clean.distribute(Input(f"raw/{n}"), Output(f"clean/{n}"))
            text = score.distribute(Input(f"clean/{n}"), Output(f"score/{n}"))
            report.distribute(text, Output(f"report/{n}"))
        session.get_unit_managers()[0].wait_units()
        print(session.status()["units"]["Done"])
"""


def test_a_pipeline_reruns_exactly_what_depends_on_a_change(url, name, here):
    def run(step="one", session=name):
        Path("runs").write_text("")
        done = int(run_script(here, PIPELINE.replace("STEP", step), session))
        return sorted(Path("runs").read_text().split()), done

    def steps(names, subjects=range(50)):
        return sorted(f"{step}:{n}" for step in names.split() for n in subjects)

    Path("raw").mkdir()
    Path("noise").touch()
    for n in range(50):
        Path(f"raw/{n}").write_text(f"subject {n}")
    assert run() == (steps("clean score report"), 150)
    assert run() == ([], 150)

    Path("raw/1").write_text("edited")
    Path("raw/2").write_text("subject 2\n")  # This gives the same intermediate file.
    Path("raw/3").write_text("subject 3")
    Path("report/4").unlink()
    Path("clean/5").unlink()
    Path("score/6").write_text("overwritten")
    expected = steps("clean score report", [1]) + steps("clean", [2, 5]) + ["report:4", "score:6"]
    assert run() == (sorted(expected), 150)
    assert [Path(f"report/{n}").read_text() for n in (1, 6)] == ["<edited one>", "<subject 6 one>"]

    Path("clean/7").unlink()
    Path("noise").write_text("!")  # The deleted file is made again with other contents.
    assert run(session=f"{name}-other") == (steps("clean score report", [7]), 150)
    assert Path("report/7").read_text() == "<subject 7! one>"

    assert run(step="two")[0] == steps("score report")
    assert [Path(f"report/{n}").read_text() for n in (0, 7)] == ["<subject 0 two>", "<subject 7! two>"]


def test_every_way_of_submitting_takes_declared_paths(manager, here, monkeypatch):
    def append(files, word):
        (source, target) = files["pair"]
        assert type(source) is type(Path()) and source.is_absolute() and target.is_absolute()
        target.write_text(source.read_text() + word)

    def copy(source, target):
        target.write_text(source.read_text())

    monkeypatch.setenv("HOME", str(here / "home"))
    manager.submit_units({"command": f"{GATE}; printf a >1", "outputs": "1"})
    manager.submit_units({"executable": "cp", "arguments": [Input("1"), Output("~/deep/2")]})
    manager.submit_units({"function": append, "args": [{"pair": (Input("home/deep/2"), Output("3"))}, "b"]})
    task(append).map([{"pair": [Input("x/../3"), Output("4")]}], word="c")
    shell.distribute(["cp", Input("4"), Output("5")])
    shell.with_options(inputs="5", outputs=[Path("6")]).distribute("cp 5 6")

    @spawn
    def _(source=Input("6"), target=Output("7")):  # noqa: B008
        target.write_text(source.read_text())

    with Executor(manager) as pool:
        pool.submit(copy, Input("7"), target=Output("8"))
        pool.submit(functools.partial(copy, Input("8")), Output("9"))
        last = task(Path.read_text).distribute(Input("9"))
        Path("go").touch()
    assert last.result() == "abc"
    assert (last.description.inputs, last.description.depends_on) == ([str(here / "9")], [])


@pytest.mark.parametrize(
    ("written", "made", "read", "used"),
    [
        ("d", "d/f", "d/f", "d/f"),
        ("d/e/f", "d/e/f", "d", "d/e/f"),
        ("d/f", "d/f", "link/f", "link/f"),
        ("d/f", "d/f", "to-f", "to-f"),
    ],
)
def test_folders_and_links_connect_units(manager, written, made, read, used):
    Path("link").symlink_to("d")
    Path("to-f").symlink_to("link/f")
    writer = manager.submit_units({"command": f"{GATE}; mkdir -p d; echo new >{made}", "outputs": written})
    reader = manager.submit_units({"command": f"cat {used}", "inputs": read})
    assert writer.uid in reader.reason
    Path("go").touch()
    assert reader.result() == "new\n"


def test_a_program_and_its_streams_may_be_declared(manager):
    def run(word):
        build = f"printf '#!/bin/sh\\necho {word}; cat' >program; chmod +x program; echo in >in"
        manager.submit_units({"command": build, "outputs": ["program", "in"], "cache": True})
        fields = {"executable": Input("program"), "stdin": Input("in"), "stdout": Output("logs/out"), "cache": True}
        unit = manager.submit_units(fields)
        return unit.wait(), unit.cached, Path("logs/out").read_text().split()

    assert [run(word) for word in "aab"] == [
        ("Done", False, ["a", "in"]),
        ("Done", True, ["a", "in"]),
        ("Done", False, ["b", "in"]),
    ]


def test_units_that_reuse_a_path_keep_their_order(manager):
    readers = []
    for word in "abc":
        manager.submit_units({"command": f"{GATE}; printf {word} >f", "outputs": "f", "cache": True})
        readers.append(manager.submit_units({"command": "sleep 0.1; cat f", "inputs": "f", "cache": True}))
    Path("go").touch()
    assert [unit.result() for unit in readers] == list("abc")


@pytest.mark.parametrize("read", ["d/f", "d"])
def test_a_failed_writer_is_found_from_another_process(url, name, here, read):
    source = """
        import sys, pilot
        with pilot.Session(name=sys.argv[1], resume=True):
            unit = pilot.shell.with_options(outputs="d/f").distribute("echo new >d/f; test -e mended")
            print(unit.wait())
    """
    assert run_script(here, source, name) == "Failed\n"
    with Session(name=name, resume=True) as session:
        (manager,) = session.get_unit_managers()
        manager.add_pilots(session._pilot_manager(session).submit_pilots({"cores": 2}))
        reader = manager.submit_units({"command": "cat d/f", "inputs": read})
        assert reader.wait() == "Canceled" and "ended Failed" in reader.reason
        Path("mended").touch()
        manager.retry_units(pre_exec="true")
        assert reader.result() == "new\n"


def test_missing_and_stale_files_fail_the_unit_and_hold_nobody_up(session, here):
    manager = manager_with(session, {"cores": 1})
    for path in ("old", "folder/old"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("old")
    units = manager.submit_units(
        [{"command": "true", "outputs": path} for path in ("none", "old", "folder")]
        + [{"command": "touch ran", "inputs": "absent"}, {"command": "ln -s real late", "outputs": "late"}]
    )
    eventually(lambda: os.path.islink("late"))
    manager.submit_units({"command": "touch real", "cwd": "."})  # It needs the core of the units that wait.
    assert manager.wait_units(units) == ["Failed"] * 4 + ["Done"]
    stale = "; what is there is from before it ran"
    assert [unit.reason for unit in units[:4]] == [
        f"it did not write its output '{here}/none'",
        f"it did not write its output '{here}/old'{stale}",
        f"it did not write its output '{here}/folder'{stale}",
        f"its input '{here}/absent' does not exist",
    ]
    assert Path("old").read_text() == "old" and not Path("ran").exists()
    assert manager.submit_units({"command": "printf old >old", "outputs": "old"}).wait() == "Done"


def test_an_input_that_changes_during_the_run_is_not_cached(manager):
    fields = {"command": f"touch started; {GATE}; cat in", "inputs": "in", "cache": True}
    Path("in").write_text("A")
    first = manager.submit_units(fields)
    eventually(lambda: Path("started").exists())
    Path("in").write_text("B")
    Path("go").touch()
    assert first.result() == "B"
    Path("in").write_text("A")
    assert manager.submit_units(fields).result() == "A"
    assert manager.submit_units(fields).cached


def test_a_hit_needs_no_pilot_and_a_folder_may_hold_the_units_own_output(session):
    Path("data").mkdir()
    Path("data/a").write_text("a")
    fields = {"command": "cat data/a >data/sum", "inputs": "data", "outputs": "data/sum", "cache": True}
    manager_with(session).submit_units(fields).result()
    with Session() as other:
        assert other._unit_manager(other).submit_units(fields).cached


def test_a_nested_unit_does_not_wait_for_the_unit_that_waits_for_it(manager):
    def outer(folder):
        folder.mkdir()
        (folder / "part").write_text("part")
        return task(Path.read_text).distribute_and_wait(Input(folder / "part"))

    assert task(outer).distribute(Output("folder")).result(timeout=60) == "part"


@pytest.mark.parametrize("bad", ["", 3, {"a": "b"}, "a\0b"])
def test_what_is_no_path_is_refused(manager, bad):
    with pytest.raises(BadParameter, match="inputs"):
        manager.submit_units({"command": "true", "inputs": bad})
