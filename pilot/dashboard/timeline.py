"""Lays tries out in lanes: one for each core in use, node by node."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any


class _Lanes:
    """One node's lanes. Most units are not pinned, so a try takes the lowest that are free."""

    def __init__(self) -> None:
        self.count = 0
        self._free: list[int] = []
        self._busy: list[tuple[float, list[int]]] = []

    def take(self, wanted: int, start: float, stop: float) -> list[tuple[int, int]]:
        """Occupy `wanted` lanes from `start` to `stop`. Return each block of adjacent ones as (first, length)."""
        while self._busy and self._busy[0][0] <= start:
            for lane in heapq.heappop(self._busy)[1]:
                heapq.heappush(self._free, lane)
        taken = [heapq.heappop(self._free) for _ in range(min(wanted, len(self._free)))]
        added = range(self.count, self.count + wanted - len(taken))
        self.count += len(added)
        heapq.heappush(self._busy, (stop, [*taken, *added]))
        runs = itertools.groupby(enumerate([*taken, *added]), key=lambda pair: pair[1] - pair[0])
        return [(pairs[0][1], len(pairs)) for pairs in (list(run) for _, run in runs)]


def lay_out(tries: Iterable[Mapping[str, Any]], now: float) -> dict[str, Any]:
    """Return the `nodes`, each with its number of `lanes`, and the `bars`. `tries` must be sorted by start time."""
    nodes: defaultdict[tuple[str, str], _Lanes] = defaultdict(_Lanes)
    bars: list[dict[str, Any]] = []
    for each in tries:
        start, stop = each["start_time"], each["stop_time"]
        facts = {name: each[name] for name in ("uid", "name", "state")} | {"start": start, "stop": stop or now}
        for place in each["places"]:
            node = (each["pilot_id"], place["node"])
            for lane, height in nodes[node].take(max(1, math.ceil(place["cores"])), start, stop or math.inf):
                bars.append(facts | {"node": node, "lane": lane, "height": height, "gpus": place["gpus"]})
    positions = {node: position for position, node in enumerate(sorted(nodes))}
    return {
        "nodes": [{"pilot": pilot, "host": host, "lanes": nodes[pilot, host].count} for pilot, host in positions],
        "bars": [bar | {"node": positions[bar["node"]]} for bar in bars],
    }
