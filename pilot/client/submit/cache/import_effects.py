"""What importing a module does to other modules, such as setting a library's option or adding a method to a class."""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

_IGNORED_MODULES = ("logging", "warnings", "sys", "pilot")  # What a module does to these changes no result.


@lru_cache(maxsize=4096)
def effects_of(text: bytes) -> list[tuple[str, bytes]]:
    """For each statement that acts on an imported module: that module, and a digest of it and of all that it names."""
    try:
        statements = list(_run_on_import(ast.parse(text).body))
    except (SyntaxError, ValueError):
        return []
    origins: dict[str, str] = {}
    definitions: defaultdict[str, list[ast.stmt]] = defaultdict(list)
    for statement in statements:
        match statement:
            case ast.Import(aliases):
                origins.update((each.asname or each.name.partition(".")[0], each.name) for each in aliases)
            case ast.ImportFrom(str() as module, aliases, 0):
                origins.update((each.asname or each.name, module) for each in aliases)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                definitions[name].append(statement)
            case _:
                for name in _names(statement, ast.Store):
                    definitions[name].append(statement)
    acting = ((origins.get(_root(each), ""), statement) for statement in statements for each in _acted_on(statement))
    return [
        (origin, _digest(statement, definitions))
        for origin, statement in acting
        if origin and origin.partition(".")[0] not in _IGNORED_MODULES
    ]


def _run_on_import(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in _names(statement.test, ast.Load):
            yield from _run_on_import(statement.orelse)
        elif isinstance(statement, ast.If | ast.Try | ast.With | ast.For):
            for block in (statement, *getattr(statement, "handlers", ())):
                for part in ("body", "orelse", "finalbody"):
                    yield from _run_on_import(getattr(block, part, ()))
        else:
            yield statement


def _acted_on(statement: ast.stmt) -> list[ast.expr]:
    match statement:
        case ast.Expr(ast.Call(ast.Name("setattr"), [owner, *_])):
            return [owner]
        case ast.Expr(ast.Call() as call):
            return [call]
        case ast.Assign(targets):
            return [each for each in targets if not isinstance(each, ast.Name)]
        case ast.AugAssign(ast.Attribute() | ast.Subscript() as target):
            return [target]
        case ast.FunctionDef() | ast.ClassDef():
            return [each for each in statement.decorator_list if "register" in ast.unparse(each)]
    return []


def _root(expression: ast.expr) -> str:
    """The name that `a.b[c](d)` begins with."""
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else ""


def _names(tree: ast.AST, use: type[ast.expr_context]) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]


def _digest(statement: ast.stmt, definitions: dict[str, list[ast.stmt]]) -> bytes:
    reached = [statement]
    for each in reached:
        for name in _names(each, ast.Load):
            reached += [found for found in definitions.get(name, ()) if found not in reached]
    return hashlib.sha256("".join(map(ast.dump, reached)).encode()).digest()
