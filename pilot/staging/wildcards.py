"""Finds the files that a source of `output_staging` with wildcards stands for, on this host or another."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import PurePath

from pilot.model.errors import StagingError
from pilot.model.work import Settings

from .local import SHARED_AREA, STREAMS, Item
from .remote import LOCAL, FileSystem

_FROM_FIRST_WILDCARD = re.compile(r"[^/]*(?:[*?]|\[[^/]+\]).*", re.DOTALL)
_STREAM_FILE = re.compile(rf"(?:{'|'.join(STREAMS)})(?:\.\d+)?")


def has_wildcards(source: str) -> bool:
    return _FROM_FIRST_WILDCARD.search(source) is not None


def matches(source: str, path: str, origin: FileSystem = LOCAL) -> list[str]:
    """The paths that a directive's `source` stands for. `path` is where it leads if it is taken as a name.

    A file that has that very name is the only match. Wildcards count only in `source`, not in the folders above it.
    """
    if (wild := _FROM_FIRST_WILDCARD.search(source.removeprefix(SHARED_AREA))) is None:
        return [path]
    found = [base := path.removesuffix(wild[0]).rstrip("/")]
    parts = [part for part in wild[0].split("/") if part not in ("", ".")]
    for depth, part in enumerate(parts, 1):
        needs_folder = depth < len(parts) or source.endswith("/")
        found = [
            f"{folder}/{name}"
            for folder, name, is_folder in origin.entries(found)
            if (is_folder or not needs_folder) and _fits(name, part)
        ]
    # A name with ".." in it is in no listing.
    is_named = "/".join([base, *parts]) in found or (".." in parts and origin.files_at(path) is not None)
    return [path] if is_named else sorted(found)


def _fits(name: str, pattern: str) -> bool:
    """As in a shell, a wildcard leaves out hidden files. It leaves out the unit's STDOUT and STDERR too."""
    if name == pattern or (name.startswith(".") and not pattern.startswith(".")) or _STREAM_FILE.fullmatch(name):
        return name == pattern
    return fnmatchcase(name, pattern.replace("[^", "[!"))


def outlasts_scratch(name: str, settings: Settings) -> bool:
    """Whether a unit with `scratch` leaves the file of this name behind."""
    names = PurePath(name).parts
    sources = [PurePath(each.source).parts for each in settings.output_staging]
    staged = any(all(map(_fits, names, source)) for source in sources)
    return staged or name in (*STREAMS, settings.stdout, settings.stderr) or name.startswith(("/", "~/", SHARED_AREA))


def target_folder(item: Item) -> str:
    """The folder for the matches of an item's source. A directive without a target has the source's own name there."""
    target = os.path.dirname(item.target) if os.path.basename(item.target) == item.name else item.target
    return target.rstrip("/") + "/"


def matched_items(source: str, item: Item, origin: FileSystem, destination: FileSystem | None) -> list[Item]:
    """An item for each match, or `item` itself if `source` is a name. Raises StagingError if there is none.

    The target is checked unless `destination` is None.
    """
    if (found := matches(source, item.source, origin)) == [item.source]:
        return [item]
    if not found:
        raise StagingError(f"{origin.show(item.source)} does not exist, and no file matches it")
    folder, name = target_folder(item), os.path.basename(item.target)
    names_a_file = name != item.name and (os.path.splitext(name)[1] or has_wildcards(name))
    if names_a_file and destination is not None and not destination.is_folder(folder):
        raise StagingError(
            f"{source!r} has wildcards, so its target must be a folder, and {destination.show(item.target)} is none. "
            "End the target with a slash"
        )
    return [Item(each, folder) for each in found]
