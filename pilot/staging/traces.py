"""What a unit with `cache` reads and leaves, by content. Clients and agents compare it with an earlier unit's Trace."""

import os
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from pilot.model.records import Listing, Trace
from pilot.model.work import Settings

from .digests import combine, path_digest, path_stamp
from .local import Item, files_in
from .wildcards import target_folder

_MOST_LISTED = 200  # A larger folder counts as a whole, which keeps the unit's record small.
_MOST_MATCHED = 5000
_FILE, _WHOLE_FOLDER, _MATCHED = b"", b"/", b"//"


def program_files(settings: Settings) -> list[str]:
    """The unit's executable, standard input and container image, if they are given by a path outside its sandbox."""
    image = settings.container and os.path.expanduser(settings.container)
    return _outside_sandbox(settings, settings.executable, settings.stdin, image)


def stream_files(settings: Settings) -> list[str]:
    """The files outside its sandbox that the unit's stdout and stderr go to."""
    return _outside_sandbox(settings, settings.stdout, settings.stderr)


def _outside_sandbox(settings: Settings, *names: str | None) -> list[str]:
    # A function that stages nothing runs in the submitter's folder.
    stages = settings.input_staging or settings.output_staging or settings.scratch
    folder = settings.cwd or ("" if stages or settings.executable or settings.command else settings.folder)
    return [path for name in names if name is not None and os.path.isabs(path := os.path.join(folder, name))]


def inputs_digest(settings: Settings) -> bytes:
    """The unit's own outputs are left out of a folder that it reads."""
    own = {*settings.outputs, *stream_files(settings)}
    return combine("inputs", (path_digest(path, own) for path in (*settings.inputs, *program_files(settings))))


def outputs_digest(settings: Settings) -> bytes:
    return combine("outputs", map(path_digest, (*settings.outputs, *stream_files(settings))))


def has_files_in_place(settings: Settings) -> bool:
    """Whether the two digests above cover any file."""
    return bool(settings.inputs or settings.outputs or program_files(settings) or stream_files(settings))


def is_current(trace: Trace, settings: Settings) -> bool:
    """Whether the files that the unit uses in place are as the unit of `trace` read and left them."""
    return trace.inputs == inputs_digest(settings) and trace.outputs == outputs_digest(settings)


def listing(source: str) -> Listing:
    """The contents of a staged output. A folder counts file by file, since others may be merged into its target."""
    if not os.path.isdir(source):
        return {_FILE: path_digest(source if os.path.exists(source) else os.devnull)}
    if len(names := list(islice(files_in(source), _MOST_LISTED + 1))) > _MOST_LISTED or not names:
        return {_WHOLE_FOLDER: path_digest(source) if names else b""}
    return {os.fsencode(name): path_digest(f"{source}/{name}") for name in names}


def listing_of_matches(sources: Sequence[str]) -> Listing:
    """The contents of what a source with wildcards has matched. Too many files get a listing that never holds."""
    paths = (
        (f"{os.path.basename(source)}/{name}", f"{source}/{name}") if name else (os.path.basename(source), source)
        for source in sources
        for name in (files_in(source) if os.path.isdir(source) else [""])
    )
    if len(named := list(islice(paths, _MOST_MATCHED + 1))) > _MOST_MATCHED:
        return {_MATCHED: b"unlisted"}
    return {_MATCHED: b""} | {os.fsencode(name): path_digest(path) for name, path in named}


def is_delivered(item: Item, left: Listing) -> bool:
    """Whether the item's target holds what `listing` found at its source."""
    target = item.expanded().destination
    if _MATCHED in left:
        return _holds(target_folder(item.expanded()), left)
    if _FILE in left:
        target = os.path.join(target, item.name) if os.path.isdir(target) else target
        if left[_FILE] == path_digest(os.devnull):  # An empty STDOUT has no file in the sandbox.
            return os.path.isfile(target) and not os.path.getsize(target)
        return path_digest(target) == left[_FILE]
    if not os.path.isdir(target):
        return False
    # A link to a folder is made inside a target that is a folder already.
    return any(_holds(folder, left) for folder in (target, os.path.join(target, item.name)))


def _holds(folder: str, left: Listing) -> bool:
    return all(not digest or path_digest(f"{folder}/{os.fsdecode(name)}") == digest for name, digest in left.items())


class Watch:
    """Finds out whether files have the contents that a cache key was made from, and keep them while they are used."""

    def __init__(self, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped
        self._stamps: dict[str, bytes] = {}
        self._held = True

    def add(self, path: str, expected: bytes = b"") -> None:
        """Watch a path from now on. Its digest must be `expected`, if that is given."""
        self._stamps.setdefault(path, path_stamp(path, self._skipped))
        if expected and path_digest(path) != expected:
            self._held = False

    def spoil(self) -> None:
        self._held = False

    def release(self, paths: Iterable[str] | None = None) -> bool:
        """Stop watching these paths, or all. Return whether everything has been as expected so far."""
        for path in list(self._stamps) if paths is None else paths:
            if self._stamps.pop(path) != path_stamp(path, self._skipped):
                self._held = False
        return self._held
