"""The list of commands."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from pilot import __version__

from .commands import (
    add,
    cancel,
    dashboard,
    db,
    doctor,
    export,
    install,
    join,
    logs,
    retry,
    rm,
    run,
    serve,
    sessions,
    show,
    status,
    units,
    wait,
)
from .options import with_groups


class _PlainHelp:
    """Removes from Typer's help the type beside each flag, and the braces that would look like placeholders."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]  # type: ignore[misc]

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for each in parameters:
            if getattr(each, "is_flag", False):
                each.metavar = ""
        return parameters


class _Command(_PlainHelp, TyperCommand):
    pass


class _Group(_PlainHelp, TyperGroup):
    pass


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Those tracebacks can show local variables, such as a password.
    context_settings={"help_option_names": ["--help", "-h"]},
)
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Run": [run.run, retry.retry, add.add, join.join, wait.wait, cancel.cancel, rm.rm],
    "Look": [sessions.sessions, status.status, units.units, show.show, logs.logs, export.export, dashboard.dashboard],
    "Set up": [doctor.doctor, install.install, serve.serve],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        # In `pilot run`, every word after the program's name is that program's argument.
        settings = {"allow_interspersed_args": command is not run.run}
        app.command(cls=_Command, rich_help_panel=panel, context_settings=settings)(with_groups(command))
_db = typer.Typer(cls=_Group, help="Run the private MongoDB that --db managed uses.", no_args_is_help=True)
for command in (db.start, db.stop, db.status, db.url):
    _db.command(cls=_Command)(command)
app.add_typer(_db, name="db", rich_help_panel="Set up")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pilot {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run many commands on this machine or a cluster, walk away, and lose nothing.

    To start: pilot run --range 1-10 -- echo hello {}
    """
