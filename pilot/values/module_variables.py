"""Gives a worker's modules the values that their variables had in the script, such as `config.RATE = 5`."""

import argparse
import ast
import contextlib
import dataclasses
import io
import pickle
import sys
from collections.abc import Collection, Iterable
from functools import lru_cache
from importlib import import_module
from types import CodeType
from typing import Any

from pilot.model.errors import PilotException

from .packed import Path, Variable
from .picklers import VariablePickler, is_singledispatch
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

    def follow(self, variables: Iterable[Variable]) -> None:
        """Give these variables the script's values, where they do not have them."""
        taken: set[int] = set()  # objects that already stand for one of the script's
        for paths, pickled in variables:
            if any(self._followed.get(path) != pickled for path in paths):
                self._set(paths, pickled, taken)
                self._followed.update(dict.fromkeys(paths, pickled))

    def _set(self, paths: list[Path], pickled: bytes, taken: set[int]) -> None:
        owners = [_owner(path) for path in paths]
        own: Any = _UNSET
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            own = step(owners[0], paths[0][-1])
        try:
            value = pickle.loads(pickled)
        except Exception:
            if self._describes_machine(paths, own):
                return
            raise
        # The worker's own object stays where it can, since defaults, closures and other variables may hold it too.
        if id(own) not in taken and _are_equal(own, value):
            value = own
        elif self._describes_machine(paths, own):
            return
        elif id(own) not in taken and _overwrite(own, value):
            value = own
        if not isinstance(value, _SHARED_BY_CHANCE):
            taken.add(id(value))
        for owner, path in zip(owners, paths, strict=True):
            if path is not paths[0] or value is not own:
                setattr(owner, str(path[-1]), value)
            if path[-4:-2] == ("register", "__closure__") and is_singledispatch(dispatcher := _owner(path[:-3])):
                vars(dispatcher)["_clear_cache"]()  # it remembers what the earlier registry gave

    def _describes_machine(self, paths: list[Path], own: object) -> bool:
        if own is _UNSET or isinstance(own, dict | list | set | argparse.Namespace) or dataclasses.is_dataclass(own):
            return False  # such a value holds settings of the work too
        loaders = (getattr(getattr(each, "__spec__", None), "loader", None) for each in list(sys.modules.values()))
        texts = tuple(each.text for each in loaders if isinstance(each, SnapshotLoader))
        found = machine_variables(texts, self._own_environment)
        return any(len(path) == 2 and path[1] in found for path in paths)


_UNSET = object()
_SHARED_BY_CHANCE = int, float, str, bytes, tuple, frozenset, type(None)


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
def machine_variables(sources: tuple[bytes, ...], environment: frozenset[str]) -> frozenset[str]:
    """The names of the variables that describe the machine, in these modules, which are in the order of `sys.modules`.

    A module moves to the end of that once it has run, so those that it imports come before it.
    """
    found: set[str] = set()
    for text in sources:
        with contextlib.suppress(SyntaxError):  # the file was edited after it was imported
            _add_machine_variables(ast.parse(text).body, _MACHINE_WORDS | environment, found)
    return frozenset(found)


def _add_machine_variables(statements: list[ast.stmt], words: frozenset[str], found: set[str]) -> None:
    for statement in statements:
        nodes = list(ast.walk(statement))
        used = {getattr(node, field, None) for node in nodes for field in ("id", "attr")}
        used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        imports = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
        if isinstance(statement, ast.FunctionDef):
            found.update([statement.name] if used & (words | found) else [])
        elif not isinstance(statement, ast.ClassDef) and (used & (words | found) or (imports and _is_try(statement))):
            stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
            found.update([] if "__main__" in used else [*stored, *imports])


def _is_try(statement: ast.stmt) -> bool:
    """An import inside `try` finds out whether this host has a library."""
    return isinstance(statement, ast.Try)


class _Comparer(VariablePickler):
    """Writes the same bytes for equal values, as far as it can. Its pickles are never loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self._seen: dict[int, object] = {}

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            return ascii(value).encode()  # pickle tells equal texts apart by whether they are one object
        if kind is CodeType:
            return hash(value)
        if kind in (set, frozenset):
            return b"".join(sorted(map(_canonical, value)))
        return 0 if _is_unseeded_generator(value) else None


def _is_unseeded_generator(value: Any) -> bool:
    """Each worker keeps its own, or all would draw the same numbers. Only NumPy's newer kind tells its seed."""
    kind = type(value)
    if kind.__module__.partition(".")[0] not in ("random", "numpy"):
        return False
    if kind.__name__ == "Generator":
        entropy = getattr(value.bit_generator.seed_seq, "entropy", 0)
        return isinstance(entropy, int) and entropy >= 1 << 64
    return kind.__name__ in ("Random", "RandomState")


def _canonical(value: object) -> bytes:
    _Comparer(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _are_equal(own: object, value: object) -> bool:
    try:
        return own is value or (own is not _UNSET and type(own) is type(value) and _canonical(own) == _canonical(value))
    except Exception:  # the worker's own value cannot be pickled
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
