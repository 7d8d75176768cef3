"""A unit's folder and its output files. All that touches them may block, and so is for operations."""

import contextlib
import itertools
import os
import shutil
import stat
from functools import cache

from pilot.model.work import TAIL_BYTES, Settings
from pilot.staging.local import STREAMS, remove
from pilot.system import libc

from .capacity import is_shortage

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

    def __len__(self) -> int:
        return len(self._kept)

    def take(self, path: str) -> tuple[int, int] | None:
        """Move a spare sandbox to `path`, unless something is there. Return its stdout and stderr descriptors."""
        if (spare := self._pop()) is None:
            return None
        try:
            os.rename(spare[0], path)
        except OSError:
            self._kept.append(spare)
            return None
        return spare[1:]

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
        while (spare := self._pop()) is not None:
            path, *descriptors = spare
            shutil.rmtree(path, ignore_errors=True)
            for descriptor in descriptors:
                os.close(descriptor)

    def _pop(self) -> tuple[str, int, int] | None:
        try:
            return self._kept.pop()  # Operations on several threads may be here at once.
        except IndexError:
            return None


class Sandbox:
    """Units write straight to their output files, so no output passes through the agent."""

    def __init__(self, path: str, pool: SandboxPool | None = None) -> None:
        """Give a `pool` only if the unit's output goes to the sandbox's own files."""
        self.path, self._pool = path, pool
        self.descriptors: dict[int, int] = {}  # Maps the unit's descriptor numbers to the agent's.
        self._own: dict[int, str] = {}  # The output files that the user did not name, by stream.
        self._named: dict[int, str] = {}  # The others.
        self._parked: set[int] = set()  # The streams whose descriptors only name their files.
        self._made = self._recycled = False
        self.in_use = path  # What is being opened, read or written.
        self.abandoned = False  # The loop sets this to have an operation stop as soon as it can.

    def make(self) -> None:
        if self._made:
            return
        self._made = True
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
        if 0 not in self.descriptors:  # After a shortage of descriptors, this is called again.
            stdin = settings.stdin
            self.descriptors[0] = self._open(os.path.join(folder, stdin), os.O_RDONLY) if stdin else _no_input()
        if 2 in self.descriptors:
            return
        flags = os.O_CREAT | os.O_APPEND | (0 if resumed else os.O_TRUNC)
        for stream, chosen in ((1, settings.stdout), (2, settings.stderr)):
            if stream in self.descriptors:
                continue
            if chosen is None:
                self.in_use = path = self._own[stream] = f"{self.path}/{STREAMS[stream - 1]}"
                if number > 1 and not resumed:  # The output of the last try is kept.
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(path, f"{path}.{number - 1}")
                self.descriptors[stream] = self._open(path, flags | os.O_RDWR)
            else:
                self.in_use = path = self._named[stream] = os.path.join(folder, chosen)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self.descriptors[stream] = self._open(path, flags | os.O_WRONLY)
        if self._pool is not None:
            self._pool.note_new(self.path, self.descriptors[1], self.descriptors[2])

    def _open(self, path: str, flags: int) -> int:
        """A named pipe is waited for until its other end is open, as a shell does."""
        self.in_use = path
        while not self.abandoned:
            with contextlib.suppress(InterruptedError):
                return libc.open_once(path, flags)
        raise InterruptedError(path)

    def close_input(self) -> None:
        if (stdin := self.descriptors.pop(0, None)) is not None and stdin != _no_input():
            _close(stdin)

    def park_named_outputs(self, pipes_too: bool) -> None:
        """Swap the descriptors of the files that the user has named for ones that only name those files.

        Each new process closes its copies of the agent's descriptors. For a file that is open on a stalled file system
        that can block, which would stop units that have nothing to do with it.
        """
        for stream in self._named.keys() - self._parked:
            with contextlib.suppress(OSError):
                ours = self.descriptors[stream]
                if pipes_too or stat.S_ISREG(os.fstat(ours).st_mode):
                    self.descriptors[stream] = os.open(f"/proc/self/fd/{ours}", os.O_PATH)
                    self._parked.add(stream)
                    os.close(ours)

    def write(self, stream: int, data: bytes) -> None:
        self.in_use, ours = self._named.get(stream, self.path), self.descriptors[stream]
        if parked := stream in self._parked:
            ours = os.open(f"/proc/self/fd/{ours}", os.O_WRONLY | os.O_APPEND)
        try:
            while data and not self.abandoned:
                data = data[os.write(ours, data) :]
        finally:
            if parked:
                os.close(ours)

    def recycle(self) -> None:
        """Offer the sandbox of an ended unit to the pool."""
        pool, streams, self.in_use = self._pool, self.descriptors, self.path
        if pool is not None and pool.wanted and pool.keep(self.path, streams[1], streams[2]):
            del streams[1], streams[2]
            self._recycled = True

    def tail(self, stream: int) -> tuple[bytes, int]:
        """The end of a stream, and its whole size."""
        self.in_use = self._named.get(stream, self.path)
        try:
            if (ours := self.descriptors.get(stream)) is None or not (size := os.fstat(ours).st_size):
                return b"", 0
            if stream not in self._named:
                return os.pread(ours, TAIL_BYTES, max(0, size - TAIL_BYTES)), size
            with open(f"/proc/self/fd/{ours}", "rb", buffering=0) as file:
                return os.pread(file.fileno(), TAIL_BYTES, max(0, size - TAIL_BYTES)), size
        except OSError as error:
            if is_shortage(error):
                raise
            return b"", 0

    def close(self) -> bool:
        """Remove what is empty, the sandbox included. Return whether the sandbox is still there."""
        self.close_input()
        self.in_use = self.path
        while self.descriptors:
            stream, ours = self.descriptors.popitem()
            with contextlib.suppress(OSError):
                # A unit may have put a file of its own under that name.
                empty = stream in self._own and (found := os.fstat(ours)).st_size == 0 and found.st_nlink
                if empty and not self.abandoned:
                    os.unlink(self._own[stream])
            _close(ours)
        if self.abandoned:  # The next try may be using the sandbox by now.
            return True
        if self._recycled:
            return False
        try:
            os.rmdir(self.path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def _close(descriptor: int) -> None:
    """A broken file system fails the call, but the descriptor is closed all the same."""
    with contextlib.suppress(OSError):
        os.close(descriptor)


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


def last_words(tail: bytes) -> str:
    """The last line. If that only names a line of `pre_exec` that has failed, what came before it follows."""
    if not (said := last_line(tail)).startswith("pre_exec failed: "):
        return said
    cause = last_line(tail.rpartition(b"pre_exec failed: ")[0])
    return f"{said} ({cause})" if cause else said
