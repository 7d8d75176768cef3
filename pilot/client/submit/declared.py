"""A unit's `inputs` and `outputs`, from those fields and from the `Input` and `Output` paths among its arguments."""

import os
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from pilot.model.errors import BadParameter
from pilot.model.records import Files
from pilot.values.paths import DeclaredPath, Input, Output, absolute_path

_FIELDS = {"inputs": Input, "outputs": Output}
_FILE_FIELDS = ("executable", "stdin", "stdout", "stderr")
_MOST_LINKS = 40  # as in Linux


def with_absolute_paths(chosen: dict[str, Any], folder: str, in_call: Sequence[DeclaredPath] = ()) -> dict[str, Any]:
    """The fields with every declared path in `inputs` or `outputs`, made absolute. `folder` is the submitter's."""
    named = {name: chosen[name] for name in _FILE_FIELDS if isinstance(chosen.get(name), DeclaredPath)}
    marked = [*in_call, *named.values()]
    marked += [each for each in chosen.get("arguments", ()) if isinstance(each, DeclaredPath)]
    if not marked and "inputs" not in chosen and "outputs" not in chosen:
        return chosen
    changed = chosen | {name: absolute_path(path, folder) for name, path in named.items()}
    start = absolute_path(chosen.get("cwd", ""), folder)
    for name, kind in _FIELDS.items():
        paths = [absolute_path(each, start) for each in chosen.get(name, ())]
        if paths := paths + [absolute_path(each, folder) for each in marked if isinstance(each, kind)]:
            changed[name] = list(dict.fromkeys(paths))
    if wrong := [path for path in (*changed.get("inputs", ()), *changed.get("outputs", ())) if "\0" in path]:
        raise BadParameter(f"The path {wrong[0]!r} holds a NUL character, which no file name can.")
    if "arguments" in chosen:
        changed["arguments"] = [
            absolute_path(each, folder) if isinstance(each, DeclaredPath) else each for each in chosen["arguments"]
        ]
    # A command names these files as the fields do, so it would not find them from its sandbox.
    relative = any(not os.path.isabs(os.path.expanduser(each)) for name in _FIELDS for each in chosen.get(name, ()))
    if relative and not chosen.keys() & {"function", "cwd", "scratch", "input_staging", "output_staging"}:
        changed["cwd"] = folder
    return changed


def declared_files(declared: dict[str, list[str]]) -> Files:
    """The paths by which the service orders the unit."""
    return Files(index_names(declared.get("inputs", ())), index_names(declared.get("outputs", ())))


def index_names(paths: Iterable[str]) -> tuple[str, ...]:
    """Every name that the files have by way of links, so that units meet whichever they use."""
    names: dict[str, None] = {}
    for path in paths:
        names[path] = None
        for _ in range(_MOST_LINKS):
            folder, name = os.path.split(path)
            names[path := os.path.join(os.path.realpath(folder), name)] = None
            if not os.path.islink(path):
                break
            path = absolute_path(os.path.join(".", os.readlink(path)), os.path.dirname(path))
    return tuple(quote(os.fsencode(name)) for name in names)
