"""Finds the variables of the user's modules to which the script's source assigns, as in `config.DEVICE = "cpu"`."""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType

from pilot.values.own_modules import members
from pilot.values.packed import Path, Variable
from pilot.values.picklers import SCRIPT


def assigned_by_script(variables: list[Variable]) -> list[Path]:
    """The first path of each of these variables that the script assigns to, in whole or in part."""
    if not variables:
        return []
    script, modules = members(SCRIPT), {str(path[0]) for paths, _ in variables for path in paths}
    cells = script.get("_ih", ())  # IPython keeps a notebook's source here.
    texts = ["".join(linecache.getlines(script.get("__file__") or "")), *cells]
    targets = {path for text in texts for target in _targets(text) for path in _paths(target, modules)}
    holders = {path[:length] for path in targets for length in range(2, len(path) + 1)}
    return [paths[0] for paths, _ in variables if not holders.isdisjoint(paths)]


@lru_cache(maxsize=1 << 12)
def _targets(text: str) -> set[tuple[str, ...]]:
    """The dotted names that are assigned to. `a.b[0].c = 1` gives ("a", "b")."""
    found = set()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                names: list[str] = []
                part: ast.expr = node
                while isinstance(part, ast.Attribute | ast.Subscript):
                    names, part = [part.attr, *names] if isinstance(part, ast.Attribute) else [], part.value
                if isinstance(part, ast.Name):
                    found.add((part.id, *names))
    return found


def _paths(target: tuple[str, ...], modules: set[str]) -> Iterator[Path]:
    first, *rest = target
    # A module that is imported inside a function is not among the script's variables.
    if (owner := members(SCRIPT).get(first, sys.modules.get(first))) is None:
        return
    if isinstance(owner, ModuleType):
        while len(rest) > 1 and isinstance(inner := vars(owner).get(rest[0]), ModuleType):
            owner, rest = inner, rest[1:]
        yield (owner.__name__, *rest)
    else:
        for module in modules:
            yield from ((module, name, *rest) for name, value in list(members(module).items()) if value is owner)
