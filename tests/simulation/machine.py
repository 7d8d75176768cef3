"""A node that runs units on simulated time, with the agent's own slots and queue. It knows nothing of the store."""

import math
from dataclasses import dataclass

from msgspec import Struct
from msgspec.msgpack import decode, encode

from pilot.agent.core.order_queue import OrderQueue
from pilot.agent.core.slots import Booking, Slots
from pilot.model import messages as m
from pilot.model.booking import demand_of
from pilot.model.fit import checkpoint_notice, working_time
from pilot.model.records import Node, Outcome, Profile, Unit, profile_of

HAND_BACK_AFTER = 1.0


class Script(Struct, frozen=True):
    """What a simulated unit does. It stands in the place of its work."""

    seconds: float = 1.0
    failures: int = 0  # so many of its first tries fail
    lends: bool = False  # it gives up its cores for its first half


def new_unit(uid, manager, seconds=1.0, failures=0, lends=False, **fields):
    """A unit as a client would submit it. `fields` are those of Profile and Unit."""
    needs = {name: fields.pop(name) for name in list(fields) if name in Profile.__struct_fields__}
    profile = Profile(**needs, estimated="estimate" in fields)
    return Unit(uid, manager, encode(profile), encode(Script(seconds, failures, lends)), **fields)


def nodes_for(spec):
    count = spec.nodes or 1
    gpus = tuple(f"gpu{index}" for index in range((spec.gpus or 0) // count))
    memory = (spec.memory or 64 << 30) // count
    return [Node(at, f"node{at}", 1, spec.cores // count, memory, gpus, (8 << 30,) * len(gpus)) for at in range(count)]


def result_of(uid, attempt):
    return f"{uid}/{attempt}".encode()


@dataclass(eq=False)
class Process:
    order: m.Run
    booking: Booking
    pilot: str
    started: float
    due: float = math.inf  # it only holds slots if this is infinite
    cause: m.Cause = m.Cause.SUCCEEDED
    lent_until: float | None = None
    stopped: float | None = None
    killed: bool = False  # with its agent, so that it never reports


class Machine:
    def __init__(self, pilot, spec, node, now, on_start=lambda process: None):
        self.pilot, self.spec, self.node, self._on_start = pilot, spec, node, on_start
        self._boot = now - 100  # its steady clock is not the world's
        self._slots, self._queue = Slots(node, list(range(node.cores)), spec.slots_per_gpu), OrderQueue()
        self._ends = now + working_time(spec.seconds) if spec.seconds else math.inf
        self.processes, self._arrived = {}, {}
        self.leaving = False
        node.epoch += self._boot
        ends = self._ends - self._boot if spec.seconds else None
        self._reports = {0: m.Hello(pilot, node, spec.nodes or 1, now - self._boot, ends)}

    def collect(self):
        reports, self._reports = list(self._reports.values()), {}
        return reports

    @property
    def finished(self):
        return self.leaving and not self.processes and not self._reports

    @property
    def next_change(self):
        times = [process.due for process in self.processes.values()]
        times += [arrived + HAND_BACK_AFTER for arrived in self._arrived.values()]
        return min(times, default=math.inf)

    def take(self, orders, now):
        for order in orders:
            if isinstance(order, m.Run):
                if self.leaving:
                    self._report(m.Returned(order.uid, order.attempt))
                elif not order.places:
                    self._queue.add(order, None, now)
                    self._arrived[order.uid, order.attempt] = now
                elif holder := self.processes.get((order.uid, order.attempt)):
                    self._start(order, holder.booking, now)
            elif isinstance(order, m.Cancel | m.Recall):
                key = order.uid, order.attempt
                if not self._hand_back(key) and isinstance(order, m.Cancel) and key in self.processes:
                    self._stop(self.processes[key], m.Cause.CANCELED, now)
            elif isinstance(order, m.Stop):
                self.leave(order.reason, now)

    def advance(self, now):
        if now >= self._ends:
            self.leave("it reached the end of its wall time", now)
        reclaiming = False
        for process in list(self.processes.values()):
            if process.due <= now:
                self._end(process, now)
            elif process.lent_until is not None and process.lent_until <= now:
                reclaiming |= not self._reclaim(process)
        for order, booking, _ in () if reclaiming else self._queue.startable(self._slots):
            del self._arrived[order.uid, order.attempt]
            self._start(order, booking, now)
        for key in [key for key, arrived in self._arrived.items() if arrived + HAND_BACK_AFTER <= now]:
            self._hand_back(key)

    def leave(self, reason, now):
        if not self.leaving:
            self.leaving = True
            self._report(m.Leaving(reason))
            for key in list(self._arrived):
                self._hand_back(key)
            for process in list(self.processes.values()):
                self._stop(process, m.Cause.INTERRUPTED, now)

    def kill(self, now):
        for process in self.processes.values():
            process.stopped, process.killed = now, True
        self.processes = {}

    def _report(self, report, key=None):
        self._reports[key or object()] = report

    def _hand_back(self, key):
        if found := self._queue.remove(key):
            del self._arrived[key]
            self._report(m.Returned(*key))
        return found

    def _start(self, order, booking, now):
        key = order.uid, order.attempt
        process = self.processes[key] = Process(order, booking, self.pilot, now)
        self._report(m.Started(*key, now - self._boot, booking.place), key)
        if order.work is None:
            return
        script, profile = decode(order.work, type=Script), profile_of(order.profile)
        process.due = now + script.seconds / (2 if order.resumed else 1)
        if order.number <= script.failures:
            process.cause = m.Cause.FAILED
        if profile.checkpoint_signal and self.spec.seconds:
            warned = self._ends - checkpoint_notice(profile, working_time(self.spec.seconds))
            if warned < process.due:
                process.due, process.cause = warned, m.Cause.CHECKPOINTED
        self._on_start(process)
        if script.lends:
            process.booking, process.lent_until = self._slots.rebook(booking, 0), now + script.seconds / 2
            self._report(m.Lending(*key, True))

    def _reclaim(self, process):
        order = process.order
        cores = demand_of(profile_of(order.profile), self.spec.slots_per_gpu, order.ranks).cores
        if booking := self._slots.rebook(process.booking, cores):
            process.booking, process.lent_until = booking, None
            self._report(m.Lending(order.uid, order.attempt, False))
        return booking is not None

    def _stop(self, process, cause, now):
        if process.order.work is None:
            process.cause = cause
            self._end(process, now)
        elif process.due > now + 0.2:  # processes take a moment to die
            process.due, process.cause = now + 0.2, cause

    def _end(self, process, now):
        key, place = (process.order.uid, process.order.attempt), process.booking.place
        del self.processes[key]
        self._slots.release(process.booking)
        process.stopped = now
        succeeded = process.cause is m.Cause.SUCCEEDED
        outcome = Outcome(0, result=result_of(*key)) if succeeded else Outcome(1)
        reason = None if succeeded else f"it ended as {process.cause.name}"
        times = process.started - self._boot, now - self._boot
        self._report(m.Ended(*key, *times, place, process.cause, outcome, reason), key)
