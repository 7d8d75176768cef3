"""Gives a worker's modules the values that their variables had in the script, such as `config.RATE = 5`."""

import argparse
import ast
import contextlib
import dataclasses
import io
import marshal
import sys
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from importlib import import_module
from types import CodeType
from typing import Any

from pilot.model.errors import PilotException

from .memoized import clear_caches_that_use
from .own_modules import members
from .packed import Path, Variable
from .picklers import VariablePickler, definition_name, is_singledispatch
from .secrets import MissingSecret, load_with_secrets
from .snapshot import SnapshotLoader

# A variable that its module computes with one of these describes the machine or the process, not the work.
_MACHINE_WORDS = frozenset(
    {"cuda", "mps", "xpu", "devices", "device_count", "cpu_count", "process_cpu_count", "sched_getaffinity", "getpid"}
    | {"gethostname", "getfqdn", "uname", "virtual_memory", "mkdtemp", "gettempdir", "which", "COMM_WORLD"}
    | {"TMPDIR", "HOSTNAME", "PILOT_ID", "PILOT_UNIT_ID", "PILOT_SESSION_ID", "PILOT_ATTEMPT"}
)


def step(owner: Any, key: str | int) -> Any:
    """One step along a path. A class gives its member as it is stored, so a static method is not unwrapped."""
    return owner[key] if isinstance(key, int) else vars(owner)[key] if isinstance(owner, type) else getattr(owner, key)


class VariableFollower:
    """A variable is set only when the script's value changes, so what calls do to it lasts until then."""

    def __init__(self, own_environment: Collection[str]) -> None:
        """`own_environment` names the environment variables that Pilot sets for this worker."""
        self._own_environment = frozenset(own_environment)
        self._followed: dict[Path, bytes] = {}
        self._parts: dict[Path, set[int]] = {}  # These are the ids of the objects that make up each variable.
        self._originals: dict[Path, object] = {}  # The script has patched these definitions, or added these names.
        self._changed: set[Path] = set()  # These have had other values since the caches were last emptied.

    def keep_patches(self) -> None:
        """Never undo the patches made so far, which came with an initializer."""
        self._originals.clear()

    def undo_patches(self, variables: Iterable[Variable]) -> None:
        """Undo the patches that are not among these variables. The script sends nothing for one that it has undone."""
        sent = {path for paths, _ in variables for path in paths} if self._originals else set()
        for path in [each for each in self._originals if each not in sent]:
            self._followed.pop(path, None)
            self._changed.add(path)
            with contextlib.suppress(AttributeError, PilotException):  # A call may have removed it.
                if (original := self._originals.pop(path)) is _UNSET:
                    delattr(_owner(path), str(path[-1]))
                else:
                    setattr(_owner(path), str(path[-1]), original)

    def follow(self, variables: list[Variable], assigned: Collection[Path]) -> None:
        """Give these variables the script's values, where they do not have them. `assigned` is as in `Packed`."""
        taken: set[int] = set()  # These objects already stand for one of the script's.
        stale = [each for each in variables if any(self._followed.get(path) != each[1] for path in each[0])]
        while stale:
            for paths, pickled in stale:
                self._set(paths, pickled, paths[0] in assigned, taken)
                self._followed.update(dict.fromkeys(paths, pickled))
            # Changing one variable in place may have changed another, which is then set again.
            stale = [each for each in variables if any(path not in self._followed for path in each[0])]

    def clear_stale_caches(self) -> None:
        """Empty the `functools` caches that may have been filled from a variable's earlier value."""
        if self._changed:
            clear_caches_that_use({key for path in self._changed for key in path[1:] if isinstance(key, str)})
            self._changed.clear()

    def _set(self, paths: list[Path], pickled: bytes, assigned: bool, taken: set[int]) -> None:
        owners = [_owner(path) for path in paths]
        own = _held(owners[0], paths[0][-1])
        try:
            value = load_with_secrets(pickled)
        except MissingSecret as error:
            print(
                f"pilot: {paths[0][0]}.{paths[0][1]} holds the secret ${error}, which is not stored and not set on "
                "this worker. So the variable has the value that the worker's own import gave.",
                file=sys.stderr,
            )
            return
        except Exception:
            if not assigned and self._describes_machine(paths, own):
                return
            raise
        # The worker's own object stays where it can, since defaults, closures and other variables may hold it too.
        parts: set[int] = set()
        if id(own) not in taken and not (assigned and _is_generator(own)) and _are_equal(own, value, parts):
            value = own
        elif not assigned and self._describes_machine(paths, own):
            return
        else:
            parts.clear()
            self._changed.update(paths)
            if id(own) not in taken and _overwrite(own, value):
                value = own
                self._forget_holders_of(own)
        if not isinstance(value, _SHARED_BY_CHANCE):
            taken.add(id(value))
        for owner, path in zip(owners, paths, strict=True):
            self._parts[path] = parts | {id(value)}
            if (before := _held(owner, path[-1])) is not value:
                if before is _UNSET or (path not in self._followed and _is_definition(before)):
                    self._originals.setdefault(path, before)
                setattr(owner, str(path[-1]), value)
            if path[-4:-2] == ("register", "__closure__") and is_singledispatch(dispatcher := _owner(path[:-3])):
                vars(dispatcher)["_clear_cache"]()  # The dispatcher remembers what the earlier registry gave.

    def _forget_holders_of(self, changed: object) -> None:
        for path in [path for path, parts in self._parts.items() if id(changed) in parts]:
            del self._parts[path]
            self._followed.pop(path, None)

    def _describes_machine(self, paths: list[Path], own: object) -> bool:
        if own is _UNSET or _holds_settings(own):
            return False  # Such a value holds settings of the work too.
        loaders = ((name, getattr(members(name).get("__spec__"), "loader", None)) for name in list(sys.modules))
        sources = tuple((name, each.text) for name, each in loaders if isinstance(each, SnapshotLoader))
        return not machine_variables(sources, self._own_environment).isdisjoint(paths)


