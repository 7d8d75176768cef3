"""The user's modules as a cache key sees them: by the source that a worker will import."""

import ast
import contextlib
import dis
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pilot.client.submit.code.sources import modules_in
from pilot.values.code_names import absolute_names, names_in
from pilot.values.module_variables import machine_variables
from pilot.values.own_modules import is_installed, members
from pilot.values.packed import Path
from pilot.values.picklers import SCRIPT
from pilot.values.snapshot import Source, read_snapshot

from .import_effects import effects_of


def is_users(module: str | None) -> bool:
    if module is None or module.partition(".")[0] == "pilot":
        return False
    if module == SCRIPT or module not in sys.modules:
        return True
    path = getattr(sys.modules[module], "__file__", None)
    return path is not None and not is_installed(path)


class Sources:
    """The modules of an encoded snapshot. A worker imports any other from disk, so that one counts by its file."""

    def __init__(self, snapshot: bytes | None) -> None:
        self._snapshot = snapshot

    @property
    def _modules(self) -> dict[str, Source]:
        return {} if self._snapshot is None else _modules_of(self._snapshot)

    def digests(self, modules: Iterable[str]) -> dict[str, bytes]:
        """Of the user's modules among these and all that they import, whether or not this process has loaded them."""
        pending, seen, digests = set(modules), set(), {}
        while pending:
            seen.add(module := pending.pop())
            parent = module.rpartition(".")[0]
            imported = [parent] if parent else []
            for source in [self._modules[module]] if module in self._modules else _on_disk(module):
                digests[module] = module.encode() + (parsed := _parse(source.text)).digest
                imported += absolute_names(parsed.imports, module if source.path.endswith(b"/__init__.py") else parent)
                imported += self.names() if parsed.computes_imports else []
            pending.update(set(imported) - seen)
        return digests

    def effects(self, modules: Iterable[str]) -> list[bytes]:
        """Digests of what these modules, and those of the snapshot that they import, do to libraries on import."""
        own = self._modules
        reached = [module for module in modules if module in own]
        for module in reached:
            parent = module.rpartition(".")[0]
            package = module if own[module].path.endswith(b"/__init__.py") else parent
            imported = {parent, *absolute_names(_parse(own[module].text).imports, package)}
            reached += (imported & own.keys()).difference(reached)
        return sorted(digest for each in reached for origin, digest in effects_of(own[each].text) if origin not in own)

    def loaded(self) -> list[str]:
        """The modules of the snapshot that this process has imported."""
        return [name for name in self._modules if name in sys.modules]

    def names(self) -> list[str]:
        """All modules that a computed name can mean, except the script's own file."""
        folders = [each for each in map(os.path.abspath, map(str, sys.path)) if not is_installed(each)]
        script = os.path.basename(members(SCRIPT).get("__file__") or "").removesuffix(".py")
        return list({*self._modules, *(name for folder in folders for name in modules_in(folder))} - {script})

    def machine_variables(self, environment: Iterable[str]) -> frozenset[Path]:
        """The variables that a worker with these variables in its environment computes for itself."""
        loaded = tuple((name, self._modules[name].text) for name in list(sys.modules) if name in self._modules)
        return machine_variables(loaded, frozenset(environment))

    def is_as_written(self, module: str, name: str, value: Any) -> bool:
        """Whether the module's source alone says what this variable is. If that is hard to tell, the answer is no."""
        if module not in self._modules:
            return False
        parsed = _parse(self._modules[module].text)
        written = parsed.bindings.get(name)
        if isinstance(value, ModuleType) and (written == ("module", value.__name__) or not is_users(value.__name__)):
            return written is not None and written[0] != "literal"
        match written:
            case ("literal", text):
                return type(value) in _LITERAL_TYPES and repr(value) == text
            case ("member", origin, member):
                return members(origin).get(member, members) is value and not is_users(origin)
            case ("function", defaults) if isinstance(value, FunctionType):
                plain = not (value.__closure__ or value.__dict__ or value.__kwdefaults__)
                own = value.__globals__ is members(module) and value.__code__.co_name == name
                return plain and own and value.__code__ in parsed.code and repr(value.__defaults__ or ()) == defaults
        return False


_LITERAL_TYPES = (int, float, complex, bool, str, bytes, type(None), tuple, list, dict)


@lru_cache(maxsize=2)
def _modules_of(snapshot: bytes) -> dict[str, Source]:
    return read_snapshot(snapshot).modules


def _on_disk(module: str) -> Iterator[Source]:
    package, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(package) if package not in ("pilot", SCRIPT) else None
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return
    paths = [spec.origin] if spec.has_location and spec.origin and not inner else []
    for folder in spec.submodule_search_locations or () if inner else ():
        paths += [os.path.join(folder, *inner) + ending for ending in (".py", "/__init__.py")]
    for path in paths:
        if not is_installed(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield Source(os.fsencode(path), file.read())


class _Parsed(NamedTuple):
    digest: bytes
    imports: tuple[str, ...] = ()
    computes_imports: bool = False
    code: frozenset[CodeType] = frozenset()  # of the functions at the top
    bindings: dict[str, tuple[str, ...]] = {}  # noqa: RUF012


@lru_cache(maxsize=4096)
def _parse(text: bytes) -> _Parsed:
    digest = hashlib.sha256(text).digest()
    try:
        code = compile(tree := ast.parse(text), "<module>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # such as a compiled extension
        return _Parsed(digest)
    names, functions = names_in(code), frozenset(filter(inspect.iscode, code.co_consts))
    computes = not {"import_module", "__import__"}.isdisjoint(names.attributes)
    pairs = [pair for statement in tree.body for pair in _bindings(statement)]
    # A name that is bound twice may have either value, so the source does not say which this process has.
    stores = [each.argval for each in dis.get_instructions(code) if each.opname in _STORES]
    return _Parsed(
        digest, names.imports, computes, functions, {name: it for name, it in pairs if stores.count(name) == 1}
    )


_STORES = ("STORE_NAME", "STORE_GLOBAL")


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, tuple[str, ...]]]:
    with contextlib.suppress(ValueError, TypeError):  # the expression is not a literal
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, ("literal", repr(ast.literal_eval(value)))
            case ast.FunctionDef(name, arguments, _, []):
                yield name, ("function", repr(tuple(map(ast.literal_eval, arguments.defaults))))
            case ast.Import(aliases):
                for each in aliases:
                    module = each.name if each.asname else each.name.partition(".")[0]
                    yield each.asname or module, ("module", module)
            case ast.ImportFrom(str() as module, aliases, 0):
                yield from ((each.asname or each.name, ("member", module, each.name)) for each in aliases)
