"""Digests of the contents of files and folders. Stored cache keys are made from them, so they must not change."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

ABSENT, SPECIAL = b"absent", b"special"
_SETTLED_NS = 2 * 10**9  # Some file systems give all changes within two seconds the same time.


def combine(kind: str, parts: Iterable[bytes]) -> bytes:
    """One digest for a sequence of parts."""
    digest = hashlib.blake2b(kind.encode(), digest_size=20)
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


def path_digest(path: str, skipped: Collection[str] = ()) -> bytes:
    """The digest of a file's contents, or of a folder's names and contents without the paths in `skipped`.

    Links are followed. It is ABSENT for what cannot be read, and SPECIAL for a pipe, socket or device.
    """
    return _walk(path, _contents, skipped, {})


def path_stamp(path: str, skipped: Collection[str] = ()) -> bytes:
    """Like `path_digest`, but of sizes and times. It changes with every write, even one of the same contents."""
    return _walk(path, lambda path, found: repr((_version(found), _version(os.lstat(path)))).encode(), skipped, {})


def _walk(
    path: str,
    of_file: Callable[[str, os.stat_result], bytes],
    skipped: Collection[str],
    folders: dict[tuple[int, int], bytes],
) -> bytes:
    """`folders` has those that were entered, so that each is read once however many links lead to it."""
    try:
        found = os.stat(path)
        if not stat.S_ISDIR(found.st_mode):
            return of_file(path, found) if stat.S_ISREG(found.st_mode) else SPECIAL
        if (identity := (found.st_dev, found.st_ino)) not in folders:
            names = [name for name in sorted(os.listdir(path)) if f"{path}/{name}" not in skipped]
            folders[identity] = b"loop %d" % len(folders)
            parts = [os.fsencode(name) + _walk(f"{path}/{name}", of_file, skipped, folders) for name in names]
            folders[identity] = combine("folder", parts)
        return folders[identity]
    except OSError:
        return ABSENT


def _version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _contents(path: str, found: os.stat_result) -> bytes:
    settled = time.time_ns() - found.st_ctime_ns >= _SETTLED_NS
    return _remembered_digest(path, _version(found)) if settled else _file_digest(path)


def _file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=1 << 16)
def _remembered_digest(path: str, version: tuple[int, ...]) -> bytes:
    return _file_digest(path)
