"""Notices that a SQLite store's files were deleted, replaced or cut short. SQLite would go on using the old ones."""

import os
from pathlib import Path

import apsw

from pilot.model.errors import StoreLost


class StoreFiles:
    """Remembers which files this process has opened."""

    def __init__(self, path: Path) -> None:
        self._path, self._log = str(path), f"{path}-wal"
        self._inodes: dict[str, int] = {}
        self._sizes: dict[str, int] = {}

    def remember(self) -> None:
        """Call this while a connection is open, since SQLite deletes the write-ahead log with the last one."""
        self._inodes = {name: os.stat(name).st_ino for name in (self._path, self._log)} | self._inodes

    def forget_log(self) -> None:
        self._inodes = {name: inode for name, inode in self._inodes.items() if name != self._log}
        self._sizes = {}

    def verify(self, db: apsw.Connection | None = None) -> None:
        """Raise StoreLost unless the files are in place and whole. It takes `db` to tell the latter."""
        for name, inode in self._inodes.items():
            earlier_size = self._sizes.get(name, 0)  # Read first, since another thread may store a later one.
            try:
                found = os.stat(name)
            except (FileNotFoundError, NotADirectoryError):
                raise StoreLost.gone(self._path, f"{self._describe(name)} was deleted or moved") from None
            if found.st_ino != inode:
                raise StoreLost.gone(self._path, f"{self._describe(name)} was replaced by another")
            if db is not None:
                if found.st_size < earlier_size and not self._is_whole(db, name):
                    raise StoreLost.damaged(self._path, f"{self._describe(name)} was cut short")
                self._sizes[name] = found.st_size

    def _describe(self, name: str) -> str:
        return "its file" if name == self._path else f"its write-ahead log {os.path.basename(name)}"

    def _is_whole(self, db: apsw.Connection, name: str) -> bool:
        """SQLite shrinks a file too, by a checkpoint or a vacuum. Only one that then lacks pages is read through."""
        db.release_memory()  # Cached pages would hide the damage.
        try:
            pages = db.pragma("wal_checkpoint", "NOOP")[1] if name == self._log else db.pragma("page_count")
            size = os.stat(name).st_size
            if not size and name == self._path:
                return False
            return bool(size >= pages * db.pragma("page_size") or db.pragma("quick_check", 1) == "ok")
        except apsw.Error as error:
            if shows_damage(error):
                return False
            raise


def shows_damage(error: Exception) -> bool:
    return (
        isinstance(error, apsw.CorruptError | apsw.NotADBError)
        or getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_SHORT_READ
        or (isinstance(error, apsw.SQLError) and "no such table" in str(error))
    )
