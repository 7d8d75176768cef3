"""Keeps the module paths of the release, which pickles, cache keys, entry points and running processes name.

A class or function that has moved can be imported from its released path, and has that path as its `__module__`.
So a pickle is the same whichever version writes it. See "Changing it" in docs/format.md.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Each key is a released name. Its value is the present module, followed by ":Name" if the name has changed too.
MOVED = {
    "pilot.agent.worker:main": "pilot.agent.functions.worker",
    "pilot.client.base_handle:Handle": "pilot.client.api.base_handle",
    "pilot.client.calls:_Unavailable": "pilot.client.api.calls",
    "pilot.client.calls:unit_named": "pilot.client.api.session",
    "pilot.client.code:BadCall": "pilot.client.submit.function_packing",
    "pilot.client.descriptions:ComputePilotDescription": "pilot.client.describe.descriptions",
    "pilot.client.descriptions:ComputeUnitDescription": "pilot.client.describe.descriptions",
    "pilot.client.descriptions:Description": "pilot.client.describe.descriptions",
    "pilot.client.directives:UnitFile": "pilot.client.describe.directives",
    "pilot.client.entries:AttemptEntry": "pilot.client.api.details",
    "pilot.client.entries:Location": "pilot.client.api.details",
    "pilot.client.entries:StateEntry": "pilot.client.api.details",
    "pilot.client.entries:Usage": "pilot.client.api.details",
    "pilot.client.manager:BaseManager": "pilot.client.api.base_manager",
    "pilot.client.overview:Overview": "pilot.client.views.overview",
    "pilot.client.pilot_handle:ComputePilot": "pilot.client.api.pilot_handle",
    "pilot.client.pilot_manager:PilotManager": "pilot.client.api.session",
    "pilot.client.resources:Context": "pilot.client.describe.resources",
    "pilot.client.session:Session": "pilot.client.api.session",
    "pilot.client.session:list_sessions": "pilot.client.api.session",
    "pilot.client.unit_handle:ComputeUnit": "pilot.client.api.unit_handle",
    "pilot.client.unit_manager:UnitManager": "pilot.client.api.session",
    "pilot.functions.executor:UnitFuture": "pilot.functions.executor_calls",
    "pilot.launchers.allocation:AllocationLauncher": "pilot.launchers.batch.allocation",
    "pilot.launchers.files_remote:_Unreachable": "pilot.staging.remote",
    "pilot.launchers.shells:NoAnswer": "pilot.launchers.ssh.shell",
    "pilot.launchers.shells:Refused": "pilot.launchers.ssh.shell",
    "pilot.launchers.slurm:SlurmLauncher": "pilot.launchers.batch.slurm",
    "pilot.launchers.ssh:SshLauncher": "pilot.launchers.ssh.launcher",
    "pilot.pickling:result": "pilot.values.pickling",
}

# Users wrote launchers from the released `pilot/launchers/local.py`, which imports these. All their members have moved.
MOVED_MODULES = {"pilot.home": "pilot.system.state_folder", "pilot.linux": "pilot.system.linux"}

# These are run with `python -m`.
MOVED_PROGRAMS = {"pilot.store.mongod": "pilot.managed_db.fetch"}

# Every module of the release stays importable, if need be as an empty one. A pickled function that uses `pilot` and
# any attribute called `home`, say, imports `pilot.home` as it loads, because cloudpickle cannot tell the two apart.
_MEMBERS = {
    "pilot": """
        agent api cli client constants dashboard forks functions home launchers lease linux model pickling plugins
        radical running schedulers service store
    """,
    "pilot.agent": """
        allocation command_line commands convoy gpus job limits link machine mpi orders processes reactor runner
        sandbox slots staging startup worker worker_pool worker_protocol workers
    """,
    "pilot.cli": """
        app doctor export failures inputs logs looking managing options progress resuming running servers store sweep
        table template terminal watching wording
    """,
    "pilot.client": """
        activity arguments base_handle cache cache_keys callbacks calls code connection descriptions directives drafts
        endings entries fields fingerprint futures handles manager mirror notebook outbox overview patience
        pilot_handle pilot_manager quantities resource_files resources resumption scheduler_choice session staging
        stalls status submission tables unit_handle unit_manager unit_waits waiting
    """,
    "pilot.dashboard": "app guard server timeline",
    "pilot.functions": "context executor reservations spaces spawning tasks",
    "pilot.launchers": """
        allocation base environment files files_remote install_advice local relay remote routes shells slurm ssh
        tunnel
    """,
    "pilot.model": "books errors fit history messages reasons records scheduler states work",
    "pilot.schedulers": "backfilling direct_submission round_robin",
    "pilot.service": """
        autoscale dispatch engine events graph intake ledger lifecycle liveness loop pilots queue reports room rules
        scheduling site startup tending transfers views
    """,
    "pilot.store": """
        address backend bells blobs host_claim logs managed managed_keeper managed_server managed_tls mongo mongo_link
        mongod records session_store sqlite
    """,
}
MODULES = frozenset(f"{package}.{name}" for package, names in _MEMBERS.items() for name in names.split())

_ORIGINS = {name.partition(":")[0] for name in MOVED} | MOVED_MODULES.keys()
_DESTINATIONS = {place.partition(":")[0] for place in MOVED.values()}


def may_be_pickled(module: str) -> bool:
    """False for Pilot's internal modules that the release lacks."""
    return module in MODULES or not module.startswith("pilot.") or module.startswith("pilot.integrations")


