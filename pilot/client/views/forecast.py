"""What a Session's latest units say about its end, and about what to ask for next time."""

import itertools
import statistics
import time
from collections import defaultdict
from typing import TypedDict

from pilot.model.records import Unit
from pilot.model.states import State
from pilot.store.backends.base import Above
from pilot.store.session_store import SessionStore

_LEAST_SAMPLE = 200
_MEASURED_UNITS = 1000


class UsageRow(TypedDict):
    """What `units` measured units booked (`cores`, and `memory` in bytes), and the median and most that one used."""

    units: int
    cores: float
    memory: int
    median_cores: float
    most_cores: float
    median_memory: int | None
    most_memory: int | None
    median_duration: float
    most_duration: float


def latest_spans(store: SessionStore, limit: int = _LEAST_SAMPLE) -> list[tuple[float, float]]:
    """The start and stop of the units that ran to their end most recently."""
    where = {"session": store.uid, "state": [str(State.DONE), str(State.FAILED)], "try_stopped": Above(0)}
    return store.backend.find("units", where, ["started", "try_stopped"], "try_stopped", descending=True, limit=limit)


def session_time_left(store: SessionStore) -> float | None:
    unfinished = sum(manager.unfinished for manager in store.records.managers() if not manager.hidden)
    if not unfinished or not any(pilot.state is State.ACTIVE for pilot in store.records.pilots()):
        return None
    where = {"session": store.uid, "state": str(State.EXECUTING)}
    starts = [start for (start,) in store.backend.find("units", where, ["started"]) if start]
    # The sample must span several rounds of all slots, or it would miss most of those that work side by side.
    return estimate(latest_spans(store, max(_LEAST_SAMPLE, 3 * len(starts))), starts, unfinished, time.time())


def estimate(ended: list[tuple[float, float]], running: list[float], unfinished: int, now: float) -> float | None:
    """Seconds until `unfinished` units end, some of them `running` since these times, if they are like the `ended`."""
    if not ended:
        return None
    typical = statistics.fmean(stop - start for start, stop in ended)
    if typical < 1:  # The gaps between such brief units outweigh their durations, so go by their rate.
        stops = sorted(stop for _, stop in ended)
        # A pause, such as the night before a retry, is no part of the rate.
        gaps = [gap for earlier, later in itertools.pairwise(stops) if (gap := later - earlier) < 10]
        rate_holds = gaps and now - stops[-1] < 10
        return unfinished * statistics.fmean(gaps) if rate_holds else None
    rests = [max(0.0, start + typical - now) for start in running]
    waiting = max(0, unfinished - len(running))
    if not running or now - max(running) > 2 * max(stop - start for start, stop in ended):
        return None  # Nothing runs, or what runs is unlike what has ended.
    last_to_end = min(rests) + typical if waiting else max(rests)
    return max((sum(rests) + waiting * typical) / len(running), last_to_end) or None


def usage_rows(store: SessionStore) -> list[UsageRow]:
    where = {"state": [str(State.DONE), str(State.FAILED)], "try_stopped": Above(0)}
    kinds: defaultdict[tuple[float, int], list[Unit]] = defaultdict(list)
    for unit in store.records.unit_page(where, order="serial", descending=True, limit=_MEASURED_UNITS):
        if unit.outcome is not None and not unit.cached and unit.attempts[-1].stopped > unit.attempts[-1].started:
            kinds[unit.needs.cores, unit.needs.memory].append(unit)
    return sorted((_usage_row(*kind, units) for kind, units in kinds.items()), key=lambda row: -row["units"])


def _usage_row(cores: float, memory: int, units: list[Unit]) -> UsageRow:
    outcomes = [unit.outcome for unit in units if unit.outcome]
    durations = [unit.attempts[-1].stopped - unit.attempts[-1].started for unit in units]
    loads = [outcome.cpu_time / seconds for outcome, seconds in zip(outcomes, durations, strict=True)]
    # A function call has no peak of its own unless it raised that of its worker.
    peaks = [outcome.peak_memory for outcome in outcomes if outcome.peak_memory]
    return {
        "units": len(units),
        "cores": cores,
        "memory": memory,
        "median_cores": statistics.median(loads),
        "most_cores": max(loads),
        "median_memory": statistics.median_high(peaks) if peaks else None,
        "most_memory": max(peaks, default=None),
        "median_duration": statistics.median(durations),
        "most_duration": max(durations),
    }
