"""Wildcards in the sources of `output_staging`."""

import pytest

from pilot import COPY, DONE, FAILED, MOVE, Session
from pilot.staging.remote import LOCAL, FileSystem
from pilot.staging.wildcards import matches
from tests.support import manager_with

from .trees import make, tree

FILES = ["a.x", "b.x", ".h.x", "new\nline.x", "STDOUT", "STDOUT.1", "c[1].y", "c1.y", "d*.z", "de.z", "r[1]/o", "r1/o"]


@pytest.mark.parametrize("origin", [LOCAL, FileSystem("far", ("sh", "-c"))], ids=["local", "through a shell"])
@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("*.x", ["a.x", "b.x", "new\nline.x"]),
        ("./[^a].x", ["./b.x"]),
        (".*.x", [".h.x"]),
        ("S*", []),
        ("c[1].y", ["c[1].y"]),
        ("c[12].y", ["c1.y"]),
        ("d*.z", ["d*.z"]),
        ("r*/o", ["r1/o", "r[1]/o"]),
        ("r[1]/o", ["r[1]/o"]),
        ("*/", ["r1", "r[1]"]),
        ("absent/*", []),
    ],
)
def test_what_a_source_matches(tmp_path, origin, source, found):
    make(sandbox := tmp_path / "unit[0]*", dict.fromkeys(FILES, ""))
    (sandbox / "dangling.x").symlink_to("nothing")
    assert matches(source, f"{sandbox}/{source}", origin) == [f"{sandbox}/{name}" for name in found]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "ssh"])
def test_matches_are_delivered_into_a_folder(here, request, remote):
    far_host, url = map(request.getfixturevalue, ("far_host", "mongo_url")) if remote else (None, None)
    line = 'mkdir r1 r2; for f in a.x b.x \'c*.y\' cd.y r1/o r2/o; do echo "$f" >"$f"; done'
    directives = [["*.x", "c*.y", "r? > runs", "?.x > new/"], "*.none", "r*/o > flat/", "*.x > one.x"]
    with Session(url) as session:
        place = {"resource": "ssh://testhost", "sandbox": far_host.hidden} if remote else {}
        manager = manager_with(session, {"cores": 2} | place)
        good, *bad = manager.submit_units([{"command": line, "output_staging": each} for each in directives])
        manager.wait_units()
        assert (good.state, {unit.state for unit in bad}) == (DONE, {FAILED}), good.reason
        for unit, cause in zip(bad, ["no file matches", "would both become", "must be a folder"], strict=True):
            assert cause in unit.reason
    names = {"a.x": "a.x", "b.x": "b.x", "c*.y": "c*.y", "new/a.x": "a.x", "new/b.x": "b.x"}
    names |= {"runs/r1/o": "r1/o", "runs/r2/o": "r2/o"}
    assert tree(here) == {name: f"{text}\n" for name, text in names.items()}


def test_a_cached_unit_runs_again_if_a_match_is_gone(manager, here):
    def run():
        staging = ["*.x > x/", {"source": "*.y", "target": "y", "action": MOVE}, {"source": "*.z", "action": COPY}]
        unit = manager.submit_units({"command": "touch {a,b}.{x,y,z}", "output_staging": staging, "cache": True})
        assert unit.wait() == DONE, unit.reason
        return unit.cached

    assert [run(), run()] == [False, True]
    for name in ("x/b.x", "y/a.y", "b.z"):
        (here / name).unlink()
        assert (run(), (here / name).exists()) == (False, True)
