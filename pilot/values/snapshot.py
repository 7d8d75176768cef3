"""A snapshot: the source of the user's own modules as it was at submit, and the importer that serves it to a worker."""

import io
import linecache
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType

import msgspec


class Source(msgspec.Struct, frozen=True, array_like=True):
    """One module's file."""

    path: bytes
    text: bytes


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    """Part of the stored format: a new field goes last and has a default."""

    modules: dict[str, Source]
    namespaces: dict[str, list[bytes]]  # These are the folders of packages without an `__init__.py`.


read_snapshot = msgspec.msgpack.Decoder(Snapshot).decode


class SnapshotLoader(SourceFileLoader):
    """Loads a module from its stored source. `__file__` is the original path, so data files beside it are found."""

    def __init__(self, name: str, source: Source, on_import: Callable[[], None]) -> None:
        super().__init__(name, os.fsdecode(source.path))
        self.text, self._on_import = source.text, on_import
        self.has_run = False

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.has_run = True
        self._on_import()

    def get_data(self, path: str) -> bytes:
        return self.text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        # Tracebacks must show these lines and not the file's, and the bytecode cache on disk may be of an edit.
        lines = io.StringIO(decode_source(self.text)).readlines()
        linecache.cache[self.path] = len(self.text), None, lines, self.path
        return compile(self.text, self.path, "exec", dont_inherit=True)


class SnapshotFinder:
    """Finds the modules of a snapshot before any other importer is asked."""

    def __init__(self, snapshot: Snapshot, on_import: Callable[[], None]) -> None:
        """`on_import` is called each time that one of the modules has run."""
        self._snapshot, self._on_import = snapshot, on_import

    def install(self) -> None:
        # The worker may have loaded a standard module of the same name, and keeps its own reference to that.
        for name in self._snapshot.modules.keys() & sys.modules.keys():
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self._snapshot.modules.get(name)) is not None:
            loader = SnapshotLoader(name, source, self._on_import)
            return spec_from_file_location(name, loader.path, loader=loader)
        if (folders := self._snapshot.namespaces.get(name)) is None:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(map(os.fsdecode, folders))
        return spec
