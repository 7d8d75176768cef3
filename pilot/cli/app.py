"""The list of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from pilot import __version__

from . import doctor, export, logs, looking, managing, running, servers
from .options import with_groups

app = typer.Typer(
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
        app.command(rich_help_panel=panel, context_settings=settings)(with_groups(command))
app.add_typer(servers.db, name="db", rich_help_panel="Set up")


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