def of_imported_modules(variables: list[Variable]) -> list[Variable]:
    """The variables, each with only its places in modules that this process has imported to their end."""
    modules = {path[0] for paths, _ in variables for path in paths}
    ready = {name for name in modules if getattr(members(str(name)).get("__loader__"), "has_run", False)}
    return [(here, pickled) for paths, pickled in variables if (here := [path for path in paths if path[0] in ready])]


_UNSET = object()
_SHARED_BY_CHANCE = int, float, str, bytes, tuple, frozenset, type(None)


def _held(owner: object, key: str | int) -> Any:
    try:
        return step(owner, key)
    except (AttributeError, KeyError, ValueError):
        return _UNSET


def _is_definition(value: object) -> bool:
    return isinstance(value, property | classmethod | cached_property) or (
        callable(value) and definition_name(value) is not None
    )


def _owner(path: Path) -> Any:
    owner = import_module(str(path[0]))
    try:
        for key in path[1:-1]:
            owner = step(owner, key)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise PilotException(
            f"{path[0]}.{path[1]} in the script is not what the module's file defines. If the file was edited after "
            "it was imported, reload the module or start the script again"
        ) from None
    return owner


@lru_cache(maxsize=8)
def machine_variables(sources: tuple[tuple[str, bytes], ...], environment: frozenset[str]) -> frozenset[Path]:
    """The module and name of each variable that describes the machine.

    `sources` are modules' names and texts in the order of `sys.modules`. A module moves to the end of that once it has
    run, so those that it imports come before it.
    """
    found: set[Path] = set()
    earlier: set[str] = set()
    for module, text in sources:
        with contextlib.suppress(SyntaxError):  # The file was edited after it was imported.
            names = _machine_names(ast.parse(text).body, _MACHINE_WORDS | environment, earlier)
            found.update((module, name) for name in names)
            earlier |= names
    return frozenset(found)


