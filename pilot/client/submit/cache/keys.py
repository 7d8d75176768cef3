"""What makes two units with `cache` the same work.

A key has two halves: the call's, and that of all the rest, which a retry can work out anew without loading the call.
"""

import hashlib
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection.connection import Connection
from pilot.client.describe.directives import UnitFile
from pilot.client.submit.code.packer import PackedFunction
from pilot.client.submit.declared import declared_files, index_names
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import body_of, name_of
from pilot.model.records import Files, Pilot
from pilot.model.states import UNFINISHED, Action, State
from pilot.model.work import settings_of
from pilot.staging.digests import ABSENT, path_digest
from pilot.staging.local import SHARED_AREA, Item, locate, output_item
from pilot.staging.traces import program_files, stream_files

from .call_digest import CallDigest
from .fingerprint import fingerprint

_COUNTED = ("executable", "arguments", "command", "kernel", "environment", "expand", "pre_exec", "post_exec")
_SURROUNDINGS = ("container", "scratch")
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
        self.kept_done = {unit.uid for unit in kept if unit.state is State.DONE}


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
        self._settings = settings_of(template.settings)
        self._programs: list[bytes] = []  # the digests of the executable, stdin and container image
        self._sources: dict[int, bytes] = {}  # the digests of staged inputs, by position
        # The keys have used these units: those that are traced, and those that are parents.
        self._traced, self._parents = set[str](), {uid for uid, _ in template.parents}
        self._counted: set[str] = set()  # the units that count in the latest key
        self._in_function: set[str] = set()  # those that the function holds, which count in every key
        if self._given:
            code: object = function and name_of(function)
            rest: object = chosen["cache"], chosen.get("executable") or chosen.get("kernel")
        else:
            code = None
            # One that is among the `inputs` may not be written yet. Its contents count through the trace.
            self._programs = [
                b"" if path in self._settings.inputs else path_digest(path) for path in program_files(self._settings)
            ]
            rest = (
                {name: chosen[name] for name in (*_COUNTED, *_FILES, *_SURROUNDINGS) if name in chosen},
                self._path(chosen["cwd"]) if "cwd" in chosen else None,
                self._programs,
                list(self._inputs()),
                [(each["source"], each["target"], str(each["action"])) for each in chosen.get("output_staging", ())],
                {(self._key_of(uid), int(need)) for uid, need in template.parents},
            )
        self._code, self._rest = fingerprint(code, self._key_of), fingerprint(rest, self._key_of)

    def key(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], inputs: Iterable[str], packed: PackedFunction | None
    ) -> str:
        """`inputs` are the units among the arguments, and `packed` is the function as the unit will have it."""
        self._counted = set()
        if self._given:
            self._warn_if_shared(key := self.renew(_half(self._code), inputs), args, kwargs)
            return key
        if packed is None:
            return self.renew(_half(self._code + fingerprint((args, dict(kwargs)), self._key_of)), inputs)
        if self._call is None or self._call.packed is not packed:
            environment = self._template.chosen.get("environment", ())
            self._call = CallDigest(body_of(self._function)[0], packed, self._key_of, environment)
            self._in_function = self._counted.copy()
        return self.renew(_half(self._call.of(args, kwargs)), inputs)

    def held(self, inputs: Iterable[str]) -> tuple[str, ...] | None:
        """The units that count in the latest key, and that the call gets as handles and not as results."""
        return None if self._given else tuple(sorted(self._in_function | self._counted.difference(inputs)))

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

    def with_files(self, key: str, template: Template, inputs: Collection[str]) -> tuple[str, Files | None]:
        """A unit's key with the paths that `template` declares, and what the service needs to know of its files."""
        settings, declared = self._settings, template.declared
        if declared:
            key = key[:_HALF] + _half(f"{key} {declared!a}".encode())
        self._parents.update(inputs)
        if not self._given and not self._traced <= self._parents:
            # The function holds a unit that it does not wait for, so nothing can tell what that unit will have read.
            key = key[:_HALF] + unique()
        # The program may be made by an earlier unit, or be another one on the pilot's host.
        has_path = "/" in (settings.executable or "/") or settings.stdin or settings.container
        unknown = any(self._has_remote_pilots() if digest != ABSENT else has_path for digest in self._programs)
        traced = bool(declared or unknown or (self._traced and not self._given))
        targets = [output_item(each, settings.folder, "", "", None).expanded() for each in settings.output_staging]
        delivers = [*(_delivered_name(item) for item in targets), *stream_files(settings)]
        if not (traced or delivers or self._sources or self._programs):
            return key, None
        return key, replace(
            declared_files(declared),
            delivers=index_names(path for path in delivers if not path.startswith("/dev/")),
            sources=self._sources,
            programs={} if unknown else dict(enumerate(self._programs)),
            traced=traced,
        )

    def uid(self, key: str, files: Files | None) -> str:
        """The same for the n-th such unit of every run of a script, so that a resumed run meets its earlier units."""
        run, traced = self._run, files is not None and files.traced
        if traced and self._settings.input_staging:
            return self._connection.new_unit_uid()  # The earlier unit's sandbox has what it made of other inputs.
        # A unit that the service keeps as it is may have read other contents, or its outputs may have been replaced.
        unfit = run.kept_keys if traced else run.kept_done if files is not None and files.delivers else ()
        names = (f"{self._manager} {key} {turn}".encode() for turn in run.turns[key])
        uids = (f"unit.{hashlib.blake2b(name, digest_size=10).hexdigest()}" for name in names)
        return next(uid for uid in uids if run.kept_keys.get(uid, key) == key and uid not in unfit)

    def _key_of(self, uid: str) -> str:
        """A unit without `cache` may do something else each time, so it equals only itself, until a retry alters it."""
        self._counted.add(uid)
        record = self._connection.lookup(uid)
        if record is not None and record.files is not None and record.files.traced:
            self._traced.add(uid)
        if uid in self._renewed or record is None:
            return self._renewed.get(uid, uid)
        return record.cache_key or uid + _half(encode(record.work))

    def _path(self, path: str) -> str:
        return os.path.join(self._template.folder, os.path.expanduser(path))

    def _has_remote_pilots(self) -> bool:
        mirror = self._connection.mirror
        specs = [each.spec for each in self._pilots()] + [rule.spec for rule in mirror.managers[self._manager].rules]
        return any("://" in spec.resource for spec in specs)

    def _pilots(self) -> list[Pilot]:
        return [each for each in self._connection.mirror.pilot_records() if each.live and self._manager in each.serves]

    def _inputs(self) -> Iterator[object]:
        """In the order in which they are staged, since one may take what another has brought."""
        directives, brought = self._template.chosen.get("input_staging", ()), set()
        for position, each in sorted(enumerate(directives), key=lambda pair: pair[1]["action"] != Action.TRANSFER):
            source, target, transfer = each["source"], each["target"], each["action"] == Action.TRANSFER
            item = Item(source.name if isinstance(source, UnitFile) else source, target)
            if isinstance(source, UnitFile):
                contents: object = self._key_of(source.unit), source.name
            elif not transfer and source != item.destination and os.path.normpath(source) in brought:
                contents = source
            else:
                found = {path_digest(path) for path in self._copies(item, transfer) if os.path.exists(path)}
                if len(found) == 1:
                    self._sources[position] = found.pop()
                contents = self._sources.get(position) or unique()
            brought.add(os.path.normpath(item.destination))
            yield contents, target, item.name if os.path.basename(target) in ("", ".", "..") else None

    def _copies(self, item: Item, transfer: bool) -> list[str]:
        """Where on this host the source may be read from; nowhere, if it may be read on another."""
        mirror, shared = self._connection.mirror, item.source.startswith(SHARED_AREA)
        if transfer and not shared:
            return [self._path(item.source)]
        if self._has_remote_pilots():
            return []
        if shared:
            return [locate(item.source, "", each.root) for each in mirror.pilot_records() if each.root]
        beside = self._path(os.path.join(self._template.chosen.get("cwd", ""), item.source))
        return [beside if item.source != item.destination and os.path.exists(beside) else self._path(item.source)]


def _delivered_name(item: Item) -> str:
    """Different files that are staged into one folder do not replace each other."""
    target = os.path.normpath(item.destination)
    goes_inside = os.path.basename(target) != item.name and os.path.isdir(target)
    return os.path.join(target, item.name) if goes_inside else target


def _half(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_HALF // 2).hexdigest()
