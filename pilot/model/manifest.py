"""What is stored in place of a pickle whose large parts lie in value files. This is part of the stored format."""

import msgspec

from .records import Blob

MARK = b"\x80\x50"  # Pickle reads this as a protocol from the future, so an earlier version of Pilot refuses it.


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of one of a manifest's files."""

    file: int
    offset: int
    size: int


class Manifest(msgspec.Struct, array_like=True):
    """A file stands in `files` once for each value that must not share its memory."""

    files: list[Blob] = []
    stream: list[bytes | Extent] = []  # the pickle, piece by piece
    buffers: list[Extent] = []  # its out-of-band buffers
    ahead: int = 0  # This many pickles come first, and only fill the memo.

    def encoded(self) -> bytes:
        return MARK + msgspec.msgpack.encode(self)


def manifest_in(stored: bytes | memoryview) -> Manifest | None:
    """None for a plain pickle."""
    if stored[: len(MARK)] != MARK:
        return None
    return msgspec.msgpack.decode(memoryview(stored)[len(MARK) :], type=Manifest)


def files_of(stored: bytes | memoryview) -> list[Blob]:
    """The value files that a stored pickle needs."""
    return [] if (manifest := manifest_in(stored)) is None else manifest.files
