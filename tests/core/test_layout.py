"""The rules on imports and private members that the linters cannot hold, and a check of their contracts."""

import ast
import configparser
import graphlib
import json
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.support import run_script

ROOT = Path(__file__).parents[2]
FOLDERS = ("pilot", "agent", "schedulers")
PLUGGED_IN = ("agent", "schedulers", "pilot.agent", "pilot.schedulers")
# A NamedTuple's are public. The others are nipype's, slurminade's and Snakemake's, whose own runners use them.
NOT_OURS = {
    "_asdict",
    "_fields",
    "_replace",
    "_get_inputs",
    "_sections",
    "_get_conf",
    "_get_process_prefix",
    "_process_suffix",
}
# Each is a contract, a folder, and the source of a new module there that breaks the contract.
OFFENCES = [
    ("pilot", "pilot/store", "def late():\n    import pilot.client.api.session"),
    ("pilot", "pilot", ""),
    ("client", "pilot/client/connection", "if TYPE_CHECKING:\n    from ..api import unit_handle"),
    ("service", "pilot/service/rules", "from ..runtime import engine"),
    ("agent", "agent/node", "from .. import runner"),
    ("plugged-in", "schedulers", "import pilot.service.rules.core"),
    ("cycles", "pilot/store/backends", "from .. import session_store"),
    ("no-io", "pilot/model", "import time"),
    ("no-io", "pilot/service/rules", "import pilot.store"),
    ("no-io", "agent/core", "import pilot.system.linux"),
    ("no-io", "schedulers", "import urllib.request"),
    ("public", "pilot/cli", "from pilot.model.errors import suggest"),
    ("public", "pilot/dashboard", "import pilot.client.views.overview"),
    ("public", "pilot/integrations", "from pilot.functions.context import default_target"),
]


def path_of(module):
    path = ROOT / (module.removeprefix("pilot.") if within(module, PLUGGED_IN) else module).replace(".", "/")
    return next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)


def within(module, packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def imports(path):
    """Each module that a file imports, whether it does so relatively, and the name that it takes from there."""
    package = ".".join(("pilot", *path.relative_to(ROOT).parent.parts)).replace("pilot.pilot", "pilot")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if path_of(name := f"{source}.{alias.name}") else source, node.level > 0, alias.name


def files(*folders):
    found = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert found
    return found


def offences(folder, is_wrong):
    return [(path.name, each[0]) for path in files(folder) for each in imports(path) if is_wrong(*each[:2])]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_privates(path):
    """The private members that a module imports, or takes from an object, without defining them itself."""
    defined, used = set(), {name for _, _, name in imports(path)}
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super")), name, context):
                defined.update([name] if isinstance(context, ast.Store) else [])
            case ast.Attribute(owner, name) if ast.unparse(owner) not in ("os", "os.environ"):
                used.add(name)
    return sorted(filter(is_private, used - defined - NOT_OURS))


def test_pilot_never_imports_the_agent_or_the_schedulers():
    assert offences("pilot", lambda name, _: within(name, PLUGGED_IN)) == []


def test_the_agent_and_the_schedulers_import_themselves_relatively():
    for folder in ("agent", "schedulers"):
        assert offences(folder, lambda name, relative: within(name, PLUGGED_IN) and not relative) == []


def test_no_import_cycle_passes_through_a_package_s_own_file():
    """The linter's contract compares siblings, so it does not see one between `__init__.py` and a module below it."""
    graph = {
        path: {path_of(name) for name, _, _ in imports(path) if within(name, ["pilot"])} - {None, path}
        for path in files(*FOLDERS)
    }
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_no_module_uses_another_s_private_members():
    assert {str(path.relative_to(ROOT)): names for path in files(*FOLDERS) if (names := foreign_privates(path))} == {}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    target = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("__pycache__", "static"))
    shutil.copy(ROOT / ".importlinter", target)
    return target


@pytest.mark.parametrize(("contract", "folder", "source"), OFFENCES)
def test_a_contract_fails_on_an_offence(copy, contract, folder, source):
    (offender := copy / folder / "offender.py").write_text(source)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-logo", "--no-cache", "--contract", contract]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    offender.unlink()
    assert done.returncode == 1 and "0 kept, 1 broken" in done.stdout, done.stdout + done.stderr
    assert contract == "cycles" or "offender" in done.stdout  # a cycle is reported by its packages


def test_every_contract_is_shown_to_fail():
    (settings := configparser.ConfigParser()).read(ROOT / ".importlinter")
    assert {f"importlinter:contract:{each[0]}" for each in OFFENCES} == set(settings.sections()) - {"importlinter"}


def test_importing_pilot_is_light(tmp_path):
    source = """
        import json, sys
        before = set(sys.modules)
        import pilot
        print(json.dumps(list(set(sys.modules) - before)))
        import pilot.agent.runner
        print(json.dumps(list(sys.modules)))
    """
    bare, agent = (set(json.loads(line)) for line in run_script(tmp_path, source).splitlines())
    assert {name for name in bare if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "pilot",
        "pilot.released",
    }
    assert agent.isdisjoint({"pydantic", "pymongo", "rich", "pilot.client"})


def test_a_script_without_descriptions_never_imports_pydantic(tmp_path):
    source = """
        import sys, typing, pilot
        with pilot.start(cores=1):
            print(pilot.task(abs).distribute(-2).result(), "pydantic" in sys.modules)
        print(typing.get_type_hints(pilot.ComputeUnit.description.fget)["return"] is pilot.ComputeUnitDescription)
    """
    assert run_script(tmp_path, source).split() == ["2", "False", "True"]
