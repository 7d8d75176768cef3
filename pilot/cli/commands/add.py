"""`pilot add`."""

from pilot import BadParameter
from pilot.cli.options import Json, PilotOptions, SessionName
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import print_json, say
from pilot.cli.pilots import start_pilot
from pilot.cli.store import Store


def add(name: SessionName, place: PilotOptions, store: Store, as_json: Json = False) -> None:
    """Add a pilot to a Session."""
    fields = place.fields()
    with store.open(name) as session:
        if session.closed:
            raise BadParameter(f"{name} is closed, so a pilot would find no work. Use: {store.hint('retry', name)}")
        if not (managers := session.get_unit_managers()):
            raise BadParameter(f"{name} has no UnitManager yet, so a pilot would find no work.")
        pilot = start_pilot(session, managers, fields, place.max_pilots)
        if as_json:
            print_json(pilot and pilot.as_dict())
        elif pilot is None:
            say(f"{name}: up to {counted(place.max_pilots or 0, 'pilot')} will come while units wait")
        else:
            print(pilot.uid)
