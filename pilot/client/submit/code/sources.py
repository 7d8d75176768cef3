"""Takes snapshots of the user's own modules: those loaded, the rest of their packages, and all that these import."""

import os
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import find_spec
from types import FunctionType
from typing import NamedTuple

from msgspec.msgpack import encode

from pilot.model.errors import BadParameter
from pilot.model.fit import format_size
from pilot.model.records import Blob
from pilot.store.blobs import content_blob
from pilot.values.code_names import absolute_names, names_in
from pilot.values.own_modules import INSTALLED_VARIABLE, is_installed, is_own, members, never_travels, own_locations
from pilot.values.picklers import References
from pilot.values.snapshot import Snapshot, Source

MOST_SNAPSHOT_BYTES = 32 << 20
_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*(?:from[ \t]+([\w\x80-\xff.]+)[ \t]+import\b|import[ \t]+([^\n#;]+))", re.M)
_PACKAGE_FILE = "__init__.py"
_CLOCK_TICK_NS = 20_000_000

Stored = tuple[Blob, bytes]
_Stamp = tuple[int, ...] | None


def _stamp(path: str) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    if 0 <= (now := time.time_ns()) - found.st_ctime_ns < _CLOCK_TICK_NS:
        return (now,)  # A second edit within this tick would leave the same times, so this stamp matches no other.
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _read(path: str) -> Source | None:
    try:
        with open(path, "rb") as file:
            return Source(os.fsencode(path), file.read(MOST_SNAPSHOT_BYTES + 1))
    except OSError:
        return None


@lru_cache(maxsize=1 << 14)
def _read_once(path: str, stamp: _Stamp) -> Source | None:
    """Any new file beside the script leads to a new snapshot, which should not read a large package again."""
    return _read(path)


class _Collector:
    """Adds modules to a snapshot, with their packages and whatever those import."""

    def __init__(self, find: Callable[[str], ModuleSpec | None]) -> None:
        self._find, self._size = find, 0
        self.snapshot = Snapshot({}, {})
        self.stamps: dict[str, _Stamp] = {}  # These files and folders were read.

    def add_source(self, name: str, source: Source | None) -> None:
        if source is not None and name not in self.snapshot.modules:
            self.snapshot.modules[name] = source
            self._size += len(source.text)
            if self._size > MOST_SNAPSHOT_BYTES:
                raise _too_large(self.snapshot)

    def add_file(self, name: str, path: str) -> None:
        if name not in self.snapshot.modules:
            self.stamps[path] = _stamp(path)
            self.add_source(name, _read_once(path, self.stamps[path]))

    def add_folder(self, package: str, folder: str, regular: bool) -> None:
        """A folder without `__init__.py` may be a tree of data, so only a regular package is searched in depth."""
        self.stamps[folder] = _stamp(folder)
        entries = set(os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ())
        for entry in sorted(entries):
            name, path = f"{package}.{entry.removesuffix('.py')}".lstrip("."), os.path.join(folder, entry)
            if entry.endswith(".py") and entry != _PACKAGE_FILE and "." not in entry[:-3]:
                # A package or a compiled extension hides a source file of its name.
                is_package = entry[:-3] in entries and os.path.isfile(os.path.join(path[:-3], _PACKAGE_FILE))
                if not is_package and entries.isdisjoint(entry[:-3] + suffix for suffix in EXTENSION_SUFFIXES):
                    self.add_file(name, path)
            elif regular and entry.isidentifier() and os.path.isfile(inner := os.path.join(path, _PACKAGE_FILE)):
                self.add_file(name, inner)

    def complete(self, wanted: Iterable[str]) -> Stored | None:
        """Add the modules in `wanted` and all that follows from them, and encode the snapshot if it has anything."""
        modules, scanned, folders = self.snapshot.modules, set[str](), set[str]()
        imported, looked_up = set(wanted), set[str]()
        while imported - looked_up or modules.keys() - scanned:
            for name in sorted(imported - looked_up):
                looked_up.add(name)
                self.add_import(name)
            for name in sorted(modules.keys() - scanned):
                scanned.add(name)
                folder, file = os.path.split(os.fsdecode(modules[name].path))
                imported.update(_imports_in(modules[name].text, name if file == _PACKAGE_FILE else _parent(name)))
                # Links may form a loop.
                if file == _PACKAGE_FILE and (real := os.path.realpath(folder)) not in folders:
                    folders.add(real)
                    self.add_folder(name, folder, regular=True)
        if not modules:
            return None
        data = encode(self.snapshot, order="sorted")
        return content_blob(data), data

    def add_import(self, name: str) -> None:
        snapshot, (parent, _, last) = self.snapshot, name.rpartition(".")
        if parent:
            self.add_import(parent)
        if name in snapshot.modules or name in snapshot.namespaces or never_travels(name):
            return
        if not parent:
            spec = self._find(name)
        elif (source := snapshot.modules.get(parent)) is not None and source.path.endswith(_PACKAGE_FILE.encode()):
            spec = PathFinder.find_spec(last, [os.fsdecode(os.path.dirname(source.path))])
        else:
            spec = PathFinder.find_spec(last, list(map(os.fsdecode, snapshot.namespaces.get(parent, ()))))
        if spec is not None and spec.origin is None:
            # Iterating over these locations would look them up again, on `sys.path`.
            self.add_namespace(name, list(getattr(spec.submodule_search_locations, "_path", ())))
        elif spec is not None and (path := spec.origin or "").endswith(".py") and not is_installed(path):
            self.add_file(name, os.path.abspath(path))

    def add_namespace(self, name: str, folders: list[str]) -> None:
        if folders and not any(map(is_installed, folders)):
            self.snapshot.namespaces[name] = [os.fsencode(os.path.abspath(each)) for each in folders]
            for folder in folders:
                self.add_folder(name, os.path.abspath(folder), regular=False)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


@lru_cache(maxsize=1 << 14)
def _imports_in(text: bytes, package: str) -> list[str]:
    """A pattern is far quicker than a parser, and a match in a comment or a string only adds a module."""
    found = []
    lines = (line for line in text.split(b"\n") if b"import" in line)  # The pattern is slow to pass over the rest.
    for source, plain in _IMPORT.findall(b"\n".join(lines)):
        for clause in (source or plain).decode(errors="ignore").split(","):
            written = next(iter(clause.split()), "")
            name = written.lstrip(".")
            if level := len(written) - len(name):
                name = f"{package.rsplit('.', level - 1)[0]}.{name}"
            if all(part.isidentifier() for part in name.split(".")):
                found.append(name)
    return found


def may_be_unloaded_own(module: str) -> bool:
    package = module.partition(".")[0]
    return (
        module not in sys.modules
        and package not in sys.stdlib_module_names
        and (package not in sys.modules or is_own(package))
    )


def mentioned_in_unloaded(module: str) -> References:
    """The names and the imports in a module of the user's that the script has not loaded."""
    collector = _Collector(_find_loaded_or_not)
    collector.add_import(module)
    if (source := collector.snapshot.modules.get(module)) is None:
        return set()
    return _mentioned_in(source.text, module if source.path.endswith(_PACKAGE_FILE.encode()) else _parent(module))


@lru_cache(maxsize=1 << 12)
def _mentioned_in(text: bytes, package: str) -> References:
    try:
        with warnings.catch_warnings(action="ignore"):
            names = names_in(compile(text, "", "exec", dont_inherit=True))
    except (SyntaxError, ValueError):  # The worker reports this if the call imports the module.
        return set()
    found = {("", name) for name in names.attributes}
    for name in absolute_names(names.imports, package):
        while name:
            found.add((name, ""))
            name = _parent(name)
    return found


def _too_large(snapshot: Snapshot) -> BadParameter:
    sizes: Counter[str] = Counter()
    for name, source in snapshot.modules.items():
        sizes[name.partition(".")[0]] += len(source.text)
    largest = max(sizes, key=sizes.__getitem__)
    return BadParameter(
        f"The source of your modules travels with each function, and takes more than the limit of "
        f"{MOST_SNAPSHOT_BYTES >> 20} MiB. The largest is {largest!r}, with at least {format_size(sizes[largest])}. "
        f"Move data out of .py files, or set {INSTALLED_VARIABLE}={largest} so that pilots import it from their disk."
    )


class _Loaded(NamedTuple):
    """A module's source as it was when the script imported it, as far as that can be known."""

    stamp: _Stamp
    version: list[object]
    source: Source | None


class ScriptSources:
    """The snapshot of this process's modules. A loaded module keeps its source when its file is edited."""

    def __init__(self) -> None:
        self._loaded: dict[str, _Loaded] = {}
        self._wanted: set[str] = set()
        self._basis: object = None
        self._stamps: dict[str, _Stamp] = {}
        self._folders: list[str] = []
        self._snapshot = Snapshot({}, {})
        self._stored: Stored | None = None

    def snapshot(self, imports: Iterable[str], any_module: bool) -> Stored | None:
        """`imports` are the modules that a call imports. With `any_module` it computes their names."""
        # What an earlier call needed stays, since each new snapshot needs new workers.
        self._wanted.update(imports)
        folders = [each for each in map(os.path.abspath, map(str, sys.path)) if not is_installed(each)]
        if any_module:
            self._wanted.update(name for folder in folders for name in modules_in(folder))
        reloaded = [name for name in list(self._loaded) if self._has_new_source(name)]
        basis = len(sys.modules), len(self._wanted), folders
        if reloaded or basis != self._basis or not self.is_current():
            self._collect(folders)
            self._basis = basis
        return self._stored

    def is_current(self, modules: Iterable[str] | None = None) -> bool:
        """Whether the files that the script has not loaded are unchanged: all of them, or those of `modules`."""
        paths = self._stamps if modules is None else {path for name in modules for path in self._places_of(name)}
        return all(_stamp(path) == self._stamps[path] for path in paths if path in self._stamps)

    def _places_of(self, module: str) -> list[str]:
        """A module's file, or the folders in which it could appear."""
        if (source := self._snapshot.modules.get(module)) is not None:
            return [os.fsdecode(source.path)]
        if not (parent := _parent(module)):
            return self._folders
        if (source := self._snapshot.modules.get(parent)) is None:
            return list(map(os.fsdecode, self._snapshot.namespaces.get(parent, ())))
        folder, file = os.path.split(os.fsdecode(source.path))
        return [folder] if file == _PACKAGE_FILE else []

    def _collect(self, folders: list[str]) -> None:
        collector = _Collector(_find_unloaded)
        collector.stamps.update((folder, _stamp(folder)) for folder in folders)
        loaded = {name: paths for name in list(sys.modules) if (paths := own_locations(name))}
        self._loaded = {name: each for name, each in self._loaded.items() if name in loaded}
        for name, paths in loaded.items():
            if paths[0].endswith(".py"):
                if name not in self._loaded:
                    self._load(name, os.path.abspath(paths[0]))
                collector.add_source(name, self._loaded[name].source)
        for name, paths in loaded.items():
            if not paths[0].endswith(".py"):
                collector.add_namespace(name, paths)
            # A module that was loaded from a file by its path may have a dotted name and no package.
            while (name := _parent(name)) and name not in sys.modules:
                collector.snapshot.namespaces.setdefault(name, [])
        self._stored, self._stamps = collector.complete(self._wanted), collector.stamps
        self._folders, self._snapshot = folders, collector.snapshot

    def _load(self, name: str, path: str) -> None:
        self._loaded[name] = _Loaded(_stamp(path), _version(name), _read(path))

    def _has_new_source(self, name: str) -> bool:
        known, paths = self._loaded[name], own_locations(name)
        if not paths or _stamp(path := os.path.abspath(paths[0])) == known.stamp:
            return not paths
        if list(map(id, _version(name))) == list(map(id, known.version)):
            return False
        self._load(name, path)
        return True


def _version(module: str) -> list[object]:
    """Objects that a reload replaces. IPython's autoreload may replace only the code of the edited functions."""
    variables = members(module)
    own = [each for each in list(variables.values()) if isinstance(each, type) and each.__module__ == module]
    functions = (each for scope in (variables, *map(vars, own)) for each in list(scope.values()))
    return [variables.get("__spec__"), *(each.__code__ for each in functions if isinstance(each, FunctionType))]


def _find_unloaded(name: str) -> ModuleSpec | None:
    return None if name in sys.modules else find_spec(name)


def _find_loaded_or_not(name: str) -> ModuleSpec | None:
    return members(name).get("__spec__") or _find_unloaded(name)


def modules_in(folder: str) -> Iterator[str]:
    for entry in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        is_module = entry.endswith(".py") or os.path.isfile(os.path.join(folder, entry, _PACKAGE_FILE))
        if is_module and (name := entry.removesuffix(".py")).isidentifier():
            yield name


def read_again(snapshot: Snapshot, before: list[str], after: list[str]) -> Stored | None:
    """The same modules as their files are now. One whose file is not on this host keeps its source.

    `before` and `after` are the script's own folders on either side of the installed ones.
    """
    path = [*before, *(each for each in sys.path if is_installed(each)), *after]
    collector = _Collector(lambda name: PathFinder.find_spec(name, path))
    for name, source in snapshot.modules.items():
        collector.add_source(name, _read(os.fsdecode(source.path)) or source)
    collector.snapshot.namespaces.update(snapshot.namespaces)
    return collector.complete(())
