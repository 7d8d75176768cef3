"""What the service knows of one node: what is booked, what comes free when, and how fast units pass through."""

import math
from typing import NamedTuple

from pilot.model.booking import Demand, FreeResources
from pilot.model.records import Node

BRIEF = 0.15  # units that take less than this are queued on the agent, so that they never wait for the store
_QUEUE_SECONDS = 0.3


class Tenant(NamedTuple):
    demand: Demand
    devices: tuple[int, ...]
    ends: float  # by its estimate; infinite without one
    stays: bool  # it may be waiting for the very units that a held place would keep out


class NodeLoad:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.books = FreeResources.empty(node)
        self.tenants: dict[str, Tenant] = {}  # oldest first
        self.queued = 0  # orders sent ahead of a free slot; they are booked when they start
        self.held: FreeResources | None = None  # what will be left over when the unit that a place is held for starts
        self._held_until = -math.inf
        self._pace: dict[bytes, tuple[float, float]] = {}  # by kind: a decaying count of brief units, and its time
        self._forecasts: dict[Demand, tuple[float, FreeResources]] = {}

    def free(self, ends: float) -> FreeResources:
        """What a unit that ends then may take."""
        return self.books if self.held is None or ends <= self._held_until else self.books.common(self.held)

    def take(self, uid: str, tenant: Tenant) -> None:
        self.tenants[uid] = tenant
        self.books.take(tenant.demand, tenant.devices)
        if self.held is not None and tenant.ends > self._held_until:
            self.held.take(tenant.demand, tenant.devices)
        self._forecasts.clear()

    def release(self, uid: str) -> None:
        if (tenant := self.tenants.pop(uid, None)) is not None:
            self.books.give(tenant.demand, tenant.devices)
            self._forecasts.clear()

    def forecast(self, demand: Demand) -> tuple[float, FreeResources]:
        """When `demand` will fit, and what will be free then.

        Units without an estimate are expected to end oldest first, which bounds the wait by those that run now.
        """
        if demand not in self._forecasts:
            books, when = self.books.copy(), -math.inf
            for tenant in sorted(self.tenants.values(), key=lambda tenant: tenant.ends):
                if tenant.ends > when and books.find(demand) is not None:
                    break
                if not tenant.stays and (tenant.ends < math.inf or _relieves(tenant.demand, books, demand)):
                    books.give(tenant.demand, tenant.devices)
                    when = tenant.ends
            self._forecasts[demand] = math.inf if books.find(demand) is None else when, books
        return self._forecasts[demand]

    def hold(self, demand: Demand) -> None:
        """Keep a place: from now on a unit may start only if it ends in time or fits beside `demand`."""
        if self.held is None:
            when, books = self.forecast(demand)
            self.held, self._held_until = books.copy(), when if when < math.inf else -math.inf
            self.held.take(demand, books.find(demand) or ())

    def observe(self, kind: bytes, seconds: float, now: float) -> None:
        """Learn from a unit that ran, or waited, for so long."""
        if seconds < BRIEF:
            if kind not in self._pace and len(self._pace) > 64:
                self._pace.clear()
            self._pace[kind] = self._recent(kind, now) + 1, now
        elif kind in self._pace:
            self._pace[kind] = self._recent(kind, now) / 2, now

    def can_queue(self, kind: bytes, now: float) -> bool:
        return self.held is None and self.queued + 1 < self._recent(kind, now) * _QUEUE_SECONDS / BRIEF

    def _recent(self, kind: bytes, now: float) -> float:
        count, then = self._pace.get(kind, (0.0, now))
        return count if then == now else count * math.exp((then - now) / BRIEF)


def _relieves(leaving: Demand, books: FreeResources, demand: Demand) -> bool:
    return bool(
        (leaving.cores and demand.cores > books.cores)
        or (leaving.memory and demand.memory > books.memory)
        or (leaving.devices and books.find(demand._replace(cores=0, memory=0)) is None)
    )
