"""Stands in for a scheduler that runs in another process, so that nothing it does can hold up the service.

That process, scheduler_worker.py, sends one message at a time and waits for the answer. A call of its `schedule`
normally ends within one step of the service. A slower one goes on in later steps, while its units and pilots change.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from pilot.model.scheduler import Hold
from pilot.service.rules.scheduling import SchedulerFailed, SteppedScheduler, Undecided
from pilot.service.rules.views import PilotView, UnitView, WaitingUnits, unit_behind
from pilot.system.linux import describe_exit, steady_time

TIMEOUT = 10.0  # A scheduler that neither binds nor reads another unit for this long is killed.
_LONGEST_TURN = 0.05  # how long one step may spend on a scheduler
_SHORT_TURN = 0.003  # the same, for one that has been slow
_LONGEST_GAP = 2.0  # Of a longer time between two steps, only this much counts against the scheduler.
_LONGEST_PAUSE = 60.0  # before a scheduler that keeps hanging or dying is started again
_PILOT_FIELDS = ("uid", "name", "state", "tags", "cores", "memory", "gpus")
_FEASIBILITY = ("fits", "has_room", "can_queue", "can_hold")


class _Call:
    """What has happened in one call of the scheduler."""

    def __init__(self) -> None:
        self.began, self.late = steady_time(), False
        self.offered: dict[str, UnitView] = {}
        self.kinds: dict[str, bytes] = {}  # as offered, since an update may change a unit during the call
        self.iterated: set[str] = set()  # by the scheduler's present iteration
        self.bound: set[str] = set()
        self.holds: dict[str, str] = {}
        self.feasible: set[tuple[str, bytes]] = set()  # pilots, with the kinds of unit that they were said to fit

    @property
    def progress(self) -> int:
        return len(self.offered) + len(self.bound)


class SchedulerProxy(SteppedScheduler):
    def __init__(self, name: str, code: bytes | None, wakeup: str) -> None:
        self._name, self._code, self._wakeup = name, code, wakeup
        self._process: subprocess.Popen[bytes] | None = None
        self._call: _Call | None = None
        self._loading = self._pilots_changed = self._slow = False
        self._stuck_for = self._left_at = 0.0
        self._failure, self._pause, self._restart_at = "", 0.5, 0.0

    def set_traits(self, late_binding: bool, max_pilots: int | None) -> None:
        vars(self).update(late_binding=late_binding, max_pilots=max_pilots)

    @property
    def busy(self) -> bool:
        return self._loading or self._pilots_changed or self._call is not None

    def pilot_added(self, pilot: Any) -> None:
        self._pilots_changed = True

    def pilot_removed(self, pilot_id: str) -> None:
        self._pilots_changed = True

    def start(self) -> None:
        """Have a process that is not in the middle of a call, without waiting for it."""
        if self._call is not None:
            self.stop()
        if self._process is not None:
            return
        if steady_time() < self._restart_at:
            raise SchedulerFailed(self._failure)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # The process may be paused within a message.
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 1, 0))
            module = f"{__package__}.scheduler_worker"
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno()), self._wakeup, str(os.getpid())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0)
            self._channel = Connection(ours.detach())
        self._poll = select.poll()
        self._poll.register(self._channel, select.POLLIN)
        self._loading, self._stuck_for, self._left_at = True, 0.0, steady_time()

    def stop(self) -> int | None:
        """Kill the process, and return its exit code if that is known at once."""
        process, self._process, self._call, self._loading = self._process, None, None, False
        if process is None:
            return None
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LONGEST_TURN)
        return process.returncode

    def schedule(self, units: Any, pilots: Sequence[Any]) -> Iterator[Any]:
        try:
            yield from self._turn(units, {pilot.uid: pilot for pilot in pilots})
        except (EOFError, OSError):
            code = self.stop()
            raise self._fail(f"its process {'ended' if code is None else describe_exit(code)}") from None

    def _turn(self, units: WaitingUnits, pilots: dict[str, PilotView]) -> Iterator[Any]:
        began = steady_time()
        self._stuck_for += min(began - self._left_at, _LONGEST_GAP)
        if (call := self._call) is None and not self._loading:
            call = self._call = _Call()
            self._pilots_changed, self._stuck_for = False, 0.0
            described = [{name: getattr(pilot, name) for name in _PILOT_FIELDS} for pilot in pilots.values()]
            self._channel.send((described, len(units)))
        call = call or _Call()
        for uid, pilot in call.holds.items():  # The service drops all holds at every step.
            if self._is_valid(call, uid, pilot, units, pilots):
                yield Hold(call.offered[uid], pilots[pilot])
        deadline = began + (_SHORT_TURN if call.late or self._slow or self._loading else _LONGEST_TURN)
        walk, progress = iter(units), call.progress
        while (left := deadline - steady_time()) > 0 and self._poll.poll(1000 * left):
            answer: object = None
            match self._channel.recv():
                case ["code"]:
                    answer = self._name, self._code
                case ["units", restart, count, skipped]:
                    if restart:
                        walk, call.iterated = iter(units), set()
                    answer = list(islice(self._rows(call, units, walk, skipped), count))
                case ["parent_pilots", uid]:
                    answer = call.offered[uid].parent_pilots if call.offered[uid] in units else ()
                case ["ask", pilot, name, uid]:
                    answer = self._ask(call, pilots.get(pilot), name, uid)
                case ["propose", uid, pilot, is_hold]:
                    if self._is_valid(call, uid, pilot, units, pilots):
                        unit = call.offered[uid]
                        yield Hold(unit, pilots[pilot]) if is_hold else (unit, pilots[pilot])
                        if is_hold:
                            call.holds[uid] = pilot
                        else:
                            call.bound.add(uid)
                case ["done", error, late_binding, max_pilots]:
                    self._done(call, error, late_binding, max_pilots)
                    return
            self._channel.send(answer)
            if call.progress > progress:
                progress, self._stuck_for = call.progress, 0.0
                deadline = min(max(deadline, steady_time() + _SHORT_TURN), began + _LONGEST_TURN)
        call.late, self._left_at = True, steady_time()
        self._stuck_for += min(self._left_at - began, _LONGEST_TURN)
        if self._stuck_for > TIMEOUT:
            what = "it did not load within" if self._loading else "it proposed nothing for"
            raise self._fail(f"TimeoutError: {what} {TIMEOUT:.0f} s")
        raise Undecided

    def _done(self, call: _Call, error: str | None, late_binding: bool, max_pilots: int | None) -> None:
        loaded, self._loading, self._call = self._loading, False, None
        # Units and pilots may have changed since the call began, so the process then wakes the service for another.
        self._channel.send(loaded or call.late)
        if error is not None:
            raise SchedulerFailed(error)
        self.set_traits(late_binding, max_pilots)
        self._slow = steady_time() - call.began > _LONGEST_TURN
        if loaded:
            self._pilots_changed = True
            raise Undecided
        if call.bound:
            self._pause = 0.5

    def _fail(self, why: str) -> SchedulerFailed:
        self.stop()
        self._failure, self._pause = why, min(2 * self._pause, _LONGEST_PAUSE)
        self._restart_at = steady_time() + self._pause
        return SchedulerFailed(why)

    @staticmethod
    def _rows(call: _Call, units: WaitingUnits, walk: Iterator[UnitView], skipped: set[bytes]) -> Iterator[object]:
        for view in walk:
            unit = unit_behind(view)
            if unit.profile in skipped:
                units.skip_like(view)
            elif unit.uid not in call.iterated:
                call.iterated.add(unit.uid)
                call.offered[unit.uid], call.kinds[unit.uid] = view, view.kind
                yield unit.uid, unit.profile, unit.name, unit.priority, unit.estimate, unit.metadata, unit.suspect

    @staticmethod
    def _ask(call: _Call, pilot: PilotView | None, name: str, uid: str | None) -> object:
        if pilot is None:  # It has ended since the call began.
            return float("inf") if name == "free_in" else False if name in _FEASIBILITY else 0
        if uid is None:
            return getattr(pilot, name)
        if (answer := getattr(pilot, name)(call.offered[uid])) is True:
            call.feasible.add((pilot.uid, call.offered[uid].kind))
        return answer

    @staticmethod
    def _is_valid(call: _Call, uid: str, pilot: str, units: WaitingUnits, pilots: dict[str, PilotView]) -> bool:
        """False for a proposal that events have overtaken. One that was wrong from the start is left to the rules."""
        unit = call.offered[uid]
        if not call.late:
            return True
        if pilot not in pilots or unit not in units or unit.kind != call.kinds[uid]:
            return False
        return pilots[pilot].fits(unit) or (pilot, unit.kind) not in call.feasible
