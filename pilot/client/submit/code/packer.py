"""Packs a function with all that travels beside it, and does so only once while none of that has changed."""

import os
import pickle
import sys
import threading
import time
import warnings
from typing import Any, NamedTuple

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection.connection import Connection
from pilot.launchers.environment import SubmitEnvironment
from pilot.model.features import Feature
from pilot.model.records import Blob
from pilot.store.blobs import content_blob
from pilot.system.state_folder import write_private
from pilot.values import packed, pickling, script_settings, worker_state
from pilot.values.own_modules import is_own, members
from pilot.values.picklers import SCRIPT, References, definition_name
from pilot.values.script_settings import ScriptSettings, SettingsWatch

from .module_state import BY_COMPUTED_IMPORT, ModuleState
from .script_function import Bindings, pickle_function
from .sources import ScriptSources, Stored, may_be_unloaded_own

_MOST_KEPT, _MOST_KEPT_BYTES = 256, 1 << 20
_KEPT_SECONDS = 0.5  # After this time the files and the versions of the Session's processes are checked again.

Needed = frozenset[tuple[str, str]]


class PackedFunction(NamedTuple):
    """A function is always a blob: however small it is, a million units should not each hold a copy."""

    blob: Blob
    blobs: dict[Blob, bytes]  # These are the function's blob and its snapshot's, if it has one.
    covers: References  # Arguments may refer to these.
    state: ModuleState
    snapshot: bytes | None  # The snapshot is encoded.
    released: bool = False  # If the function is in the first release's form, the arguments must be too.


class _Reached(NamedTuple):
    state: ModuleState
    imports: list[str]  # The call may import these modules when it runs.
    any_import: bool  # The call computes modules' names.


class _Kept(NamedTuple):
    function: Any  # Holding the function keeps its id from passing to another.
    until: float
    lineage: worker_state.Lineage
    settings: SettingsWatch
    bindings: Bindings
    reached: _Reached
    packed: PackedFunction


