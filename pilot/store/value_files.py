"""Large values, each in a file that never changes.

The files lie in the store's own folder where it has one and this host sees it. Elsewhere the store holds their bytes
as blobs, and the files are a cache. In both cases a file is written as a draft, and gets its name only once it is
durable.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.records import Blob
from pilot.model.work import file_name
from pilot.system import mappings
from pilot.system.locks import taking_turns
from pilot.system.state_folder import private_folder

from .blobs import CHUNK, Blobs

CACHE_BYTES = 8 << 30
_SHARED = "shared"  # Files in this group are named by their content. Each other group has one pilot's results.
_DRAFTS = "drafts"
_ALIGNMENT = 64  # Arrow and vector instructions want this of their buffers.
_LONGEST_UNIT_NAME = 180  # A file's whole name may have 255 bytes.
_ABANDONED_AFTER = 6 * 3600  # A client's draft that has not grown for this many seconds has lost its writer.


class Location(Struct, frozen=True, array_like=True):
    """Where a host keeps one Session's value files."""

    folder: str
    is_cache: bool


class Draft:
    """A value file that is being written. It exists from the first `append`."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key, self._size = path, key, 0

    def append(self, data: memoryview) -> Blob:
        """Add `data`, aligned, and return the file as it now is."""
        offset = -(-self._size // _ALIGNMENT) * _ALIGNMENT
        with _explained(self._path):
            private_folder(self._path.parent)
            with _opened(self._path, os.O_WRONLY | (0 if self._size else os.O_CREAT)) as descriptor:
                mappings.write_ahead(descriptor, data, offset)
        self._size = offset + len(data)
        return Blob(self._key, self._size)


class ValueFiles:
    """One Session's value files. A key is a group and a name, with a slash between them."""

    def __init__(self, locate: Callable[[], Location], blobs: Callable[[], Blobs]) -> None:
        """Neither function is called before it is needed, so a worker that sees the files never opens the store."""
        self._locate, self._blobs = locate, blobs
        self._cached_since_trim = 0
        self._location: Location | None = None

    @property
    def location(self) -> Location:
        if self._location is None:
            self._location = self._locate()
        return self._location

    def has(self, file: Blob) -> bool:
        """Whether this host has the file, which is then durable."""
        return self._path(file.key).exists()

    def save(self, data: memoryview) -> Blob:
        """Store `data` durably, unless the Session has these bytes already."""
        import xxhash  # Only a process that submits large arguments needs it.

        file = Blob(f"{_SHARED}/{xxhash.xxh3_128_hexdigest(data)}", len(data))
        if not self.has(file):
            self.write(data, file)
        return file

    def result_draft(self, pilot: str, unit: str, attempt: int) -> Draft:
        """The draft of a unit's result, which its agent commits or discards."""
        key = f"{file_name(pilot)}/{_try_name(unit, attempt)}.{os.urandom(6).hex()}"
        return Draft(self._draft_path(key), key)

    def commit(self, file: Blob) -> None:
        """Make a result's draft durable and give it its name, unless that has been done."""
        try:
            self._commit(self._draft_path(file.key), file)
        except FileNotFoundError:
            if not self._is_committed(file):
                raise DoesNotExist(f"its file in {self.location.folder} is gone, or on another host") from None

    def can_commit(self, file: Blob) -> bool:
        """Whether this host sees a result's draft, or needs none."""
        return os.path.exists(self._draft_path(file.key)) or self._is_committed(file)

    def sync_draft(self, file: Blob) -> None:
        """A draft that cannot be synced is deleted, since a second sync would not report the fault again."""
        try:
            _sync(self._draft_path(file.key))
            _sync_folders(self._draft_path(file.key))
        except OSError:
            _remove([self._draft_path(file.key)])

    def discard_drafts(self, pilot: str) -> None:
        _remove(each.path for each in self._entries(_DRAFTS) if each.name.startswith(f"{file_name(pilot)}~"))

    def discard_try(self, pilot: str, unit: str, attempt: int) -> None:
        """Delete one try's draft. Its report may come late or twice, when a later try is writing its own."""
        name = f"{file_name(pilot)}~{_try_name(unit, attempt)}"
        _remove(each.path for each in self._entries(_DRAFTS) if each.name.rpartition(".")[0] == name)

    def discard_abandoned_drafts(self) -> None:
        """Delete what killed clients have left half written."""
        drafts = (each for each in self._entries(_DRAFTS) if each.name.startswith(f"{_SHARED}~"))
        _remove(path for changed, _, path in _described(drafts) if changed < time.time() - _ABANDONED_AFTER)

    def map(self, file: Blob) -> memoryview:
        """The file's bytes, copy-on-write. One that this host lacks is first copied here, once for all its readers."""
        if (view := self._view(self._draft_path(file.key), file, may_map=True)) is not None:
            return view  # The child of an early order may start before its parent's result is synced.
        while (view := self._view(self._path(file.key), file, may_map=True)) is None:
            with taking_turns(private_folder(self._path(_DRAFTS)) / f"lock~{file.key[-1]}"):
                if not self.has(file):
                    self._download(file)
        return view

    def read(self, file: Blob, may_map: bool) -> memoryview:
        """As `map`, but a file that this host lacks is read into memory."""
        if (view := self._view(self._path(file.key), file, may_map)) is None:
            view = memoryview(bytearray(file.size))
            for index, chunk in enumerate(self._blobs().chunks(file, on_request=True)):
                view[index * CHUNK : (index + 1) * CHUNK] = chunk
        return view

    def copy_to(self, other: "ValueFiles", file: Blob) -> None:
        """Give another Session this one's file. A hard link does that where it can."""
        if not other.has(file) and (self.location.is_cache or not other.link(self._path(file.key), file)):
            other.write(self.map(file), file)

    def link(self, source: Path, file: Blob) -> bool:
        """Adopt a durable file without copying it. Return whether that was possible."""
        if self.location.is_cache:
            return False
        try:
            os.link(source, private_folder((path := self._path(file.key)).parent) / path.name)
            _sync_folders(path)
        except OSError:
            return False
        return True

    def write(self, data: memoryview, file: Blob) -> None:
        """Store `data` durably under a name."""
        with self._own_draft() as path:
            Draft(path, file.key).append(data)
            self._commit(path, file)

    def upload(self, file: Blob) -> None:
        """Put a file of the store's folder into its blobs too, for a host that does not see that folder."""
        self._upload(self._path(file.key), file)

    def results_of(self, pilot: str) -> set[str]:
        """The keys of all results that a pilot has stored, whole or in part."""
        group = file_name(pilot)
        return {f"{group}/{each.name}" for each in self._entries(group)} | self._blobs().keys_within(group)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            _remove([self._path(key)])
            self._blobs().delete_within(key)

    def trim_cache(self, most_bytes: int = CACHE_BYTES) -> None:
        """Delete the oldest files of a cache. A reader's mapping outlasts that."""
        if self._location is None or not self._location.is_cache:
            return
        groups = [each.name for each in self._entries("") if each.name != _DRAFTS]
        files = sorted(_described(each for group in groups for each in self._entries(group)), reverse=True)
        held = 0
        for _, size, path in files:
            if held >= most_bytes:
                _remove([path])
            held += size

    def erase(self) -> None:
        shutil.rmtree(self.location.folder, ignore_errors=True)

    def _is_committed(self, file: Blob) -> bool:
        return self.has(file) or self._blobs().has(file)

    def _path(self, key: str) -> Path:
        return Path(self.location.folder, key)

    def _draft_path(self, key: str) -> Path:
        return self._path(_DRAFTS) / key.replace("/", "~")

    def _entries(self, group: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(f"{self.location.folder}/{group}"))
        except OSError:
            return []

    @contextlib.contextmanager
    def _own_draft(self) -> Iterator[Path]:
        path = self._draft_path(f"{_SHARED}/{os.urandom(8).hex()}")
        try:
            yield path
        finally:
            _remove([path])

    def _commit(self, draft: Path, file: Blob, is_uploaded: bool = False) -> None:
        path = self._path(file.key)
        with _explained(path):
            if not self.location.is_cache:
                _sync(draft)
            elif not is_uploaded:
                self._upload(draft, file)
            os.rename(draft, private_folder(path.parent) / path.name)
            if not self.location.is_cache:
                _sync_folders(path)
        self._cached_since_trim += file.size
        if self._cached_since_trim > CACHE_BYTES // 8:
            self._cached_since_trim = 0
            self.trim_cache()

    def _upload(self, path: Path, file: Blob) -> None:
        with _opened(path, os.O_RDONLY) as descriptor:
            self._blobs().write_chunks(file, lambda offset: os.pread(descriptor, CHUNK, offset))

    def _download(self, file: Blob) -> None:
        with self._own_draft() as path:
            draft = Draft(path, file.key)
            for chunk in self._blobs().chunks(file, on_request=True):
                draft.append(memoryview(chunk))
            self._commit(path, file, is_uploaded=True)

    def _view(self, path: Path, file: Blob, may_map: bool) -> memoryview | None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as source:
            # Reading past the end of a mapped file would kill the process.
            if (size := os.fstat(source.fileno()).st_size) != file.size:
                raise DoesNotExist(
                    f"The value file {path} is damaged: it has {size:,} of {file.size:,} bytes. Restore it from a copy."
                )
            if not may_map or (view := mappings.private_view(source.fileno(), size)) is None:
                source.readinto(view := memoryview(bytearray(size)))
            return view
        return None


def unit_of(key: str) -> str:
    """The uid of the unit that wrote a result. For a very long one this is a text that names no unit."""
    return unquote(key.partition("/")[2].rpartition("~")[0])


def _try_name(unit: str, attempt: int) -> str:
    if len(name := file_name(unit)) > _LONGEST_UNIT_NAME:
        name = hashlib.blake2b(name.encode(), digest_size=16).hexdigest()
    return f"{name}~{attempt}"


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        problem = DatabaseError(
            f"A large value cannot be written to {path.parent.parent}: {error.strerror}. "
            "Make room there, for example with `pilot rm`."
        )
        problem.lasting = True
        raise problem from None


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _sync_folders(path: Path) -> None:
    """The folders of a file's group, Session and store may all be new. Syncing one that is unchanged costs little."""
    for folder in path.parents[:4]:
        with contextlib.suppress(PermissionError):
            _sync(folder)


def _described(entries: Iterable[os.DirEntry[str]]) -> Iterator[tuple[float, int, str]]:
    for entry in entries:
        with contextlib.suppress(OSError):
            yield (facts := entry.stat()).st_mtime, facts.st_size, entry.path


def _remove(paths: Iterable[str | Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
