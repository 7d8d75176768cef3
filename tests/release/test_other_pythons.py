"""conda builds Python against an old C library, so its `os` and `fcntl` lack much that other builds have."""

import ast
import sys

from tests.servers import require
from tests.test_examples import ROOT, output_of

CONDA_PYTHON = ROOT / ".tools/python/bin/python3"
FIND_MISSING = """
import importlib, sys
for module, name in (each.split(":") for each in sys.argv[1:]):
    if not hasattr(importlib.import_module(module), name):
        print(f"{module}:{name}")
"""


def standard_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in imported & sys.stdlib_module_names:
            yield f"{node.value.id}:{node.attr}"


def test_condas_python_has_every_name_of_the_standard_library_that_the_source_uses():
    require(None if CONDA_PYTHON.exists() else "conda's Python is not here: run make tools")
    sources = [path.read_text() for folder in ("pilot", "agent") for path in (ROOT / folder).rglob("*.py")]
    names = {name for source in [*sources, "import os; os.absent"] for name in standard_names(source)}
    assert len(names) > 300
    assert output_of([CONDA_PYTHON, "-c", FIND_MISSING, *names], ROOT).split() == ["os:absent"]
