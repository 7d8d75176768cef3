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
    pause,
    priority,
    queue,
    retry,
    rm,
    run,
    serve,
    sessions,
    show,
    status,
    submit,
    units,
    wait,
)
from .options import with_groups
from .store import QUEUE, Store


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


class _UnitCommand(_Command):
    """A command that takes a Session and its units. An id from `pilot submit` needs no Session before it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[0]
        if isinstance(name := given.get("name"), str) and name.isdecimal() and not ctx.resilient_parsing:
            url, database = (each if isinstance(each, str) else None for each in map(given.get, ("db", "db_name")))
            if QUEUE in (names := Store(url, database).names()) and name not in names:
                args = [QUEUE, *args]
        return super().parse_args(ctx, args)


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
    "Queue": [submit.submit, queue.queue, priority.priority, pause.pause, pause.resume],
    "Look": [sessions.sessions, status.status, units.units, show.show, logs.logs, export.export, dashboard.dashboard],
    "Set up": [doctor.doctor, install.install, serve.serve],
}
_ON_UNITS = (retry.retry, wait.wait, cancel.cancel, priority.priority, show.show, logs.logs)
for panel, commands in _COMMANDS.items():
    for command in commands:
        settings = {
            # Every word after a program's name is that program's argument.
            "allow_interspersed_args": command not in (run.run, submit.submit),
            "ignore_unknown_options": command is priority.priority,  # A negative number looks like an option.
        }
        kind = _UnitCommand if command in _ON_UNITS else _Command
        app.command(cls=kind, rich_help_panel=panel, context_settings=settings)(with_groups(command))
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
