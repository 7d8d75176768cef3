"""Arguments and groups of options that several commands share."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import pilot as library
from pilot import FINAL, BadParameter, PilotException, State
from pilot.frontend import UNIT_STATES, suggest

from .assignments import assigned


def _session_names(incomplete: str) -> list[str]:
    try:
        return [uid for uid in library.list_sessions() if uid.startswith(incomplete)]
    except PilotException:
        return []


def session_argument(text: str = "The Session's name.") -> Any:
    return Argument(help=text, metavar="SESSION", autocompletion=_session_names, show_default=False)


def option(panel: str | None, metavar: str | None, text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **more)


SessionName = Annotated[str, session_argument()]
UnitNames = Annotated[list[str] | None, Argument(metavar="UNIT", help="Names or uids.", show_default=False)]
Command = Annotated[
    list[str] | None,
    Argument(metavar="COMMAND", help="A program and its arguments. No shell reads them.", show_default=False),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Detach = Annotated[bool, Option("--detach", "-d", help="Return at once. The work goes on without this terminal.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress, and a summary only if units fail.")]
States = Annotated[
    list[str] | None,
    option(None, "STATE", "Only these: done, failed, canceled, running, waiting or an exact state.", "--state", "-s"),
]
_unit = functools.partial(option, "Each unit")
_pilot = functools.partial(option, "The pilot")
_ANY_FIELD = "Any other field of its description. Repeat it to add to a list."


@dataclass
class UnitOptions:
    cores: Annotated[float | None, _unit("N", "Cores (default 1). A fraction shares one.", "--cores", "-c")] = None
    memory: Annotated[str | None, _unit("SIZE", "Memory to book, such as 4G.")] = None
    memory_limit: Annotated[str | None, _unit("SIZE", "Kill it above this much memory.")] = None
    gpus: Annotated[float | None, _unit("N", "GPUs. A fraction shares one.")] = None
    gpu_memory: Annotated[str | None, _unit("SIZE", "GPU memory to book.")] = None
    ranks: Annotated[int | None, _unit("N", "Start so many MPI processes.")] = None
    retries: Annotated[int | None, _unit("N", "Extra tries after a failure.")] = None
    timeout: Annotated[str | None, _unit("TIME", "A limit for each try, such as 90s or 2h.")] = None
    estimate: Annotated[str | None, _unit("TIME", "Start it only on a pilot with this long left.")] = None
    cwd: Annotated[str | None, _unit("FOLDER", "The folder to run in (default: this one).")] = None
    unit_fields: Annotated[list[str] | None, _unit("FIELD=VALUE", _ANY_FIELD, "--set")] = None

    def given(self) -> dict[str, Any]:
        """The description fields as they were typed, so with any placeholders."""
        fields = _given(self)
        if self.unit_fields:
            fields = assigned("--set", self.unit_fields, library.ComputeUnitDescription().as_dict(), fields)
        return {"mpi": True, "cores": self.ranks} | fields if self.ranks is not None else fields

    def fields(self) -> dict[str, Any]:
        """The checked description fields that were given."""
        return checked_unit_fields(self.given())


def checked_unit_fields(given: dict[str, Any]) -> dict[str, Any]:
    """The same fields, checked and converted. `cwd` is made absolute."""
    checked = library.ComputeUnitDescription(**given)
    fields = {name: checked[name] for name in given}
    if fields.get("cwd") is not None:
        fields["cwd"] = os.path.abspath(os.path.expanduser(fields["cwd"]))
    return fields


@dataclass
class PilotOptions:
    resource: Annotated[
        str | None,
        _pilot(
            "RESOURCE",
            "localhost (default), slurm, sge, pbs, lsf, allocation, ssh://HOST, slurm+ssh://HOST and the like, "
            "or a label from resources.toml.",
            "--on",
        ),
    ] = None
    pilot_cores: Annotated[int | None, _pilot("N", "Cores in all (default: all here).", "--pilot-cores", "-j")] = None
    pilot_memory: Annotated[str | None, _pilot("SIZE", "Memory in all.")] = None
    pilot_gpus: Annotated[int | None, _pilot("N", "GPUs in all.")] = None
    nodes: Annotated[int | None, _pilot("N", "Nodes of a batch job.")] = None
    runtime: Annotated[str | None, _pilot("TIME", "Wall time, such as 4h. A bare number is minutes.")] = None
    queue: Annotated[str | None, _pilot("NAME", "The partition.")] = None
    project: Annotated[str | None, _pilot("NAME", "The account to charge.")] = None
    batch_options: Annotated[str | None, _pilot("FLAGS", "More for sbatch: --batch-options='--qos=long'.")] = None
    max_pilots: Annotated[int | None, _pilot("N", "Keep up to N pilots coming while units wait.", min=1)] = None
    pilot_fields: Annotated[list[str] | None, _pilot("FIELD=VALUE", _ANY_FIELD, "--pilot-set")] = None

    def fields(self) -> dict[str, Any]:
        """The checked description fields that differ from their defaults."""
        given = {name.removeprefix("pilot_"): each for name, each in _given(self).items() if name != "max_pilots"}
        if self.pilot_fields:
            given = assigned("--pilot-set", self.pilot_fields, library.ComputePilotDescription().as_dict(), given)
        return library.ComputePilotDescription(**given).chosen()

    @property
    def are_given(self) -> bool:
        return bool(_given(self) or self.pilot_fields)


def _given(options: "UnitOptions | PilotOptions") -> dict[str, Any]:
    """The options with flags of their own that were given."""
    return {name: value for name, value in vars(options).items() if value is not None and not name.endswith("_fields")}


def flag_of(description: str, field: str) -> str | None:
    """How a field of the named description class is given, if it has no flag of its own."""
    if description == "ComputeUnitDescription" and not hasattr(UnitOptions, field):
        return f"--set {field}"
    if description == "ComputePilotDescription" and not any(hasattr(PilotOptions, at + field) for at in ("", "pilot_")):
        return f"--pilot-set {field}"
    return None


def parse_states(given: list[str] | None) -> list[str] | None:
    """The unit states that the words of `--state` stand for, or None if there are no words."""
    known = {state.lower(): [state] for state in UNIT_STATES}
    waiting: list[State] = [state for state in UNIT_STATES if state not in (*FINAL, State.EXECUTING)]
    known |= {"running": [State.EXECUTING], "waiting": waiting, "cancelled": [State.CANCELED]}
    words = [word.strip().lower() for each in given or () for word in each.split(",")]
    if unknown := [word for word in words if word not in known]:
        raise BadParameter(f"There is no state {unknown[0]!r}. {suggest(unknown[0], known)}")
    return [str(state) for word in words for state in known[word]] or None


def row_limit(given: int | None, as_json: bool) -> int | None:
    """The most rows that `--limit` allows, or None for all. By default, a table on a terminal has 100."""
    if given is None and sys.stdout.isatty() and not as_json:
        return 100
    return given or None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses of options. Typer needs a parameter for each option, so they are expanded."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in signature.parameters.items()
        if dataclasses.is_dataclass(each.annotation)
    }
    parameters = [each for name, each in signature.parameters.items() if name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        gathered = {
            name: group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**given, **gathered)

    spread.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread
