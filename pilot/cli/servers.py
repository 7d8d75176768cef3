"""The commands for the managed database and the dashboard."""

import dataclasses
import sys
from typing import Annotated

from typer import Option

from .options import Json, option
from .store import Store
from .terminal import Exit, print_fields, print_json, say


def start(expose: Annotated[bool, Option("--expose", help="Let other hosts connect.")] = False) -> None:
    """Start it, or find it running."""
    from pilot.managed_db import control

    control.start(expose)
    status()
    say("To use it, add --db managed to a command, or: export PILOT_DB_URL=managed")


def stop() -> None:
    """Stop it. The data, password and port are kept."""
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
        fields = {"State": found.state, "Host": found.host, "Port": found.port, "Listens on": reach}
        print_fields(fields | {"Process": found.pid, "Folder": found.folder})
    if found.state == "unreachable":
        sys.exit(Exit.STUCK)


def url(as_json: Json = False) -> None:
    """Print its URL, with the password."""
    from pilot.managed_db import control

    (print_json if as_json else print)(control.url())


def dashboard(
    store: Store,
    port: Annotated[int, option(None, "N", "The port on 127.0.0.1. Default: a free one.", min=0, max=65535)] = 0,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Watch the Sessions in a browser."""
    from pilot.dashboard import serve

    serve(database_url=store.db, database_name=store.db_name, port=port, open_browser=browser)
