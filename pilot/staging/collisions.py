"""Finds the directives of one unit that would put different files at the same path."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from pilot.model.errors import StagingError

from .digests import path_digest
from .local import Item
from .remote import LOCAL, FileSystem


class Copy(NamedTuple):
    item: Item
    origin: FileSystem = LOCAL
    destination: FileSystem = LOCAL


def refuse_collisions(copies: Sequence[Copy]) -> None:
    """Raise StagingError if a file would replace a different one from another directive. Folders may be merged."""
    listed = [(copy, copy.origin.files_at(copy.item.source)) for copy in _overlapping(copies)]
    folders = {(copy.destination, _target(copy)) for copy, names in listed if names not in (None, [""])}
    folders.update((copy.destination, folder) for copy, _ in listed for folder in _target(copy).parents)
    taken: dict[tuple[FileSystem, PurePath], tuple[FileSystem, str]] = {}
    for copy, names in listed:
        item, target = copy.item, _target(copy)
        if names == [""] and _is_folder(copy, folders):
            target /= item.name
        for name in names or ([""] if item.optional else []):
            source = copy.origin, os.path.join(item.source, name) if name else item.source
            other = taken.setdefault((copy.destination, target / name), source)
            if other != source and not _same_contents(other, source):
                raise StagingError(
                    f"{other[0].show(other[1])} and {copy.origin.show(source[1])} would both become "
                    f"{copy.destination.show(str(target / name))}. Give each a target of its own, as in 'a > b'"
                )


def _target(copy: Copy) -> PurePath:
    item = copy.item.expanded() if copy.destination == LOCAL else copy.item
    return PurePath(os.path.normpath(item.destination))


def _overlapping(copies: Sequence[Copy]) -> Iterator[Copy]:
    """Those whose target is, holds or lies within another's. Only their sources need to be listed."""
    targets = Counter(map(_target, copies))
    holders = {folder for target in targets for folder in target.parents}
    for copy in copies:
        target = _target(copy)
        if targets[target] > 1 or target in holders or any(folder in targets for folder in target.parents):
            yield copy


def _is_folder(copy: Copy, folders: set[tuple[FileSystem, PurePath]]) -> bool:
    """Whether the target is a folder, or will be one once the others are there."""
    if os.path.basename(copy.item.destination) in (".", "..") or (copy.destination, _target(copy)) in folders:
        return True
    return copy.destination.is_folder(copy.item.destination)


def _same_contents(*sources: tuple[FileSystem, str]) -> bool:
    if any(origin != LOCAL for origin, _ in sources):
        return False
    return len({path_digest(os.path.expanduser(path)) for _, path in sources}) == 1
