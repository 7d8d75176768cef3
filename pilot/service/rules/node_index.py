"""Finds nodes by their free room, so that placing a unit costs the same on a pilot of any size."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from pilot.model.booking import DEVICE, Demand, FreeResources

from .node_load import NodeLoad

_Entry = tuple[Any, ...]  # what a node is ranked by, then its index and the node itself
Measure = Callable[[FreeResources], int]
_node_of = itemgetter(-1)
_FORECASTS_KEPT = 12
_STEADY = 16  # A demand that is asked about this often in a row gets a ranking of its own.


def free_cores(free: FreeResources) -> int:
    return max(0, free.cores)


def free_memory(free: FreeResources) -> int:
    return max(0, free.memory)


def free_shares(free: FreeResources) -> int:
    return sum(max(0, share) for share in free.shares)


def _beside_cores(measure: Measure) -> Measure:
    return lambda free: measure(free) if free.cores > 0 else 0


_memory = _beside_cores(free_memory)
_whole_devices = _beside_cores(lambda free: free.shares.count(DEVICE))
_largest_share = _beside_cores(lambda free: max(free.shares, default=0))
_device_memory = _beside_cores(lambda free: max(free.device_memory, default=0))


class _Ranking:
    """Nodes in the order of their entries. A node that has changed moves when the order is next asked for."""

    def __init__(self, nodes: list[NodeLoad], entry_of: Callable[[NodeLoad], _Entry]) -> None:
        self._entry_of = entry_of
        self._entries = {node_load: entry_of(node_load) for node_load in nodes}
        self._sorted = sorted(self._entries.values())
        self.changed: dict[NodeLoad, None] = {}
        self.total = sum(entry[0] for entry in self._sorted)  # of the entries' first fields

    def entries(self) -> list[_Entry]:
        while self.changed:
            node_load = self.changed.popitem()[0]
            if (new := self._entry_of(node_load)) != (old := self._entries[node_load]):
                del self._sorted[bisect_left(self._sorted, old)]
                insort(self._sorted, new)
                self._entries[node_load] = new
                self.total += new[0] - old[0]
        return self._sorted


class NodeIndex:
    """The usable nodes of a pilot. Each ranking is made when it is first needed."""

    def __init__(self, nodes: list[NodeLoad]) -> None:
        self._nodes = nodes
        self._by_measure: dict[Measure, _Ranking] = {}
        self._by_forecast: dict[Demand, _Ranking] = {}
        self._last_demand, self._repeats = Demand(0), 0
        self._watchers: list[dict[NodeLoad, None]] = []
        self._queueing: dict[bytes, dict[NodeLoad, None]] = {}  # by family: all nodes that may have a place in line
        self._may_queue_more: dict[NodeLoad, None] = dict.fromkeys(nodes)
        for node_load in nodes:
            node_load.watchers, node_load.may_queue_more = self._watchers, self._may_queue_more

    def total(self, measure: Measure) -> int:
        """The sum of a measure over the nodes."""
        if len(self._nodes) == 1:
            return measure(self._nodes[0].free)
        self._ranked(measure)
        return -int(self._by_measure[measure].total)

    def with_room(self, demand: Demand) -> Iterable[NodeLoad]:
        """Nodes among which are all where `demand` is free. Those with most of its scarcest resource come first."""
        if len(self._nodes) == 1:
            return self._nodes
        entries = self._ranked(free_cores)
        count = bisect_left(entries, (1 - demand.cores,))
        if count and demand.cores and (demand.memory or demand.devices):
            gpus = (_whole_devices, demand.devices) if demand.share == DEVICE else (_largest_share, demand.share)
            for measure, needed in ((_memory, demand.memory), gpus, (_device_memory, demand.device_memory)):
                if needed and (fewer := bisect_left(ranked := self._ranked(measure), (1 - needed,))) < count:
                    entries, count = ranked, fewer
        return map(_node_of, islice(entries, count))

    def most_memory(self, demand: Demand, ends: float) -> int:
        """The most memory that is available on a node beside a demand for cores; -1 if that fits nowhere."""
        most = -1
        for entry in self._ranked(_memory) if any(self.with_room(demand)) else ():
            if -entry[0] <= most:
                break
            if (free := entry[-1].available(ends)).find(demand) is not None:
                most = max(most, free.memory, 0)
        return most

    def soonest(self, demand: Demand, avoid: Collection[str]) -> NodeLoad:
        """The node on which `demand` will fit first, by the forecasts."""
        if len(self._nodes) == 1:
            return self._nodes[0]
        self._last_demand, self._repeats = demand, self._repeats + 1 if demand == self._last_demand else 0
        # A smaller demand fits no later, so one ranking gives bounds for demands that differ in memory.
        steady = self._repeats >= _STEADY or demand in self._by_forecast
        least = demand if steady else demand._replace(memory=1 << demand.memory.bit_length() >> 1)
        if (ranking := self._by_forecast.pop(least, None)) is None:
            if len(self._by_forecast) >= _FORECASTS_KEPT:
                oldest = self._by_forecast.pop(next(iter(self._by_forecast)))
                self._watchers[:] = [each for each in self._watchers if each is not oldest.changed]
            ranking = self._new_ranking(partial(_forecast_entry, least))
        self._by_forecast[least] = ranking
        best: _Entry = (math.inf,)
        for bound in ranking.entries():
            if bound >= best:
                break
            if bound[-1].node.host not in avoid:
                best = min(best, _forecast_entry(demand, bound[-1]))
        found: NodeLoad = best[-1]
        return found

    def with_place_in_line(self, family: bytes, now: float) -> Iterator[NodeLoad]:
        """The nodes whose agents may queue another unit of this family."""
        while self._may_queue_more:
            node_load = self._may_queue_more.popitem()[0]
            for each in node_load.brief_families:
                self._queueing.setdefault(each, {})[node_load] = None
        if (nodes := self._queueing.get(family)) is None:
            return
        while nodes and not next(reversed(nodes)).places_in_line(family, now):
            nodes.popitem()
        if not nodes:
            del self._queueing[family]
        yield from (node_load for node_load in reversed(nodes) if node_load.places_in_line(family, now))

    def _ranked(self, measure: Measure) -> list[_Entry]:
        if (ranking := self._by_measure.get(measure)) is None:
            ranking = self._by_measure[measure] = self._new_ranking(
                lambda each: (-measure(each.free), -each.free.cores, each.node.index, each)
            )
        return ranking.entries()

    def _new_ranking(self, entry_of: Callable[[NodeLoad], _Entry]) -> _Ranking:
        ranking = _Ranking(self._nodes, entry_of)
        self._watchers.append(ranking.changed)
        return ranking


def _forecast_entry(demand: Demand, node_load: NodeLoad) -> _Entry:
    when, free = node_load.forecast(demand)
    obstacles = (node_load.whole.find(demand) is None) + (free.find(demand) is None)
    return obstacles, when, node_load.node.index, node_load
