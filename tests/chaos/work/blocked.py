"""Three units for each wave whose stdin or stdout is a named pipe. Two pipes are opened later, and one never is."""

import contextlib
import os
import threading
import time
from collections import defaultdict

from pilot import CANCELED, shell
from tests.chaos.lab import derive, logged_command
from tests.chaos.plan import Expected

ZEROS = 200_000  # This is more than a pipe holds.
LONGEST_DELAY = 5


def line_for(plan, wave):
    return derive(plan.seed, f"reader/{wave}").hex()


def submit(plan, wave, lab):
    """Even waves have commands, and odd waves functions."""
    (plan.folder / "pipes").mkdir(exist_ok=True)
    for role in ("reader", "writer", "abandoned"):
        pipe = plan.folder / f"pipes/{role}-{wave}"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(pipe)
        writes = role == "writer" or (role == "abandoned" and wave % 4 > 1)
        fields = {"name": f"{role}/{wave}", "priority": 1, "cores": 0, "stdout" if writes else "stdin": pipe}
        if wave % 2 and writes:
            yield lab.write_zeros.with_options(**fields).distribute(ZEROS)
        elif wave % 2:
            yield lab.read_line.with_options(**fields).distribute()
        else:
            lines = f'printf "$tag %0{ZEROS}d\\n" 0' if writes else 'read -r line; printf %s "$line"'
            yield shell.with_options(**fields).distribute(logged_command(plan.folder, lines, tag_to=2))


def expected(plan, wave):
    return {
        f"reader/{wave}": Expected(line_for(plan, wave)),
        f"writer/{wave}": Expected(None if wave % 2 else ""),
        f"abandoned/{wave}": Expected(state=CANCELED),
    }


def has_reader(pipe):
    try:
        os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class OtherEnds(threading.Thread):
    """Opens the pipes of readers and writers some seconds after they appear, and then serves every try."""

    def __init__(self, plan):
        super().__init__(daemon=True)
        self.plan, self.stopping = plan, threading.Event()
        self.opened = {}  # The time from which each unit's pipe has been served, by the unit's name
        self.received = defaultdict(bytes)
        self._drained = {}

    def run(self):
        while not self.stopping.wait(0.1):
            for pipe in self.plan.folder.glob("pipes/[rw]*"):
                name = pipe.name.replace("-", "/")
                if name not in self.opened:
                    self.opened[name] = time.time() + self.plan.rng(name).uniform(1, LONGEST_DELAY)
                if time.time() >= self.opened[name]:
                    (self._feed if name.startswith("reader") else self._drain)(name, pipe)

    def stop(self):
        self.stopping.set()
        self.join()
        for name in self._drained:
            self._drain(name, None)
            os.close(self._drained[name])

    def _feed(self, name, pipe):
        with contextlib.suppress(OSError):  # No try is reading.
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, f"{line_for(self.plan, name.partition('/')[2])}\n".encode())
            finally:
                os.close(descriptor)

    def _drain(self, name, pipe):
        if name not in self._drained:
            self._drained[name] = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._drained[name], ZEROS):
                self.received[name] += chunk
