"""What makes two units with `cache` the same work."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pilot.launchers.files import SHARED_AREA, Item
from pilot.model.states import Action
from pilot.pickling import python_version

from .code import body_of, name_of
from .directives import UnitFile
from .drafts import Template
from .fingerprint import fingerprint, path_digest

if TYPE_CHECKING:
    from .connection import Connection

_COUNTED = ("executable", "arguments", "command", "kernel", "environment", "expand", "pre_exec", "post_exec")
_FILES = ("stdin", "stdout", "stderr")
_submitted: WeakKeyDictionary["Connection", defaultdict[str, Iterator[int]]] = WeakKeyDictionary()


class CacheKeys:
    """For the units of one template and function."""

    def __init__(self, connection: "Connection", template: Template, function: Any) -> None:
        self._connection, self._template, chosen = connection, template, template.chosen
        self._given = isinstance(chosen["cache"], str)
        if self._given:
            program = chosen.get("executable") or chosen.get("kernel") or ""
            common: object = chosen["cache"], program if function is None else name_of(function)
        else:
            common = (
                (python_version(), body_of(function)[0]) if function is not None else None,
                {name: chosen[name] for name in (*_COUNTED, *_FILES) if name in chosen},
                self._path(chosen["cwd"]) if "cwd" in chosen else None,
                [path_digest(path) for path in self._files_read()],
                [self._input(each) for each in chosen.get("input_staging", ())],
                [(each["source"], each["target"], str(each["action"])) for each in chosen.get("output_staging", ())],
                {(self._key_of(uid), int(need)) for uid, need in template.parents},
            )
        self._common = fingerprint(common, self._key_of)

    def key(self, arguments: object) -> str:
        own = b"" if self._given else fingerprint(arguments, self._key_of)
        return hashlib.blake2b(self._common + own, digest_size=16).hexdigest()

    def uid(self, manager: str, key: str) -> str:
        """The same for the n-th such unit of every run of a script, so that a resumed run meets its earlier units."""
        turn = next(_submitted.setdefault(self._connection, defaultdict(itertools.count))[key])
        return f"unit.{hashlib.blake2b(f'{manager} {key} {turn}'.encode(), digest_size=10).hexdigest()}"

    def lacks_output(self) -> bool:
        fetched = [
            each for each in self._template.chosen.get("output_staging", ()) if each["action"] == Action.TRANSFER
        ]
        targets = [Item(each["source"], each["target"]).destination for each in fetched]
        return not all(os.path.exists(self._path(target)) for target in targets if not target.startswith(SHARED_AREA))

    def _key_of(self, uid: str) -> str:
        """A unit without `cache` may do something else each time, so it equals only itself."""
        record = self._connection.lookup(uid)
        return (record and record.cache_key) or uid

    def _path(self, path: str) -> str:
        return os.path.join(self._template.folder, os.path.expanduser(path))

    def _files_read(self) -> list[str]:
        """The program and its standard input, where this host can tell which files they are."""
        chosen = self._template.chosen
        folder = self._path(chosen["cwd"]) if "cwd" in chosen else ""
        paths = [os.path.join(folder, chosen[name]) for name in ("executable", "stdin") if name in chosen]
        return [path for path in paths if os.path.isabs(path)]

    def _input(self, directive: dict[str, Any]) -> object:
        source, target = directive["source"], directive["target"]
        if isinstance(source, UnitFile):
            return self._key_of(source.unit), source.name, target
        here = os.path.isabs(source) or (directive["action"] == Action.TRANSFER and not source.startswith(SHARED_AREA))
        return path_digest(self._path(source)) if here and os.path.exists(self._path(source)) else source, target
