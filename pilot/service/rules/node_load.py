"""What the service knows of one node: what is booked, what comes free when, and how fast units pass through."""

import math
from typing import NamedTuple

from msgspec import Struct

from pilot.model.booking import Demand, FreeResources, unit_limit
from pilot.model.records import Node, Place, TakenGpu, Unit

BRIEF = 0.15  # Units that take fewer seconds are queued on the agent, so that they never wait for the store.
_QUEUE_SECONDS = 0.3
# A node that is short of work has a low rate. Its queue grows by this factor with each report, up to this length.
_GROWTH, _MOST_BY_DURATION = 8, 256
_SYNC_MATTERS_BELOW = 0.5  # The child of a unit that takes more seconds would be handed back before its turn.
_QUEUED_BEHIND_SYNC = 4


class Booking(NamedTuple):
    """What one unit holds on the node."""

    demand: Demand
    devices: tuple[int, ...]
    ends: float  # by its estimate; infinite without one
    indefinite: bool  # No forecast counts on its end: it may be waiting for units that a hold would keep out.


class _Pace(Struct, gc=False):
    """How units of one family have been ending on the node."""

    ended: float  # a count of brief units, which decays from `time` on
    time: float
    seconds: float  # their mean duration

    def recent(self, now: float) -> float:
        return self.ended if self.time == now else self.ended * math.exp((self.time - now) / BRIEF)


class NodeLoad:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.queue_places = (Place(node.index),)  # those of an order that is sent ahead of a free slot
        self.whole, self.free = FreeResources.empty(node), FreeResources.empty(node)
        self.free.take_for_others(node.taken)
        self.bookings: dict[str, Booking] = {}  # oldest first
        self.queued = 0  # Orders that were sent ahead of a free slot are counted here, and booked when they start.
        self.held: FreeResources | None = None  # what will be left once the unit with the hold starts
        self.closed_to: set[tuple[bytes, int]] = set()  # the kinds and depths of which enough units wait here
        self.reserved = 0  # The service or the store runs here, and needs this much memory.
        self.suspect = False  # It takes only units that have failed elsewhere.
        self.suspended = False
        self._least_limit = unit_limit(node, 0)
        self._held_until = -math.inf
        # These two belong to the NodeIndex. The node enters itself when its bookings or its agent's queue change.
        self.watchers: list[dict[NodeLoad, None]] = []
        self.may_queue_more: dict[NodeLoad, None] = {}
        self.brief_families: dict[bytes, _Pace] = {}
        self._large_result = b"", -math.inf  # the profile and time of the latest unit with a large result
        self._forecasts: dict[Demand, tuple[float, FreeResources]] = {}

    def admits(self, unit: Unit) -> bool:
        """Whether the node takes such units for now, and has a process to spare for this one."""
        if self.suspended or (self.suspect and not unit.needs.avoid):
            return False
        if self.closed_to and (unit.profile, unit.depth) in self.closed_to:
            return False
        booked = len(self.bookings)
        return booked < self._least_limit or booked < unit_limit(self.node, unit.depth)

    def available(self, ends: float) -> FreeResources:
        """The resources that a unit which will end at `ends` may take without delaying the unit with the hold."""
        free = self.free if self.held is None or ends <= self._held_until else self.free.common(self.held)
        # A unit that is alone may take the whole node, or one that is sized to its pilot would never run.
        if self.reserved and self.free.memory < self.node.memory:
            free = free.copy()
            free.memory = max(0, min(free.memory, self.free.memory - self.reserved))
        return free

    def take(self, uid: str, booking: Booking) -> None:
        self.bookings[uid] = booking
        self.free.take(booking.demand, booking.devices)
        if self.held is not None and booking.ends > self._held_until:
            self.held.take(booking.demand, booking.devices)
        self._changed()

    def release(self, uid: str) -> None:
        if (booking := self.bookings.pop(uid, None)) is not None:
            self.free.give(booking.demand, booking.devices)
            self._changed()

    def _changed(self) -> None:
        self._forecasts.clear()
        for changed in self.watchers:
            changed[self] = None

    def unqueue(self) -> None:
        self.queued -= 1
        self.may_queue_more[self] = None

    def set_taken(self, taken: tuple[TakenGpu, ...]) -> None:
        """Record what other pilots hold of the node's GPUs. No forecast counts on their end."""
        self.free.take_for_others(self.node.taken, -1)
        self.free.take_for_others(taken)
        self.node.taken = taken
        self._changed()

    def forecast(self, demand: Demand) -> tuple[float, FreeResources]:
        """When `demand` will fit, and what will be free then.

        Units without an estimate are expected to end oldest first, which bounds the wait by those that run now.
        """
        if demand not in self._forecasts:
            free, when = self.free.copy(), -math.inf
            for booking in sorted(self.bookings.values(), key=lambda booking: booking.ends):
                if booking.ends > when and free.find(demand) is not None:
                    break
                if not booking.indefinite and (booking.ends < math.inf or _frees_needed(booking.demand, free, demand)):
                    free.give(booking.demand, booking.devices)
                    when = booking.ends
            self._forecasts[demand] = math.inf if free.find(demand) is None else when, free
        return self._forecasts[demand]

    def hold(self, demand: Demand) -> None:
        """Hold a place. From now on a unit may start only if it ends in time or fits beside `demand`."""
        if self.held is None:
            when, free = self.forecast(demand)
            self.held, self._held_until = free.copy(), when if when < math.inf else -math.inf
            self.held.take(demand, free.find(demand) or ())

    def observe(self, family: bytes, seconds: float, now: float) -> None:
        """Record how long a unit of this family ran or waited. That sets how many such units the agent may queue."""
        pace = self.brief_families.get(family)
        if seconds < BRIEF:
            if pace is None and len(self.brief_families) > 64:
                self.brief_families.clear()
            count, mean = (0.0, 0.0) if pace is None else (pace.recent(now), pace.seconds)
            self.brief_families[family] = _Pace(count + 1, now, (count * mean + seconds) / (count + 1))
            self.may_queue_more[self] = None
        elif pace is not None:
            self.brief_families[family] = _Pace(pace.recent(now) / 2, now, BRIEF)

    def places_in_line(self, family: bytes, now: float) -> int:
        """How many more units of this family the agent may queue: by their rate, or by their duration on one core."""
        if (pace := self.brief_families.get(family)) is None:
            return 0
        count = pace.recent(now)
        by_duration = min(count * _GROWTH, _MOST_BY_DURATION, _QUEUE_SECONDS / max(pace.seconds, 1e-6))
        return max(0, math.ceil(max(count * _QUEUE_SECONDS / BRIEF, by_duration)) - 1 - self.queued)

    def observe_large_result(self, kind: bytes, seconds: float, now: float) -> None:
        if seconds < _SYNC_MATTERS_BELOW:
            self._large_result = kind, now

    def can_queue_behind_sync(self, kind: bytes, now: float) -> bool:
        """Whether such units have just left large results, whose sync their children need not wait for."""
        is_recent = self._large_result[0] == kind and now - self._large_result[1] < 2 * _SYNC_MATTERS_BELOW
        return is_recent and self.queued < _QUEUED_BEHIND_SYNC


def _frees_needed(leaving: Demand, free: FreeResources, demand: Demand) -> bool:
    return bool(
        (leaving.cores and demand.cores > free.cores)
        or (leaving.memory and demand.memory > free.memory)
        or (leaving.devices and free.find(demand._replace(cores=0, memory=0)) is None)
    )
