"""`pilot db`, the commands for the managed database. Each imports `control` itself, as that loads PyMongo."""

import dataclasses
import sys
from typing import Annotated

from typer import Option

from pilot.cli.exit_status import Exit
from pilot.cli.options import Json
from pilot.cli.output.terminal import print_fields, print_json, say


def start(expose: Annotated[bool, Option("--expose", help="Let other hosts connect.")] = False) -> None:
    """Start it, or find it running."""
    from pilot.managed_db import control

    control.start(expose)
    status()
    say("To use it, add --db managed to a command, or: export PILOT_DB_URL=managed")


def stop() -> None:
    """Stop it, on whichever host it runs. The data, password and port are kept."""
    from pilot.managed_db import control

    say("The managed database is stopped." if control.stop() else "The managed database was not running.")


def status(as_json: Json = False) -> None:
    """Show whether it runs, and where."""
    from pilot.managed_db import control

    found = control.status()
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        reach = found.port and ("every interface" if found.exposed else "127.0.0.1 only")
        fields = {"State": found.state, "Host": found.host, "Job": found.job, "Port": found.port, "Listens on": reach}
        print_fields(fields | {"Process": found.pid, "Folder": found.folder})
    if found.state == "unreachable":
        sys.exit(Exit.STUCK)


def url(as_json: Json = False) -> None:
    """Print its URL, with the password."""
    from pilot.managed_db import control

    (print_json if as_json else print)(control.url())
