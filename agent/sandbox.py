"""A unit's folder and its output files."""

import contextlib
import itertools
import os
import shutil
from functools import cache

from pilot.model.work import TAIL_BYTES, Settings
from pilot.staging.local import STREAMS, remove

_SORTED = sorted(STREAMS)


@cache
def _no_input() -> int:
    return os.open(os.devnull, os.O_RDONLY)


class SandboxPool:
    """Sandboxes that brief units left untouched, kept with their open output files for the units in the queue.

    Two renames cost a fraction of making and removing a folder and two files, most of all on a network file system.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix, self._serial = prefix, itertools.count()
        self._kept: list[tuple[str, int, int]] = []
        self._modes: list[int] | None = None  # The modes of a new sandbox and its two files.
        self.wanted = False  # Sandboxes are kept only while orders are queued.

    def take(self, path: str) -> tuple[int, int] | None:
        """Move a spare sandbox to `path`, unless something is there. Return its stdout and stderr descriptors."""
        if not self._kept:
            return None
        try:
            os.rename(self._kept[-1][0], path)
        except OSError:
            return None
        return self._kept.pop()[1:]

    def note_new(self, path: str, stdout: int, stderr: int) -> None:
        self._modes = self._modes or [os.stat(each).st_mode for each in (path, stdout, stderr)]

    def keep(self, path: str, stdout: int, stderr: int) -> bool:
        """Keep a sandbox as a spare if its unit has changed nothing in it. Return whether it was kept."""
        try:
            folder, out, err = os.stat(path), os.fstat(stdout), os.fstat(stderr)
            if out.st_size or err.st_size or out.st_nlink != 1 or err.st_nlink != 1:
                return False
            if [folder.st_mode, out.st_mode, err.st_mode] != self._modes or sorted(os.listdir(path)) != _SORTED:
                return False
            os.rename(path, spare := f"{self._prefix}.{next(self._serial)}")
        except OSError:
            return False
        self._kept.append((spare, stdout, stderr))
        return True

    def clear(self) -> None:
        while self._kept:
            path, *descriptors = self._kept.pop()
            shutil.rmtree(path, ignore_errors=True)
            for descriptor in descriptors:
                os.close(descriptor)


class Sandbox:
    """Units write straight to their output files, so no output passes through the agent."""

    def __init__(self, path: str, pool: SandboxPool | None = None) -> None:
        """Give a `pool` only if the unit's output goes to the sandbox's own files."""
        self.path, self._pool = path, pool
        self.descriptors: dict[int, int] = {}  # Maps the unit's descriptor numbers to the agent's.
        self._own: dict[int, str] = {}  # The output files that the user did not name, by stream.
        self._recycled = False

    def make(self) -> None:
        if self._pool is not None and (taken := self._pool.take(self.path)):
            self.descriptors = {1: taken[0], 2: taken[1]}
            self._own = {1: f"{self.path}/{STREAMS[0]}", 2: f"{self.path}/{STREAMS[1]}"}
            return
        while True:
            try:
                os.mkdir(self.path)
            except FileNotFoundError:  # Any agent removes the parent folder when it finds that empty.
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                continue
            except FileExistsError:
                self._pool = None
            return

    def open_streams(self, settings: Settings, folder: str, number: int, resumed: bool) -> None:
        """Open the standard streams of try `number`. The user's relative paths start from `folder`."""
        self.descriptors[0] = (
            os.open(os.path.join(folder, settings.stdin), os.O_RDONLY) if settings.stdin else _no_input()
        )
        if 1 in self.descriptors:
            return
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | (0 if resumed else os.O_TRUNC)
        for descriptor, chosen in ((1, settings.stdout), (2, settings.stderr)):
            if chosen is None:
                path = self._own[descriptor] = f"{self.path}/{STREAMS[descriptor - 1]}"
                if number > 1 and not resumed:  # The output of the last try is kept.
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(path, f"{path}.{number - 1}")
            else:
                path = os.path.join(folder, chosen)
                os.makedirs(os.path.dirname(path), exist_ok=True)
            self.descriptors[descriptor] = os.open(path, flags, 0o666)
        if self._pool is not None:
            self._pool.note_new(self.path, self.descriptors[1], self.descriptors[2])

    def recycle(self) -> None:
        """Offer the sandbox of an ended unit to the pool."""
        pool, streams = self._pool, self.descriptors
        if pool is not None and pool.wanted and pool.keep(self.path, streams[1], streams[2]):
            del streams[1], streams[2]
            self._recycled = True

    def tail(self, descriptor: int) -> tuple[bytes, int]:
        """The end of a stream, and its whole size."""
        try:
            size = os.fstat(self.descriptors[descriptor]).st_size if descriptor in self.descriptors else 0
            return os.pread(self.descriptors[descriptor], TAIL_BYTES, max(0, size - TAIL_BYTES)) if size else b"", size
        except OSError:
            return b"", 0

    def close(self) -> bool:
        """Remove what is empty, the sandbox included. Return whether the sandbox is still there."""
        if self.descriptors.get(0) == _no_input():
            del self.descriptors[0]
        for descriptor, ours in self.descriptors.items():
            with contextlib.suppress(OSError):
                # A unit may have put a file of its own under that name.
                if descriptor in self._own and (found := os.fstat(ours)).st_size == 0 and found.st_nlink:
                    os.unlink(self._own[descriptor])
            os.close(ours)
        self.descriptors = {}
        if self._recycled:
            return False
        try:
            os.rmdir(self.path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def remove_sandbox(path: str, keep_stdout: bool) -> None:
    """Remove a sandbox. A long stdout is the only copy of a command's result, and so is kept."""
    with contextlib.suppress(OSError):
        for name in () if os.path.islink(path) else os.listdir(path):
            if not (keep_stdout and name == STREAMS[0]):
                remove(f"{path}/{name}")
        os.rmdir(path)


def last_line(tail: bytes) -> str:
    lines = tail[-2000:].decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:200] if lines else ""
