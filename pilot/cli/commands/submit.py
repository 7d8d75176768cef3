"""`pilot submit`."""

import os
from typing import Annotated, Any

import pilot as library
from pilot import BadParameter
from pilot.cli.options import Command, PilotOptions, UnitOptions, option
from pilot.cli.store import QUEUE, Store
from pilot.cli.sweep import Descriptions, in_this_folder, parse_variables, require_program, require_separate_words


def submit(
    needs: UnitOptions,
    place: PilotOptions,
    store: Store,
    command: Command = None,
    to: Annotated[str, option(None, "NAME", f"The Session to add it to (default: {QUEUE}).")] = QUEUE,
    name: Annotated[str | None, option(None, "NAME", "Name it (default: the program's name).", "--name", "-n")] = None,
    priority: Annotated[int | None, option(None, "N", "A higher one goes first (default 0).")] = None,
    after: Annotated[list[str] | None, option(None, "ID", "Start it once this unit is done. Repeatable.")] = None,
    env: Annotated[list[str] | None, option("Each unit", "NAME=VALUE", "Set a variable.")] = None,
) -> None:
    """Add one command to a standing queue, and print its id.

    It runs in this folder and environment. A pilot is started if none is running.

    pilot submit --gpus 1 -- python train.py
    pilot submit --after 1 -- bash -c 'python plot.py > plot.log'
    """
    if not (command and command[0].strip()):
        raise BadParameter("Give a command to run, as in: pilot submit -- python train.py")
    require_separate_words(command)
    fields: dict[str, Any] = {"executable": command[0], "arguments": command[1:], **needs.given()}
    for field, value in (("name", name), ("priority", priority)):
        if value is not None and fields.setdefault(field, value) is not value:
            raise BadParameter(f"--set {field} has an option of its own too. Keep one.")
    fields.setdefault("name", os.path.basename(command[0]))
    fields["environment"] = parse_variables(env) | fields.get("environment", {})
    if after:
        fields["depends_on"] = [*after, *fields.get("depends_on", ())]
    pilot = place.fields() if place.are_given else None
    fields = in_this_folder(fields)
    if (pilot or {}).get("resource", "localhost") == "localhost":
        require_program(Descriptions([fields]))
    uid = library.enqueue(
        fields,
        to,
        database_url=store.db,
        database_name=store.db_name,
        pilot_description=pilot,
        max_pilots=place.max_pilots,
    )
    print(uid)
