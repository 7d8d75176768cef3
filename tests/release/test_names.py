"""The module paths of the release still work. A failure here is mended in `MOVED`, in `pilot/released.py`."""

import inspect
import json
import pickle
import pkgutil
import sys
from pathlib import Path

import pytest

import pilot
from pilot import released
from pilot.values import pickling
from tests.support import run_script
from tests.test_examples import output_of


@pytest.fixture(scope="module")
def release(released_python, tmp_path_factory):
    script = Path(__file__).with_name("user") / "names.py"
    return json.loads(output_of([released_python, script], tmp_path_factory.mktemp("names")))


def test_what_users_can_reach_loads_from_a_released_pickle_and_is_pickled_alike(release):
    assert {"pilot.client.entries:Usage", "pilot.client.code:BadCall", "pilot.radical:Url"} < set(release["pickles"])
    wrong = {}
    for name, text in release["pickles"].items():
        try:
            member = pickle.loads(stored := bytes.fromhex(text))
        except (ImportError, AttributeError) as error:
            wrong[name] = repr(error)
        else:
            if not pickle.dumps(member, 5) == pickling.dumps(member) == stored:
                wrong[name] = f"pickled as {member.__module__}:{member.__qualname__}"
    assert wrong == {}


def test_every_released_module_and_entry_point_imports(release, tmp_path):
    assert set(release["modules"]) == released.MODULES
    assert "pilot.launchers.ssh:SshLauncher" in release["entry_points"]
    source = """
        import pkgutil, sys
        for name in sys.argv[1:]:
            print(callable(pkgutil.resolve_name(name)))
    """
    members = [*release["entry_points"], *released.MOVED]
    found = run_script(tmp_path, source, *members, *(f"{name}:" for name in release["modules"]))
    assert found.split() == ["True"] * len(members) + ["False"] * len(release["modules"])


def test_a_moved_member_keeps_its_source_and_its_methods():
    assert inspect.getsource(pilot.Session).startswith("class Session")
    for name in released.MOVED:
        member = pkgutil.resolve_name(name)
        assert f"{member.__module__}:{member.__qualname__}" == name
    assert b"pilot.client.session" in pickling.dumps(pilot.Session.close)
    assert pickle.loads(pickling.dumps(pilot.Session.close)) is pilot.Session.close


def test_the_released_command_finds_a_mongod(tmp_path, monkeypatch):
    (mongod := tmp_path / "mongod").touch(mode=0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert output_of([sys.executable, "-m", "pilot.store.mongod"], tmp_path) == f"{mongod}\n"