def _machine_names(statements: list[ast.stmt], words: frozenset[str], earlier: set[str]) -> set[str]:
    """`earlier` are such names in other modules. They count only where they are imported or taken as attributes."""
    found: set[str] = set()
    for statement in statements:
        nodes = list(ast.walk(statement))
        for alias in (each for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names):
            if alias.name == "*":
                found |= earlier
            elif alias.name in earlier:
                found.add(alias.asname or alias.name)
        used = {word for node in nodes for word in _words_in(node, found)}
        takes_earlier = any(isinstance(node, ast.Attribute) and node.attr in earlier for node in nodes)
        uses_machine = takes_earlier or not used.isdisjoint(words | found)
        imports = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
        probes_library = imports and isinstance(statement, ast.Try)
        if isinstance(statement, ast.FunctionDef):
            found.update([statement.name] if uses_machine else [])
        elif (uses_machine or probes_library) and not isinstance(statement, ast.ClassDef) and "__main__" not in used:
            stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
            found.update(stored, imports)
    return found


def _words_in(node: ast.AST, found: set[str]) -> list[str]:
    """The text "cuda" or a variable `mps` says nothing about the machine, unlike `torch.cuda` or `cpu_count()`."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return [node.func.id]
    if isinstance(node, ast.Name) and (node.id in found or node.id.isupper()):
        return [node.id]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [] if node.value in _MACHINE_WORDS and node.value.islower() else [node.value]
    return []


class _Comparer(VariablePickler):
    """Writes the same bytes for equal values, as far as it can. Its pickles are never loaded."""

    def __init__(self, file: io.BytesIO, parts: set[int]) -> None:
        """The ids of the objects that `_overwrite` could change are added to `parts`."""
        super().__init__(file, 5)
        self._parts = parts

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            return ascii(value).encode()  # Pickle tells equal texts apart by whether they are one object.
        if not isinstance(value, _SHARED_BY_CHANCE) and _holds_settings(value):
            self._parts.add(id(value))
        if kind is CodeType:
            return _without_place(value)
        if kind in (set, frozenset):
            return b"".join(sorted(map(_canonical, value)))
        return 0 if _is_unseeded_generator(value) else None


def _without_place(code: CodeType) -> bytes:
    """Code without its file and lines. Its hash would not do, since that of -1 equals that of -2."""
    constants = tuple(_without_place(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    bare = code.replace(co_consts=constants, co_filename="", co_firstlineno=1, co_linetable=b"")
    return marshal.dumps(bare, 2)  # Later versions mark shared and interned objects.


def _is_unseeded_generator(value: Any) -> bool:
    """Each worker keeps its own, or all would draw the same numbers. Only NumPy's newer kind tells its seed."""
    if not _is_generator(value):
        return False
    if type(value).__name__ != "Generator":
        return True
    entropy = getattr(value.bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy >= 1 << 64


def _is_generator(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in ("Random", "RandomState", "Generator") and kind.__module__.startswith(("random", "numpy"))


def _holds_settings(value: object) -> bool:
    return isinstance(value, dict | list | set | argparse.Namespace) or dataclasses.is_dataclass(value)


def _canonical(value: object, parts: set[int] | None = None) -> bytes:
    _Comparer(file := io.BytesIO(), set() if parts is None else parts).dump(value)
    return file.getvalue()


def _are_equal(own: object, value: object, parts: set[int]) -> bool:
    try:
        return own is value or (
            own is not _UNSET and type(own) is type(value) and _canonical(own, parts) == _canonical(value)
        )
    except Exception:  # The worker's own value cannot be pickled.
        return False


def _overwrite(own: Any, value: Any) -> bool:
    """Give `own` the contents of `value`, if it is of a kind that allows that."""
    if type(own) is not type(value):
        return False
    if type(own) is list:
        own[:] = value
        return True
    if isinstance(own, argparse.Namespace) or (dataclasses.is_dataclass(own) and hasattr(own, "__dict__")):
        own, value = vars(own), vars(value)
    if type(own) not in (dict, set):
        return False
    own.clear()
    own.update(value)
    return True
