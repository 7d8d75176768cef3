"""`python -m tests.release.interface` adds the present public names to `interface.txt`, and never removes one."""

import inspect
import os
from enum import Enum
from importlib import import_module
from pathlib import Path

import typer.main

import pilot
from pilot import frontend, hosts, launchers, radical
from pilot.cli.app import app
from pilot.client.describe.base import Description
from pilot.dashboard import serve
from pilot.dashboard.app import create_app
from pilot.managed_db import control

from .pickled import pickled_names

PINNED = Path(__file__).with_name("interface.txt")


def facts():
    """One line for each thing that a program may rely on. A new name or trailing option only adds lines."""
    for name in pilot.__all__:
        yield from _describe(name, getattr(pilot, name))
        assert hasattr(radical, name)
    for name, value in vars(radical).items():
        if not name.startswith("_") and getattr(value, "__module__", None) == radical.__name__:
            yield from _describe(f"radical.{name}", value)
    for name in ("Launcher", "Launch", "JobState", "JobStatus"):
        yield from _describe(f"launchers.{name}", getattr(launchers, name))
    for name in frontend.__all__:
        yield from _describe(f"frontend.{name}", getattr(frontend, name))
    for name in hosts.__all__:
        yield from _describe(f"hosts.{name}", getattr(hosts, name))
    for name in ("start", "stop", "status", "url"):
        yield from _describe(f"managed_db.control.{name}", getattr(control, name))
    for tool in ("nipype", "slurminade", "joblib"):
        module = import_module(f"pilot.integrations.{tool}")
        for name in module.__all__:
            yield from _describe(f"integrations.{tool}.{name}", getattr(module, name))
    yield from (f"pickled {name}" for name in pickled_names())
    yield from _describe("dashboard.serve", serve)
    yield from _commands("pilot", typer.main.get_command(app))
    for route in create_app(None, None, None, "token").routes:
        yield f"route {route.path or '/'} {' '.join(sorted(getattr(route, 'methods', ())))}".rstrip()


def _describe(name, value):
    if isinstance(value, type):
        yield from _class(name, value)
    elif inspect.isroutine(value):
        yield from _function(name, value)
    else:
        yield f"{name} = {value!r}" if isinstance(value, str | tuple | list | Enum) else name


def _class(name, kind):
    yield name
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1] if issubclass(base, BaseException))
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("pilot.")]
    members = {key for base in ours for key in vars(base) if not key.startswith(("_", "model_"))}
    for member in sorted(members):
        yield from _describe(f"{name}.{member}", getattr(kind, member))
    if issubclass(kind, Description):
        yield from (f"{name}.{field} = {default!r}" for field, default in kind._defaults.items())
    elif any("__init__" in vars(base) for base in ours) and _is_made_by_users(kind):
        yield from _function(name, kind.__init__)


def _is_made_by_users(kind):
    returned = ("ComputeUnit", "ComputePilot", "Task", "PilotJob")
    return not getattr(kind, "_is_protocol", False) and kind.__name__ not in returned


def _function(name, function):
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if not each.name.startswith("_"):
            place = position if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.description
            has_address = type(each.default) is object or inspect.isfunction(each.default)  # in its repr
            default = "" if each.default is each.empty else "=..." if has_address else f"={each.default!r}"
            yield f"{name}({place}: {each.name}{default})"


def _commands(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


if __name__ == "__main__":
    os.environ["NO_ET"] = "1"  # This switches nipype's telemetry off.
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*earlier, *facts()})) + "\n")
