"""What makes two units with `cache` the same work.

A key has two halves: the call's, and that of all the rest, which a retry can work out anew without loading the call.
"""

import hashlib
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.msgpack import encode

from pilot.client.connection.connection import Connection
from pilot.client.describe.directives import UnitFile
from pilot.client.submit.code.packer import PackedFunction
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import body_of, name_of
from pilot.model.states import UNFINISHED, Action
from pilot.staging.digests import path_digest
from pilot.staging.local import SHARED_AREA, Item, locate

from .call_digest import CallDigest
from .fingerprint import fingerprint

_COUNTED = ("executable", "arguments", "command", "kernel", "environment", "expand", "pre_exec", "post_exec")
_FILES = ("stdin", "stdout", "stderr", "cleanup")
_HALF = 24


class _Run:
    """What one process has submitted to a Session."""

    def __init__(self, connection: Connection) -> None:
        self.turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # by key
        self.work_by_text: dict[str, bytes | None] = {}  # the first work under each text key; None after a warning
        # The service keeps an unfinished unit and its parents as they are, even if a retry has made them other work.
        connection.mirror.fold()
        records = connection.store.records
        kept = list(records.units(state=[str(state) for state in UNFINISHED]))
        kept += records.units_named({uid for unit in kept for uid, _ in unit.parents})
        self.kept_keys = {unit.uid: unit.cache_key for unit in kept if unit.cache_key}


_runs: WeakKeyDictionary[Connection, _Run] = WeakKeyDictionary()


def unique() -> str:
    """Stands for what cannot be known, and so matches nothing."""
    return os.urandom(_HALF // 2).hex()


class CacheKeys:
    """For the units of one template and function. `renewed` has keys that the records do not show yet, by uid."""

    def __init__(
        self,
        connection: Connection,
        manager: str,
        template: Template,
        function: Any = None,
        renewed: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, self._manager, self._template, chosen = connection, manager, template, template.chosen
        self._renewed, self._given = renewed or {}, isinstance(chosen["cache"], str)
        self._function = function
        self._call: CallDigest | None = None
        if self._given:
            code: object = function and name_of(function)
            rest: object = chosen["cache"], chosen.get("executable") or chosen.get("kernel")
        else:
            code = None
            rest = (
                {name: chosen[name] for name in (*_COUNTED, *_FILES) if name in chosen},
                self._path(chosen["cwd"]) if "cwd" in chosen else None,
                [path_digest(path) for path in self._files_read()],
                list(self._inputs()),
                [(each["source"], each["target"], str(each["action"])) for each in chosen.get("output_staging", ())],
                {(self._key_of(uid), int(need)) for uid, need in template.parents},
            )
        self._code, self._rest = fingerprint(code, self._key_of), fingerprint(rest, self._key_of)

    def key(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], inputs: Iterable[str], packed: PackedFunction | None
    ) -> str:
        """`inputs` are the units among the arguments, and `packed` is the function as the unit will have it."""
        if self._given:
            self._warn_if_shared(key := self.renew(_half(self._code), inputs), args, kwargs)
            return key
        if packed is None:
            return self.renew(_half(self._code + fingerprint((args, dict(kwargs)), self._key_of)), inputs)
        if self._call is None or self._call.packed is not packed:
            environment = self._template.chosen.get("environment", ())
            self._call = CallDigest(body_of(self._function)[0], packed, self._key_of, environment)
        return self.renew(_half(self._call.of(args, kwargs)), inputs)

    @property
    def may_run_other_code(self) -> bool:
        """Whether the latest call takes modules or settings from its pilot's host, which need not be its key's."""
        return self._call is not None and self._call.packed.released and not self._call.self_contained

    @property
    def _run(self) -> _Run:
        return _runs.get(self._connection) or _runs.setdefault(self._connection, _Run(self._connection))

    def _warn_if_shared(self, key: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        chosen, seen = self._template.chosen, self._run.work_by_text
        if seen.get(key, b"") is None:
            return
        given = args, sorted(kwargs.items()), chosen.get("command"), chosen.get("arguments")
        if seen.setdefault(key, work := fingerprint(given, self._key_of)) != work:
            seen[key] = None
            warnings.warn(
                f"Units with different arguments have cache={chosen['cache']!r}, so they all get the first one's "
                "outcome: the text replaces the arguments in the key. Use cache=True, or put them into the text.",
                stacklevel=1,
            )

    def renew(self, key: str, inputs: Iterable[str]) -> str:
        """The key for the same call as `key` has, with this template, and with files and parents as they are now."""
        parents = [] if self._given else sorted(map(self._key_of, inputs))
        return key[:_HALF] + _half(self._rest + " ".join(parents).encode())

    def uid(self, key: str) -> str:
        """The same for the n-th such unit of every run of a script, so that a resumed run meets its earlier units."""
        run = self._run
        names = (f"{self._manager} {key} {turn}".encode() for turn in run.turns[key])
        uids = (f"unit.{hashlib.blake2b(name, digest_size=10).hexdigest()}" for name in names)
        return next(uid for uid in uids if run.kept_keys.get(uid, key) == key)

    def _key_of(self, uid: str) -> str:
        """A unit without `cache` may do something else each time, so it equals only itself, until a retry alters it."""
        if uid in self._renewed:
            return self._renewed[uid]
        if (record := self._connection.lookup(uid)) is None:
            return uid
        return record.cache_key or uid + _half(encode(record.work))

    def _path(self, path: str) -> str:
        return os.path.join(self._template.folder, os.path.expanduser(path))

    def _files_read(self) -> list[str]:
        """The program and its standard input, where this host can tell which files they are."""
        chosen = self._template.chosen
        folder = self._path(chosen["cwd"]) if "cwd" in chosen else ""
        paths = [os.path.join(folder, chosen[name]) for name in ("executable", "stdin") if name in chosen]
        return [path for path in paths if os.path.isabs(path)]

    def _inputs(self) -> Iterator[object]:
        """In the order in which they are staged, since one may take what another has brought."""
        directives, brought = self._template.chosen.get("input_staging", ()), set()
        for each in sorted(directives, key=lambda each: each["action"] != Action.TRANSFER):
            source, target, transfer = each["source"], each["target"], each["action"] == Action.TRANSFER
            item = Item(source.name if isinstance(source, UnitFile) else source, target)
            if isinstance(source, UnitFile):
                contents: object = self._key_of(source.unit), source.name
            elif not transfer and source != item.destination and os.path.normpath(source) in brought:
                contents = source
            else:
                found = {path_digest(path) for path in self._copies(item, transfer) if os.path.exists(path)}
                contents = found.pop() if len(found) == 1 else unique()
            brought.add(os.path.normpath(item.destination))
            yield contents, target, item.name if os.path.basename(target) in ("", ".", "..") else None

    def _copies(self, item: Item, transfer: bool) -> list[str]:
        """Where on this host the source may be read from; nowhere, if it may be read on another."""
        mirror, shared = self._connection.mirror, item.source.startswith(SHARED_AREA)
        if transfer and not shared:
            return [self._path(item.source)]
        specs = [each.spec for each in mirror.pilot_records() if each.live and self._manager in each.serves]
        if any("://" in spec.resource for spec in specs + [rule.spec for rule in mirror.managers[self._manager].rules]):
            return []
        if shared:
            return [locate(item.source, "", each.root) for each in mirror.pilot_records() if each.root]
        beside = self._path(os.path.join(self._template.chosen.get("cwd", ""), item.source))
        return [beside if item.source != item.destination and os.path.exists(beside) else self._path(item.source)]


def _half(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_HALF // 2).hexdigest()
