"""`pilot priority`."""

from typing import Annotated

from typer import Argument

from pilot import BadParameter, IncorrectState
from pilot.cli.options import SessionName
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import say
from pilot.cli.store import Store


def priority(
    name: SessionName,
    unit: Annotated[str, Argument(metavar="UNIT", help="Its id or name.", show_default=False)],
    value: Annotated[int, Argument(metavar="N", help="A higher one goes first. Units start at 0.", show_default=False)],
    store: Store,
) -> None:
    """Move a waiting unit forward or back."""
    changed, refusal = 0, ""
    with store.open(name) as session:
        for manager, units in store.find_units(session, [unit]).items():
            try:
                changed += len(session.get_unit_managers(manager).update_units(units, priority=value))
            except IncorrectState as error:
                refusal = str(error)
    if not changed:
        raise BadParameter(refusal)
    say(f"{name}: {unit if changed == 1 else counted(changed, 'unit')} now at priority {value}")
