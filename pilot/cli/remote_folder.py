"""What `pilot run` does when the host behind ssh lacks the folder that it was typed in."""

import os
from typing import Any

from pilot import BadParameter, PilotException

from .output.terminal import say
from .sweep import Descriptions


def fit_to_host(descriptions: Descriptions, pilot: dict[str, Any], chose_folder: bool) -> Descriptions:
    """The units without their `cwd` if the pilot's host lacks it. Raises BadParameter if they need that folder."""
    resource, first = pilot.get("resource", "localhost"), descriptions[0]
    if resource == "localhost" or (folder := first.get("cwd")) is None:
        return descriptions
    from pilot import hosts  # It loads the whole client.

    try:
        if not hosts.lacks_folder(pilot, folder):
            return descriptions
    except PilotException:  # Starting the pilot reports what is wrong with it.
        return descriptions
    problem = f"{resource} has no folder {folder}"
    if chose_folder:
        raise BadParameter(f"{problem}. Make it there, or give another --cwd.")
    if needed := _file_named(first, folder):
        raise BadParameter(
            f"{problem}, so the command would not find {needed!r}. Copy your files there and name their folder with "
            "--cwd, or send them with --set input_staging=FILE."
        )
    say(f"pilot: note: {problem}, so each unit runs in its own sandbox there. --cwd names another folder.")
    return Descriptions({name: value for name, value in each.items() if name != "cwd"} for each in descriptions)


def _file_named(fields: dict[str, Any], folder: str) -> str | None:
    """The first word of the command that is a relative path to a file in the folder."""
    program, *words = fields.get("command", "").split() or [fields.get("executable", ""), *fields["arguments"]]
    paths = (word for word in ([program] if "/" in program else []) + words if not os.path.isabs(word))
    return next((path for path in paths if os.path.isfile(os.path.join(folder, path))), None)
