"""`pilot rm`."""

from typing import Annotated

from typer import Option

from pilot import FINAL, BadParameter
from pilot.cli.options import session_argument
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import say
from pilot.cli.store import Store


def rm(
    names: Annotated[list[str], session_argument("Their names.")],
    store: Store,
    force: Annotated[bool, Option("--force", "-f", help="Cancel unfinished units first.")] = False,
) -> None:
    """Delete Sessions, with their records and stored output."""
    names = [store.require(name) for name in dict.fromkeys(names)]
    with store.overview() as overview:
        for name in () if force else names:
            if count := sum(count for state, count in overview.session(name)["units"].items() if state not in FINAL):
                raise BadParameter(f"{name} has {counted(count, 'unfinished unit')}. Add --force to cancel them.")
    for name in names:
        with store.open(name) as session:
            session.close(cleanup=True)
        say(f"{name}: deleted")