class _Packer:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._kept: dict[tuple[int, str, Needed], _Kept] = {}
        self._reached: dict[Needed, _Reached] = {}
        self._classes: References = set()
        self._names_sent: set[str] = set()  # These are names of the script's variables.
        self.sources = ScriptSources()
        self._snapshot: Stored | None = None
        self._snapshot_basis: tuple[float, int, list[str]] = 0.0, 0, []
        self._settings: dict[str, tuple[float, SettingsWatch, ScriptSettings | None]] = {}  # The keys are managers.

    def renew_lock(self) -> None:
        """Another thread may have held the lock at a fork."""
        self._lock = threading.RLock()

    def kept(self, function: Any, manager: str, needed: Needed) -> PackedFunction | None:
        """What `pack` gave a moment ago, if it would give the same now."""
        kept = self._kept.get((id(function), manager, needed))
        if kept is None or time.monotonic() >= kept.until or not kept.bindings.hold():
            return None
        if kept.lineage is not worker_state.lineage or not kept.settings.holds():
            return None
        return kept.packed if kept.reached.state.is_current() and self._imports_hold(kept.reached) else None

    def classes_sent(self) -> References:
        """The user's classes that earlier calls could reach."""
        return self._classes.copy()

    def pack(
        self, function: Any, plain: Any, sent: object, connection: Connection, manager: str, needed: Needed
    ) -> PackedFunction:
        """`sent` is what is pickled for `function`, and `plain` is what that loads as. Raises PicklingError."""
        with self._lock:
            lineage = worker_state.lineage_under(manager)
            watch, settings = self._current_settings(connection, manager)
            own = {name for name in [definition_name(function)] if name and is_own(name[0])}
            found: list[_Reached] = []
            with pickling.refusing(lambda error: pickle.PicklingError(str(error))):
                save = connection.store.files.save
                pickled = pickle_function(sent, {*needed, *own}, lambda each: self._reach(each, found).state, save)
            reached, snapshot = found[-1], self._current_snapshot(found[-1])
            if worker_state.ticket_path is None:  # A worker serves one snapshot.
                lineage = replace(lineage, script=f"{lineage.script}.{snapshot[0].key if snapshot else ''}")
            if settings is None:
                blob = content_blob(data := pickling.pack(sent, lineage))
                return PackedFunction(blob, {blob: data}, set(), reached.state, snapshot and snapshot[1], released=True)
            variables, name = reached.state.variables, snapshot and snapshot[0]
            stored = packed.Packed(packed.python_version(), [], memoryview(pickled), lineage, settings, variables, name)
            stored.assigned, stored.deleted = reached.state.assigned, self._deleted_names(reached.state.references)
            stored.on_import = reached.state.reaches_any_module
            data = encode(stored)
            blobs = dict([(blob := content_blob(data), data), *([snapshot] if snapshot else [])])
            result = PackedFunction(blob, blobs, reached.state.references, reached.state, snapshot and snapshot[1])
            self._note_classes(reached.state)
            script_names = [name for module, name in result.covers if module == SCRIPT]
            bindings = Bindings(plain if sent is plain else function, script_names)
            if bindings.complete and "" not in script_names and len(pickled) <= _MOST_KEPT_BYTES:
                if len(self._kept) >= _MOST_KEPT:
                    self._kept.clear()
                until = time.monotonic() + _KEPT_SECONDS
                self._kept[id(function), manager, needed] = _Kept(
                    function, until, worker_state.lineage, watch, bindings, reached, result
                )
            return result

    def _reach(self, references: References, found: list[_Reached]) -> _Reached:
        key = frozenset(references)
        if (reached := self._reached.get(key)) is None or not self._still_reaches(reached):
            if len(self._reached) >= _MOST_KEPT or sum(each.state.size for each in self._reached.values()) > 64 << 20:
                self._reached.clear()
            state = ModuleState(references)
            imports = sorted(module for module, name in state.references if not name and may_be_unloaded_own(module))
            reached = self._reached[key] = _Reached(state, imports, bool(state.references & BY_COMPUTED_IMPORT))
            self._snapshot_basis = 0.0, 0, []  # A module may have been reloaded.
        found.append(reached)
        return reached

    def _still_reaches(self, reached: _Reached) -> bool:
        state = reached.state
        return state.module_count == len(sys.modules) and self._imports_hold(reached) and state.is_current()

    def _imports_hold(self, reached: _Reached) -> bool:
        """A plain call would import a file as it is now, so such a call cannot wait for the next look at the files."""
        if reached.any_import:
            return self.sources.is_current()
        return not reached.imports or self.sources.is_current(reached.imports)

    def _current_snapshot(self, reached: _Reached) -> Stored | None:
        if worker_state.ticket_path is not None:
            return worker_state.snapshot
        until, *basis = self._snapshot_basis
        if time.monotonic() >= until or basis != [len(sys.modules), sys.path] or not self._imports_hold(reached):
            self._snapshot = self.sources.snapshot(reached.imports, reached.any_import)
            self._snapshot_basis = time.monotonic() + _KEPT_SECONDS, len(sys.modules), sys.path.copy()
        return self._snapshot

    def _current_settings(self, connection: Connection, manager: str) -> tuple[SettingsWatch, ScriptSettings | None]:
        """The settings are None if the service or a pilot runs a version of Pilot that cannot use them."""
        if (known := self._settings.get(manager)) and time.monotonic() < known[0] and known[1].holds():
            return known[1:]
        watch = SettingsWatch()
        if connection.peers.support(Feature.CODE_SNAPSHOTS, manager, connection.mirror.pilot_records()):
            argv = [connection.address.conceal(str(each)) for each in sys.argv]
            settings = script_settings.capture(argv, _private_file(connection))
        else:
            settings = None
            warnings.warn(
                f"The Session {connection.store.uid!r} has a service or pilot of an earlier version of Pilot. "
                "Its calls import your modules from disk when they run, so do not edit those meanwhile.",
                stacklevel=1,
            )
        if len(self._settings) >= _MOST_KEPT:
            self._settings.clear()
        self._settings[manager] = time.monotonic() + _KEPT_SECONDS, watch, settings
        return watch, settings

    def _deleted_names(self, references: References) -> list[str]:
        """The variables that this call mentions and the script has deleted, which a worker may have from earlier."""
        self._names_sent.update(name for module, name in references if module == SCRIPT and name in members(SCRIPT))
        return sorted(name for name in self._names_sent if name not in members(SCRIPT) and ("", name) in references)

    def _note_classes(self, state: ModuleState) -> None:
        script = members(SCRIPT)
        self._classes.update(filter(None, map(definition_name, state.classes)))
        self._classes.update(
            (module, name)
            for module, name in state.references
            if module == SCRIPT and isinstance(script.get(name), type)
        )


def _private_file(connection: Connection) -> bytes | None:
    """Write the script's environment and its multiprocessing key, which are secrets, where only the user can read."""
    if worker_state.settings is not None:
        return worker_state.settings.private
    process = sys.modules.get("multiprocessing.process")
    key = None if process is None else bytes(process.current_process().authkey)
    data = pickle.dumps((SubmitEnvironment.capture(connection.address).environment, key))
    if not (path := connection.folder / "environments" / content_blob(data).key).exists():
        write_private(path, data)
    return os.fsencode(path)


packer = _Packer()
os.register_at_fork(after_in_child=packer.renew_lock)
