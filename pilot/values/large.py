"""Pickles whose large parts lie in value files.

What is stored in place of such a pickle is a `Manifest`, which says where its parts are. Arrays are pickled out of
band, so loading one maps its file and copies nothing.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from pilot.model.errors import IncorrectState
from pilot.model.manifest import MARK, Extent, Manifest, manifest_in
from pilot.model.records import LARGE_BYTES, Blob

from . import worker_state
from .scope import scope

Fetch = Callable[[Blob], memoryview]  # It gives a file's bytes, in writable memory that no other reader shares.
Save = Callable[[memoryview], Blob]

_MOST_HELD = 16 << 20
_FEW_FILES = 16


class LongStream(Exception):
    """A pickle has grown large from small objects, which no array or bytes among them accounts for."""


class Writer:
    """The file that a pickler writes to. Each large part becomes a file of its own, so equal parts are stored once.

    Pass `keeps_in_band` as the pickler's `buffer_callback`.
    """

    __slots__ = ("_held", "_inline", "_manifest", "_save", "_short")

    def __init__(self, save: Save, short: bool = False) -> None:
        """With `short`, a write may raise LongStream."""
        self._save, self._short = save, short
        self._held, self._inline = bytearray(), 0
        self._manifest: Manifest | None = None

    def write(self, data: Any) -> None:
        if type(data) is not bytes or len(data) >= LARGE_BYTES:
            data = pickle.PickleBuffer(data).raw()
            if self._is_large(len(data)):
                self.cut()
                self._parts().stream.append(self._place(data))
                return
        self._held += data
        if len(self._held) >= LARGE_BYTES:
            if self._short:
                raise LongStream
            if len(self._held) >= _MOST_HELD:
                self.cut()

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if not self._is_large(len(data := buffer.raw())):
            return True
        self._parts().buffers.append(self._place(data))
        return False

    def cut(self, ahead: bool = False) -> None:
        """End a piece of the stream here. `ahead` says that a whole pickle has ended which the reader passes over."""
        parts, held, self._held = self._parts(), self._held, bytearray()
        parts.ahead += ahead
        if self._inline + len(held) < LARGE_BYTES:
            self._inline += len(held)
            parts.stream.append(bytes(held))
        elif held:
            parts.stream.append(self._place(memoryview(held)))

    def finish(self, most_inline: int = LARGE_BYTES) -> bytes:
        """The pickle itself if it has at most `most_inline` bytes, and otherwise its manifest."""
        if self._manifest is None and len(self._held) <= most_inline:
            return bytes(self._held)
        if len(self._held) > most_inline:
            self._inline = LARGE_BYTES
        self.cut()
        return self._parts().encoded()

    def _parts(self) -> Manifest:
        if self._manifest is None:
            self._manifest = Manifest()
        return self._manifest

    def _is_large(self, size: int) -> bool:
        """Each file costs a sync, so a value with many parts has only its largest stored apart."""
        return size >= LARGE_BYTES and (size >= _MOST_HELD or len(self._parts().files) < _FEW_FILES)

    def _place(self, data: memoryview) -> Extent:
        (files := self._parts().files).append(self._save(data))
        return Extent(len(files) - 1, 0, len(data))


class OneFileWriter(Writer):
    """Puts all large parts into one file. Its `save` appends to that file, and gives the file as it then is."""

    __slots__ = ()

    def _place(self, data: memoryview) -> Extent:
        self._parts().files = [file := self._save(data)]
        return Extent(0, file.size - len(data), len(data))


def unpickler(stored: bytes | memoryview) -> pickle.Unpickler:
    """An unpickler for a pickle or a manifest. The files come from `scope.fetch`, or else from the worker."""
    if (parts := manifest_in(stored)) is None:
        return pickle.Unpickler(io.BytesIO(stored))
    if (fetch := scope.fetch or worker_state.fetch) is None:
        raise IncorrectState("this pilot's agent is of an earlier version of Pilot. Start a new pilot")
    files = list(map(fetch, parts.files))

    def view(part: bytes | Extent) -> memoryview:
        return memoryview(part) if isinstance(part, bytes) else files[part.file][part.offset : part.offset + part.size]

    reader = pickle.Unpickler(io.BufferedReader(_Joined(map(view, parts.stream))), buffers=map(view, parts.buffers))
    for _ in range(parts.ahead):
        reader.load()
    return reader


def load(stored: bytes) -> Any:
    """Load a pickle or a manifest. Stored arguments name this function."""
    return unpickler(stored).load() if stored.startswith(MARK) else pickle.loads(stored)


class _Joined(io.RawIOBase):
    """Reads several pieces of memory as one file."""

    def __init__(self, pieces: Iterable[memoryview]) -> None:
        self._pieces = deque(filter(len, pieces))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._pieces:
            return 0
        piece = self._pieces.popleft()
        size = min(len(piece), len(target))
        target[:size] = piece[:size]
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        return size
