"""The process that runs one manager's scheduler plug-in. Its views of units and pilots ask scheduler_proxy.py."""

import os
import select
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from pilot.model.records import Unit
from pilot.model.scheduler import Hold, Scheduler
from pilot.service.rules.scheduling import describe_failure, wrong_proposal
from pilot.service.rules.views import UnitView, unit_behind
from pilot.system import linux, plugins
from pilot.system.wakeups import Wakeup
from pilot.values.pickling import unpack

_WAKE_AFTER = 2  # milliseconds without an answer, after which the service has probably turned to other work


class _Service:
    def __init__(self, descriptor: int, wakeup: str) -> None:
        self.channel, self._uid, self._wakeup = Connection(descriptor), wakeup, Wakeup()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self.answers: dict[object, Any] = {}  # about pilots; they hold until the next proposal

    def ask(self, *message: object) -> Any:
        self.channel.send(message)
        if not self._poll.poll(_WAKE_AFTER):
            self.wake()
        return self.channel.recv()

    def wake(self) -> None:
        self._wakeup.wake(self._uid)


class _Unit(UnitView):
    __slots__ = ("_service",)

    def __init__(self, service: _Service, row: tuple[Any, ...]) -> None:
        uid, profile, name, priority, estimate, metadata, suspect = row
        self._service = service
        self._unit = Unit(
            uid, "", profile, b"", name=name, priority=priority, estimate=estimate, metadata=metadata, suspect=suspect
        )

    @property
    def parent_pilots(self) -> tuple[str, ...]:
        return tuple(self._service.ask("parent_pilots", self.uid))


def _asked(name: str) -> Callable[..., Any]:
    def ask(self: "_Pilot", unit: UnitView | None = None) -> Any:
        record, service = unit and unit_behind(unit), self._service
        key = self.uid, name, record and (record.profile, record.estimate, record.suspect)
        if key not in service.answers:
            service.answers[key] = service.ask("ask", self.uid, name, record and record.uid)
        return service.answers[key]

    return ask


class _Pilot:
    """The fields that a proposal cannot change are set before each call."""

    def __init__(self, service: _Service, uid: str) -> None:
        self._service, self.uid = service, uid

    free_cores, free_memory, free_gpus, load, time_left = (
        property(_asked(name)) for name in ("free_cores", "free_memory", "free_gpus", "load", "time_left")
    )
    fits, has_room, can_queue, can_hold, free_in = map(_asked, ("fits", "has_room", "can_queue", "can_hold", "free_in"))

    def __repr__(self) -> str:
        return f"<pilot {self.uid}>"


class _Units:
    """Fetches the waiting units in growing batches, so that a call costs in proportion to those that it looks at."""

    def __init__(self, service: _Service, count: int) -> None:
        self._service, self.count = service, count
        self.offered: set[str] = set()
        self._skips: Counter[bytes] = Counter()
        self._skipped: set[bytes] = set()

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[_Unit]:
        self._skips, self._skipped = Counter(), set()
        skipped, size, restart = self._skipped, 8, True
        while skipped is self._skipped:  # A new iteration ends this one.
            rows = self._service.ask("units", restart, size, skipped)
            for row in rows:
                if row[1] not in skipped:
                    self.offered.add(row[0])
                    yield _Unit(self._service, row)
            if len(rows) < size:
                return
            size, restart = 2 * size, False

    def skip_like(self, unit: Any, after: int = 0) -> None:
        self._skips[unit.kind] += 1
        if self._skips[unit.kind] > after:
            self._skipped.add(unit.kind)


class _Host:
    def __init__(self, service: _Service) -> None:
        self._service, (self._name, self._code) = service, service.ask("code")
        self._scheduler: Scheduler | None = None
        self._pilots: dict[str, Any] = {}

    def run(self, call: tuple[list[dict[str, Any]], int] | None) -> None:
        """Make the scheduler if there is none, carry out the call, and report how that went."""
        try:
            if (scheduler := self._scheduler) is None:
                make = plugins.load("scheduler", self._name) if self._code is None else unpack(self._code)
                self._scheduler = scheduler = make()
                self._pilots = {}
            if call is not None:
                self._service.answers.clear()
                self._sync_pilots(scheduler, call[0])
                self._schedule(scheduler, _Units(self._service, call[1]))
            most = scheduler.max_pilots
            done = None, bool(scheduler.late_binding), None if most is None else int(most)
        except BaseException as error:
            self._scheduler = None
            self._service.ask("done", describe_failure(error), False, None)
        else:
            if self._service.ask("done", *done):
                self._service.wake()

    def _sync_pilots(self, scheduler: Scheduler, described: list[dict[str, Any]]) -> None:
        present = {fields["uid"]: fields for fields in described}
        for uid in [uid for uid in self._pilots if uid not in present]:
            del self._pilots[uid]
            scheduler.pilot_removed(uid)
        for uid, fields in present.items():
            is_new = uid not in self._pilots
            vars(self._pilots.setdefault(uid, _Pilot(self._service, uid))).update(fields)
            if is_new:
                scheduler.pilot_added(self._pilots[uid])

    def _schedule(self, scheduler: Scheduler, units: _Units) -> None:
        bound = set()
        for proposal in (units and self._pilots and scheduler.schedule(units, list(self._pilots.values()))) or ():
            unit, pilot = proposal if isinstance(proposal, tuple | list) and len(proposal) == 2 else (None, None)
            if not isinstance(unit, _Unit) or not isinstance(pilot, _Pilot):
                raise wrong_proposal(proposal)
            if self._pilots.get(pilot.uid) is not pilot:
                raise ValueError(f"it chose {pilot.uid}, which is not among its pilots")
            if unit.uid in bound or unit.uid not in units.offered:
                raise ValueError(f"it placed {unit.uid}, which is not waiting")
            self._service.ask("propose", unit.uid, pilot.uid, isinstance(proposal, Hold))
            self._service.answers.clear()
            if not isinstance(proposal, Hold):
                bound.add(unit.uid)
                units.count = max(0, units.count - 1)


def main(descriptor: str, wakeup: str, parent: str) -> None:
    linux.die_with_parent()
    if os.getppid() != int(parent):
        return
    os.set_inheritable(int(descriptor), False)
    service = _Service(int(descriptor), wakeup)
    host = _Host(service)
    host.run(None)
    while True:
        host.run(service.channel.recv())


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (EOFError, ConnectionError):
        os._exit(0)  # The service has gone, and no thread of the plug-in may keep this process alive.
