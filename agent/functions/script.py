"""Makes a worker like the script that submitted its calls: its `__main__`, modules, settings and environment."""

import contextlib
import os
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import msgspec

from pilot.model.errors import PilotException
from pilot.store.value_files import Location
from pilot.values import pickling, worker_state
from pilot.values.packed import check_python, read_packed
from pilot.values.scope import scope
from pilot.values.script_settings import SettingsFollower, changeable_by_imports, raw_environment
from pilot.values.snapshot import SnapshotFinder, read_snapshot

from .import_hooks import when_imported
from .results import WorkerFiles

if TYPE_CHECKING:
    from pilot.values.module_variables import VariableFollower

    from .initialized import Initialized

# These describe the script's own job or slots, which are not the worker's.
_OF_THE_JOB = ("PILOT_", "SLURM_", "PMI", "OMPI_", "PWD", "GPU_DEVICE_ORDINAL")


class StoredFunction:
    """A function that the agent has sent, with its own copy of the script's variables."""

    def __init__(self, data: bytes) -> None:
        self.data, self.packed = data, read_packed(data)
        self.function: Callable[..., Any] | None = None
        self.variables: dict[str, Any] = {}
        self.was_loaded = False
        self.class_fills: list[Callable[[], object]] = []


class Script:
    def __init__(self, own_environment: Collection[str]) -> None:
        """`own_environment` names the environment variables that Pilot sets for this worker."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        self.globals = scope.script = vars(main)
        self._own_environment = own_environment
        self._current: StoredFunction | None = None
        self._settings, self._environment = SettingsFollower(), _EnvironmentFollower(own_environment)
        self._variables: VariableFollower | None = None
        self._following = False
        self.files: WorkerFiles | None = None
        self._initialized: Initialized | None = None
        when_imported("multiprocessing.spawn", self._prepare_children)

    def use_snapshot(self, stored: StoredFunction, data: bytes) -> None:
        """Import the user's modules from the snapshot that came with a function. A worker serves only one."""
        assert stored.packed.snapshot is not None
        worker_state.snapshot = stored.packed.snapshot, data
        SnapshotFinder(read_snapshot(data), self._on_import).install()

    def initialize(self, stored: StoredFunction) -> str | None:
        """Run an Executor's initializer. Return the folder that it has changed to, if any."""
        from .initialized import Initialized  # It loads cloudpickle, which a plain call may not need.

        self._initialized = Initialized(self.function(stored), stored.variables, stored.packed.variables)
        if self._variables is not None:
            self._variables.keep_patches()
        return self._initialized.folder

    def construct(self, build: Callable[[], object]) -> None:
        """Run the present function as an actor's constructor. The variables that came with it are the actor's own."""
        from .initialized import Initialized

        assert self._current is not None
        self._initialized = Initialized(build, self._current.variables, self._current.packed.variables)
        if self._variables is not None:
            self._variables.keep_patches()

    def function(self, stored: StoredFunction) -> Callable[..., Any]:
        """The function, with all else as it was in the script when the call was submitted."""
        if stored is self._current and stored.function is not None:
            return stored.function
        earlier, self._current = self._current, None
        if earlier is not None and earlier.function is not None:
            earlier.variables = {name: self.globals[name] for name in earlier.variables if name in self.globals}
        function = self._load(stored) if stored is earlier else self._switch_to(stored)
        self._current = stored
        return function

    def _switch_to(self, stored: StoredFunction) -> Callable[..., Any]:
        check_python(packed := stored.packed)
        if packed.snapshot is not None and worker_state.snapshot is None:
            raise PilotException("this pilot's agent is of an earlier version of Pilot. Start a new pilot")
        assert packed.lineage is not None
        worker_state.lineage, worker_state.settings = packed.lineage, packed.settings
        if packed.settings is None:
            pickling.extend_path(packed)
            return self._load(stored)
        self._settings.before_imports(packed.settings)
        self._environment.follow(packed.settings.private)
        for name in packed.deleted:
            if self._initialized is None or name not in self._initialized.names:
                self.globals.pop(name, None)
        if self._variables is not None:
            self._variables.undo_patches(packed.variables)
        modules, environment = len(sys.modules), raw_environment.copy()
        # Only the first load of a function imports modules.
        before, stored.was_loaded = None if stored.was_loaded else changeable_by_imports(), True
        # The script has imported these modules already, perhaps before it made warnings errors.
        is_strict = any(each[0] == "error" for each in warnings.filters)
        with warnings.catch_warnings(action="ignore") if is_strict else contextlib.nullcontext():
            function = self._load(stored)
            if packed.variables:
                self._follow_variables(stored)
        if self._variables is not None:
            self._variables.clear_stale_caches()
        if imported := len(sys.modules) != modules:
            self._environment.overrule_imports(environment)
        self._settings.after_imports(packed.settings, before if imported else None)
        return function

    def _load(self, stored: StoredFunction) -> Callable[..., Any]:
        if self._initialized is None:
            return self._unpickle(stored)
        function = self._initialized.load(lambda: self._unpickle(stored))
        stored.function = stored.function and function
        return function

    def _unpickle(self, stored: StoredFunction) -> Callable[..., Any]:
        if (function := stored.function) is not None:
            self.globals.update(stored.variables)
            for fill in stored.class_fills:
                fill()
            return function
        scope.class_fills = stored.class_fills = []
        try:
            function, stored.variables = pickling.load_function(stored.packed)
        finally:
            scope.class_fills = deque(maxlen=0)  # type: ignore[assignment]
        # Globals last from call to call, as a module's do. A closure or an object is a fresh copy each time.
        if isinstance(function, FunctionType) and function.__closure__ is None:
            stored.function = function
        return function

    def _follow_variables(self, stored: StoredFunction) -> None:
        from pilot.values import module_variables  # It loads `ast` and `argparse`, which most calls do not need.

        self._variables = self._variables or module_variables.VariableFollower(self._own_environment)
        variables, packed = stored.packed.variables, stored.packed
        if self._initialized is not None:
            variables = self._initialized.without_kept(variables)
        modules = 0
        while modules != len(sys.modules):  # Loading a variable may import more modules.
            modules = len(sys.modules)
            due = module_variables.of_imported_modules(variables) if packed.on_import else variables
            self._variables.follow(due, packed.assigned)

    def _on_import(self) -> None:
        """Set the variables of a module that the running call has just imported."""
        if (stored := self._current) is not None and stored.packed.on_import and not self._following:
            self._following = True
            try:
                self._follow_variables(stored)
            finally:
                self._following = False

    def _prepare_children(self, spawn: Any) -> None:
        spawn.get_preparation_data = partial(self._for_child, spawn.get_preparation_data)

    def _for_child(self, standard: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        """A process that multiprocessing spawns would run the script's file again. It gets the call's copy instead."""
        data = {key: value for key, value in standard(name).items() if not key.startswith("init_main")}
        if self._current is not None:
            snapshot = worker_state.snapshot and worker_state.snapshot[1]
            data["pilot"] = _ChildSetup(
                snapshot, self._current.data, list(self._own_environment), self.files and self.files.location
            )
        return data


class _ChildSetup:
    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_child, self._arguments


def _set_up_child(snapshot: bytes | None, function: bytes, own_environment: list[str], files: Location | None) -> None:
    try:
        if files is not None:
            WorkerFiles(files)
        script, stored = Script(own_environment), StoredFunction(function)
        if snapshot is not None:
            script.use_snapshot(stored, snapshot)
        script.function(stored)
    except Exception:  # The child may need none of it, and a pool replaces a child that dies here for ever.
        sys.excepthook(*sys.exc_info())


class _EnvironmentFollower:
    """Sets the variables in which the script differs from the environment that the pilot was started from.

    A variable that Pilot, the batch system or `pre_bootstrap` has set for this worker keeps that value.
    """

    def __init__(self, own: Collection[str]) -> None:
        self._own, self._start = own, dict(os.environ)
        self._path: bytes | None = None
        self._changes: dict[str, str | None] = {}
        self._inherited: dict[str, str] = {}  # These are the script's variables that this worker follows.

    def follow(self, path: bytes | None) -> None:
        if path is None or path == self._path or worker_state.ticket_path is None:
            return
        self._path = path
        with contextlib.suppress(FileNotFoundError, PermissionError):  # The files are on another host.
            script, key = pickle.loads(_read(path))
            if key is not None:
                # A `multiprocessing.Manager` demands the script's key.
                when_imported("multiprocessing.process", lambda it: setattr(it.current_process(), "authkey", key))
            if origin := msgspec.msgpack.decode(_read(worker_state.ticket_path))["spec"].get("origin"):
                self._apply(pickle.loads(_read(origin))[0], script)

    def overrule_imports(self, before: dict[bytes, bytes]) -> None:
        """A module may have set a variable while it was imported, which the script went on to change."""
        for name, _ in raw_environment.items() - before.items():
            if (value := self._inherited.get(os.fsdecode(name))) is not None:
                os.environ[os.fsdecode(name)] = value

    def _apply(self, origin: dict[str, str], script: dict[str, str]) -> None:
        differing = (name for name in origin.keys() | script.keys() if origin.get(name) != script.get(name))
        changes = {name: script.get(name) for name in differing if self._is_inherited(name, origin)}
        for name, value in ({name: origin.get(name) for name in self._changes} | changes).items():
            if value is None:
                os.environ.pop(name, None)
            elif name not in self._changes or value != self._changes[name]:
                os.environ[name] = value
        self._changes = changes
        self._inherited = {name: value for name, value in script.items() if self._is_inherited(name, origin)}

    def _is_inherited(self, name: str, origin: dict[str, str]) -> bool:
        of_the_job = name in self._own or name.startswith(_OF_THE_JOB) or name.endswith("_VISIBLE_DEVICES")
        return not of_the_job and self._start.get(name) == origin.get(name)


def _read(path: str | bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()
