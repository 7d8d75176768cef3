"""The list of commands."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from pilot import __version__

from . import doctor, export, logs, looking, managing, running, servers
from .options import with_groups


class _PlainHelp:
    """Typer's help would show a type beside each flag, and put arguments in braces, which mean placeholders here."""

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
    pretty_exceptions_enable=False,  # they can show local variables, and so a password
    context_settings={"help_option_names": ["--help", "-h"]},
)
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Run": [running.run, running.retry, running.add, managing.wait, managing.cancel, managing.rm],
    "Look": [
        looking.sessions,
        looking.status,
        looking.units,
        looking.show,
        logs.logs,
        export.export,
        servers.dashboard,
    ],
    "Set up": [doctor.doctor, managing.serve],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        # All that follows the program's name belongs to the program.
        settings = {"allow_interspersed_args": command is not running.run}
        app.command(cls=_Command, rich_help_panel=panel, context_settings=settings)(with_groups(command))
db = typer.Typer(cls=_Group, help="Run the private MongoDB that --db managed uses.", no_args_is_help=True)
for command in (servers.start, servers.stop, servers.status, servers.url):
    db.command(cls=_Command)(command)
app.add_typer(db, name="db", rich_help_panel="Set up")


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
