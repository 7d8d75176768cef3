"""Module paths of earlier releases that stored pickles, running processes and users' scripts still name."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "pilot.agent.worker": "pilot.agent.functions.worker",
    "pilot.client.calls": "pilot.client.api.calls",
    "pilot.client.code": "pilot.client.submit.function_packing",
    "pilot.client.descriptions": "pilot.client.describe.descriptions",
    "pilot.client.directives": "pilot.client.describe.directives",
    "pilot.client.entries": "pilot.client.api.details",
    "pilot.client.overview": "pilot.client.views.overview",
    "pilot.client.pilot_handle": "pilot.client.api.pilot_handle",
    "pilot.client.pilot_manager": "pilot.client.api.pilot_manager",
    "pilot.client.resources": "pilot.client.describe.resources",
    "pilot.client.session": "pilot.client.api.session",
    "pilot.client.unit_handle": "pilot.client.api.unit_handle",
    "pilot.client.unit_manager": "pilot.client.api.unit_manager",
    "pilot.launchers.allocation": "pilot.launchers.batch.allocation",
    "pilot.launchers.slurm": "pilot.launchers.batch.slurm",
    "pilot.pickling": "pilot.values.pickling",
    "pilot.store.mongod": "pilot.managed_db.fetch",
}


class _Aliases:
    """An importer that gives the present module for an earlier path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Aliases())
