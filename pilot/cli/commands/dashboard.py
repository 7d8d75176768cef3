"""`pilot dashboard`."""

from typing import Annotated

from typer import Option

import pilot.dashboard
from pilot.cli.options import option
from pilot.cli.store import Store


def dashboard(
    store: Store,
    port: Annotated[int, option(None, "N", "The port on 127.0.0.1. Default: a free one.", min=0, max=65535)] = 0,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Watch the Sessions in a browser."""
    pilot.dashboard.serve(database_url=store.db, database_name=store.db_name, port=port, open_browser=browser)
