"""`pilot install`."""

from typing import Annotated

from typer import Argument

from pilot import __version__
from pilot.cli.options import Json, option
from pilot.cli.output.terminal import plain, print_json, say


def install(
    resource: Annotated[
        str,
        Argument(metavar="RESOURCE", help="ssh://HOST, slurm+ssh://HOST or a label of one.", show_default=False),
    ],
    python: Annotated[str | None, option(None, "PATH", "The host's Python to build on (default: python3).")] = None,
    packages: Annotated[
        list[str] | None, option(None, "PACKAGE", "Copy this installed package too, such as numpy.", "--with")
    ] = None,
    as_json: Json = False,
) -> None:
    """Install this version of Pilot for the user on another host. It needs neither root nor the internet."""
    from pilot import hosts  # It loads the whole client.

    path = hosts.install({"resource": resource} | ({"python": python} if python else {}), packages or ())
    say(f"Pilot {__version__} is installed on {resource}. Pilots there use it unless they set `python`.")
    if as_json:
        print_json({"version": __version__, "python": path})
    else:
        print(plain(path))