def _present(released: str) -> tuple[str, str]:
    """The module and the name that a moved member has now."""
    module, _, name = MOVED[released].partition(":")
    return module, name or released.partition(":")[2]


def _forward_from(module: ModuleType) -> None:
    """Let a module of the release give the members that have left it. They are imported on first use."""

    def find(name: str) -> Any:
        if module.__name__ in MOVED_MODULES and not name.startswith("_"):
            return getattr(import_module(MOVED_MODULES[module.__name__]), name)
        if (released := f"{module.__name__}:{name}") not in MOVED:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        place, name = _present(released)
        return getattr(import_module(place), name)

    vars(module)["__getattr__"] = find


def _name_as_released(module: ModuleType) -> None:
    """Give the members that have moved into a module their released names, which pickle and cache keys then use."""
    for released in MOVED:
        place, name = _present(released)
        if place != module.__name__ or (member := vars(module).get(name)) is None:
            continue
        path, _, released_name = released.partition(":")
        origin = import_module(path)  # cloudpickle looks for it in sys.modules
        if getattr(origin.__spec__, "origin", None) is None:  # `inspect` and `typing` look here for source and globals
            vars(origin).update(vars(module) | vars(origin))
        vars(origin)[released_name] = member
        # Python 3.13 deletes a class's first line number when its `__module__` is set, and `inspect` needs that number.
        line = vars(member).get("__firstlineno__")
        for each in (*(vars(member).values() if isinstance(member, type) else ()), member):
            if each is member or (isinstance(each, FunctionType) and each.__qualname__.startswith(f"{name}.")):
                each.__module__, each.__qualname__ = path, released_name + each.__qualname__.removeprefix(name)
        if line is not None:
            member.__firstlineno__ = line


class _Loader:
    """Loads a module as its own loader does, or leaves it empty if it has none, and then applies `MOVED` to it."""

    def __init__(self, inner: Any = None) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._inner is not None:
            self._inner.exec_module(module)
        if module.__name__ in _ORIGINS:
            _forward_from(module)
        _name_as_released(module)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        if name in MOVED_PROGRAMS:
            source = f"import runpy; runpy.run_module({MOVED_PROGRAMS[name]!r}, run_name='__main__', alter_sys=True)"
            return compile(source, name, "exec")
        if self._inner is None:
            raise ImportError(f"{name} is not a program.")
        code: CodeType = self._inner.get_code(name)
        return code


class _Finder:
    """Stands first among Python's importers, and passes on all but the modules that are named above."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MODULES and name not in _DESTINATIONS:
            return None
        loader: Any = _Loader()
        for finder in sys.meta_path:
            if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path, target)) is not None:
                if name in _ORIGINS or name in _DESTINATIONS:
                    loader = _Loader(spec.loader)
                    spec.loader = loader
                return spec
        return ModuleSpec(name, loader) if name in MODULES else None


# This is done here, and not by `pilot`, because a supervisor that outlived an upgrade has the released `pilot` loaded.
sys.meta_path.insert(0, _Finder())
