"""Digests of the contents of files and folders. Stored cache keys are made from them, so they must not change."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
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


def path_digest(path: str) -> bytes:
    """The digest of a file's contents, or of a folder's names and contents. Links are followed.

    It is ABSENT for what cannot be read, and SPECIAL for a pipe, socket or device.
    """
    return _digest(path, {})


def _digest(path: str, folders: dict[tuple[int, int], bytes]) -> bytes:
    """`folders` has those that were entered, so that each is read once however many links lead to it."""
    try:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            if (identity := (found.st_dev, found.st_ino)) not in folders:
                names = sorted(os.listdir(path))
                folders[identity] = b"loop %d" % len(folders)
                parts = [os.fsencode(name) + _digest(f"{path}/{name}", folders) for name in names]
                folders[identity] = combine("folder", parts)
            return folders[identity]
        if not stat.S_ISREG(found.st_mode):
            return SPECIAL
        if time.time_ns() - found.st_ctime_ns < _SETTLED_NS:
            return _file_digest(path)
        return _settled_digest(path, found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError:
        return ABSENT


def _file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=1 << 16)
def _settled_digest(path: str, *version: int) -> bytes:
    return _file_digest(path)
