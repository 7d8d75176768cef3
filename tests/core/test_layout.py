"""The directions in which the packages may import one another."""

import ast
import json
import sys
from importlib.util import resolve_name
from pathlib import Path

from tests.support import run_script

ROOT = Path(__file__).parents[2]
PLUGGED_IN = ("agent", "schedulers", "pilot.agent", "pilot.schedulers")
PURE_LIBRARIES = {
    *("abc", "array", "bisect", "collections", "contextlib", "copy", "dataclasses", "difflib", "enum", "functools"),
    *("heapq", "itertools", "json", "math", "msgspec", "operator", "re", "shlex", "struct", "traceback", "typing"),
    "urllib.parse",
}


def path_of(module):
    path = ROOT / (module.removeprefix("pilot.") if within(module, PLUGGED_IN) else module).replace(".", "/")
    return next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)


def within(module, packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def imports(path):
    """Each module that a file imports, and whether it does so relatively."""
    package = ".".join(("pilot", *path.relative_to(ROOT).parent.parts)).replace("pilot.pilot", "pilot")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                yield name if path_of(name) else source, node.level > 0


def files(folder):
    found = sorted((ROOT / folder).rglob("*.py"))
    assert found
    return found


def offences(folder, is_wrong):
    return [(path.name, name) for path in files(folder) for name, relative in imports(path) if is_wrong(name, relative)]


def test_pilot_never_imports_the_agent_or_the_schedulers():
    assert offences("pilot", lambda name, _: within(name, PLUGGED_IN)) == []


def test_the_agent_and_the_schedulers_import_themselves_relatively():
    for folder in ("agent", "schedulers"):
        assert offences(folder, lambda name, relative: within(name, PLUGGED_IN) and not relative) == []


def test_the_store_knows_none_of_its_users():
    assert offences("pilot/store", lambda name, _: within(name, ("pilot.client", "pilot.service", "pilot.cli"))) == []


def test_the_model_the_rules_and_the_schedulers_import_no_io():
    pure = [*files("pilot/model"), *files("schedulers"), *files("agent/core"), path_of("pilot.service.rules.core")]
    wrong = []
    for path in pure:
        for name, _ in imports(path):
            if not within(name, ("pilot", *PURE_LIBRARIES)):
                wrong.append((path.name, name))
            elif within(name, ["pilot"]) and path_of(name) not in pure:
                pure.append(path_of(name))
    assert path_of("pilot.service.rules.lifecycle") in pure
    assert wrong == []
    assert offences("pilot/model", lambda name, _: within(name, ["pilot"]) and not within(name, ["pilot.model"])) == []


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
