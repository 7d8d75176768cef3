"""Prints what units write to stdout and stderr in the script's own terminal or cell."""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import pairwise

from msgspec.structs import replace

from pilot.client.connection.connection import Connected, Connection
from pilot.client.connection.mirror import record_of
from pilot.client.views import output
from pilot.model import history
from pilot.model.errors import DoesNotExist, PilotException
from pilot.model.records import Pilot, Unit
from pilot.model.states import FINAL, State
from pilot.model.work import TAIL_BYTES, decode_work, sandbox_path, settings_of

from . import staging

_INTERVAL = 0.1
_CHUNK_BYTES = 1 << 20
_OVERLAP_BYTES = 256


class _Lines:
    """Prints the whole lines of one output file, as its bytes are added in order."""

    def __init__(self, stream: str) -> None:
        self._stream, self._partial = stream, bytearray()
        self.size, self._end = 0, b""

    def add(self, data: bytes) -> None:
        self.size, self._end = self.size + len(data), (self._end + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            text, self._partial = (self._partial + whole + newline).decode(errors="replace"), bytearray()
            self._print(text)
        self._partial += rest

    def finish(self) -> None:
        """Print the last line, if it has no newline."""
        if partial := self._partial:
            self._partial = bytearray()
            self._print(partial.decode(errors="replace") + "\n")

    def is_start_of(self, data: bytes) -> bool:
        return data[: self.size].endswith(self._end)

    def _print(self, text: str) -> None:
        file = getattr(sys, self._stream)
        encoding = getattr(file, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):  # The script's own stream may have been closed.
            print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


class _Stream:
    """Follows "stdout" or "stderr" of one unit, through the `tries` that it has just started and all later ones."""

    def __init__(self, connection: Connection, name: str, unit: Unit, tries: int) -> None:
        self._connection, self._name, self._first = connection, name, unit.tries - tries + 1
        # An earlier run's file keeps the plain name while the agent checks the unit's inputs, so old files are skipped.
        earlier = unit.attempts[: self._first - 1]
        began = unit.attempts[len(earlier)].started if len(unit.attempts) > len(earlier) else unit.start_time
        self._since = (earlier[-1].stopped + began) / 2 if earlier and began else 0.0
        self._files: dict[int, _Lines] = {}  # The key is the inode, since each try renames the file of the last one.
        self._newest: _Lines | None = None  # This is the file that was last seen under the plain name.

    def read_files(self, unit: Unit) -> None:
        """Print what is new in the files that this host can see."""
        paths = [self._path(unit, pilot) for pilot in self._pilots(unit) if _is_visible(pilot)]
        for path in dict.fromkeys(paths):
            for number in range(self._first, unit.tries + 1):
                if (lines := self._read(f"{path}.{number}")) is not None:
                    lines.finish()
                    self._newest = None if lines is self._newest else self._newest
            self._newest = self._read(path) or self._newest

    def finish(self, unit: Unit) -> None:
        """Print all that is left of a final unit."""
        try:
            if unit.cached or not (pilots := self._pilots(unit)):
                return
            self._fetch_earlier_tries(unit, pilots)
            size = getattr(unit.outcome, f"{self._name}_size", 0)
            if size or len(pilots) > 1 or unit.outcome is None:
                self.read_files(unit)
            if size:
                self._print_stored(unit, pilots[-1], size)
        finally:
            for lines in self._files.values():
                lines.finish()

    def _pilots(self, unit: Unit) -> list[Pilot]:
        """The pilot of each try that is followed."""
        uids = [each.pilot for each in unit.attempts]
        if unit.assignment is not None and unit.assignment.started is not None and unit.pilot is not None:
            uids.append(unit.pilot)
        return [record_of(self._connection.mirror.pilots[uid]) for uid in uids[self._first - unit.tries - 1 :]]

    def _path(self, unit: Unit, pilot: Pilot) -> str:
        return os.path.join(sandbox_path(pilot.root or "", unit.uid, unit.order), self._name.upper())

    def _read(self, path: str) -> _Lines | None:
        lines = None
        with contextlib.suppress(OSError):
            # An empty file is not opened, because the agent may hand it on to another unit.
            if (found := os.stat(path)).st_size and found.st_mtime > self._since:
                with open(path, "rb") as file:
                    found = os.fstat(file.fileno())
                    lines = self._files.setdefault(found.st_ino, _Lines(self._name))
                    file.seek(lines.size)
                    while lines.size < found.st_size and (data := file.read(_CHUNK_BYTES)):
                        lines.add(data)
        return lines

    def _fetch(self, unit: Unit, pilot: Pilot, path: str) -> bytes | None:
        try:
            return staging.read_output(self._connection, replace(unit, pilot=pilot.uid), self._name, path)
        except DoesNotExist:
            return None

    def _fetch_earlier_tries(self, unit: Unit, pilots: list[Pilot]) -> None:
        """The store has only the last try's output. That of earlier tries on other hosts is in their files."""
        for position, (pilot, following) in enumerate(pairwise(pilots)):
            if not _is_visible(pilot):
                renamed = (pilot.spec.resource, pilot.root) == (following.spec.resource, following.root)
                path = self._path(unit, pilot) + (f".{self._first + position}" if renamed else "")
                (lines := _Lines(self._name)).add(self._fetch(unit, pilot, path) or b"")
                lines.finish()

    def _print_stored(self, unit: Unit, pilot: Pilot, size: int) -> None:
        """Print what the last try's file did not give, because it is on another host or has been removed."""
        lines = self._newest if _is_visible(pilot) else None
        if lines is not None and lines.size >= size:
            return
        data = self._fetch(unit, pilot, self._path(unit, pilot)) if size > TAIL_BYTES else None
        if data is None:
            data = self._connection.read(unit, getattr(unit.outcome, self._name))
        cut = max(0, size - len(data))
        if lines is None or not (cut or lines.is_start_of(data)):
            lines = self._files[-1] = _Lines(self._name)
        if (missed := cut - lines.size) > 0:
            lines.finish()
            lines.add(output.cut_mark(missed).encode() + data)
        else:
            lines.add(data[-missed:])


def _is_visible(pilot: Pilot) -> bool:
    return pilot.spec.local or os.path.isdir(pilot.root or "")


class Echo:
    """Follows a Session's units. A thread prints their output as it grows, and a wait prints the rest of it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._all = False
        self._chosen: set[str] = set()
        self._changes: deque[tuple[Unit, int]] = deque()  # Each has the number of tries that it has newly started.
        self._lock = threading.RLock()  # It guards `_running`, and is held while printing.
        self._running: dict[str, tuple[Unit, list[_Stream]]] = {}
        self._pid: int | None = os.getpid()  # Only this process prints, and none does once it is exiting.
        connection.mirror.observer = self
        atexit.register(self._at_exit)
        # Jupyter sends the output of a `threading.Thread` to the cell that started it, and not to the present one.
        _thread.start_new_thread(self._run, ())

    def follow_all(self) -> None:
        """Follow every unit from now on, also those that run already."""
        mirror, records = self._connection.mirror, self._connection.store.records
        if not self._all:
            self._all = True
            running = mirror.load(lambda: records.units(state=str(State.EXECUTING)))
            with mirror.changed:
                self._changes.extend((unit, 1) for unit in map(record_of, running) if unit.state is State.EXECUTING)

    def follow(self, units: Iterable[Unit]) -> None:
        """Follow these units, which are about to be submitted."""
        self._chosen.update(unit.uid for unit in units)

    def follow_submitted(self, unit: Connected[Unit]) -> None:
        """Follow a unit that may have started or ended already, from the beginning of its latest try."""
        with self._connection.mirror.changed:
            if not self._all and (record := record_of(unit)).uid not in self._chosen:
                self._chosen.add(record.uid)
                if record.tries and (record.state is State.EXECUTING or record.state in FINAL):
                    self._changes.append((record, 1))
        self.flush()

    def stop(self) -> None:
        """Follow no further units."""
        self._all = False

    def note(self, units: Iterable[Unit], position: int) -> None:
        for unit in units:
            if unit.tries and (self._all or unit.uid in self._chosen):
                started = sum(state is State.EXECUTING for state, _, _ in history.steps(unit.history, position))
                self._changes.append((unit, started))

    def flush(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            while self._changes and self._pid is not None:
                unit, started = self._changes.popleft()
                with contextlib.suppress(PilotException):  # The wait itself reports a store that is gone.
                    self._advance(unit, started)

    def _advance(self, unit: Unit, started: int) -> None:
        if unit.uid in self._running:
            streams = self._running.pop(unit.uid)[1]
        elif started and not _printed_nothing(unit, started):
            settings = settings_of(decode_work(self._connection.read(unit, unit.work)).settings)
            names = [name for name in ("stdout", "stderr") if getattr(settings, name) is None]
            streams = [_Stream(self._connection, name, unit, started) for name in names]
        else:
            streams = []
        if unit.state in FINAL:
            self._chosen.discard(unit.uid)
            for stream in streams:
                stream.finish(unit)
        elif streams:
            self._running[unit.uid] = unit, streams

    def _run(self) -> None:
        while not self._connection.closed:
            self.flush()
            began = time.monotonic()
            for uid in list(self._running):
                self._read_files(uid)
            # Looking at thousands of files is slow on a network file system, so it gets a fifth of the time at most.
            time.sleep(max(_INTERVAL, 4 * (time.monotonic() - began)))
        atexit.unregister(self._at_exit)

    def _read_files(self, uid: str) -> None:
        with self._lock:
            if uid in self._running:
                unit, streams = self._running[uid]
                for stream in streams:
                    stream.read_files(unit)

    def _at_exit(self) -> None:
        """The interpreter aborts if it ends while another thread is printing."""
        if self._pid == os.getpid():
            with self._lock:
                self.flush()
                self._pid = None
                self._running.clear()


def _printed_nothing(unit: Unit, tries: int) -> bool:
    outcome = unit.outcome
    return unit.state in FINAL and tries == 1 and outcome is not None and not outcome.stdout_size + outcome.stderr_size


def echo_of(connection: Connection) -> Echo:
    """Return the connection's Echo, which is made on first use."""
    with connection.mirror.changed:
        return observer if isinstance(observer := connection.mirror.observer, Echo) else Echo(connection)
