"""What ran when and where: series that the store sums up, and the latest tries."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from pilot.model.errors import BadParameter
from pilot.model.records import Pilot, Place, Unit
from pilot.model.states import State
from pilot.store.backends.base import Above, Bins
from pilot.store.records import held_resources
from pilot.store.session_store import SessionStore

from .forecast import latest_spans
from .pilots import capacity, stop_time

# The store sums up only each unit's latest try. Earlier tries are read from at most this many units.
_MAX_RETRIED_UNITS = 5000
# Units that start together end together, so a rate is true only over several times their duration.
_SMOOTHING_DURATIONS = 4
_MAX_SMOOTHING_STEPS = 2000
_CANCELED_REASON = "it was cancelled"  # Agents of every release report this for a try that they were told to stop.


class PlaceRow(TypedDict):
    """Where a try ran: the host, how many of its cores, and the ids of its GPUs."""

    node: str
    cores: float
    gpus: list[str]


class TryRow(TypedDict):
    """One try of a unit. `state` is the try's own, and `stop_time` is None while it runs."""

    uid: str
    name: str | None
    state: str
    pilot_id: str
    start_time: float
    stop_time: float | None
    exit_code: int | None
    reason: str | None
    places: list[PlaceRow]


class _Level:
    """A quantity that rises and falls in steps, and its exact mean over each bin."""

    def __init__(self, bins: Bins) -> None:
        self._bins = bins
        self._changes, self._moments = [0.0] * (bins.size + 2), [0.0] * (bins.size + 2)

    def add(self, position: int, change: float, moment: float) -> None:
        """Add one bin's steps. `change` is their sum; `moment` weights each step by its time since the origin."""
        self._changes[position + 1] += change
        self._moments[position + 1] += moment

    def hold(self, amount: float, start: float, stop: float | None) -> None:
        """Raise the level by `amount` from `start` to `stop`, or from then on if `stop` is None."""
        origin, width, size = self._bins
        for change, when in ((amount, start), (-amount, stop)):
            if when is not None:
                self.add(max(-1, min(math.floor((when - origin) / width), size)), change, change * (when - origin))

    def means(self) -> list[float]:
        level, means = self._changes[0], []
        for end in range(1, self._bins.size + 1):
            mean = level + self._changes[end] * end - self._moments[end] / self._bins.width
            means.append(max(0.0, round(mean, 4)))
            level += self._changes[end]
        return means


def series(
    store: SessionStore, since: float | None, until: float | None, points: int, smooth: bool = False
) -> dict[str, list[float]]:
    pilots = store.records.pilots()
    lives = [(pilot, start, stop_time(pilot)) for pilot in pilots if (start := pilot.active_at) is not None]
    _check_bounds(since, until)
    now = time.time()
    since = min((start for _, start, _ in lives), default=now) if since is None else since
    until = max((stop or now for _, _, stop in lives), default=now) if until is None else until
    width = max(until - since, 0.001) / points
    steps = _smoothing_steps(store, width) if smooth else 1
    lead = steps - 1  # The first rates need this many steps before `since`.
    bins = Bins(since - lead * width, width, lead + points)
    levels = {name: _Level(bins) for name in ("cores", "gpus", "cores_total", "gpus_total")}
    ends = {str(state): [0] * bins.size for state in (State.DONE, State.FAILED)}
    first_start = bins.size
    slot = 1 / max((pilot.spec.slots_per_gpu for pilot in pilots), default=1)
    weights = [("cores", "cores", 1.0)]
    if any(node.gpus for pilot in pilots for node in pilot.nodes):
        weights += [("gpus", "gpus", 1.0), ("gpu_slots", "gpus", slot)]

    for pilot, start, stop in lives:
        levels["cores_total"].hold(capacity(pilot).cores, start, stop)
        levels["gpus_total"].hold(capacity(pilot).gpus, start, stop)
    # Ends are read first: a try that starts and ends between the two reads then shows as running, never as negative.
    for field, sign in (("try_stopped", -1), ("started", 1)):
        rows = store.backend.histogram("units", {"session": store.uid}, field, bins, [each[0] for each in weights])
        for position, state, count, *sums in rows:
            for (_, name, scale), change, moment in zip(weights, sums[::2], sums[1::2], strict=True):
                levels[name].add(position, sign * scale * change, sign * scale * moment)
            if field == "try_stopped" and state in ends and 0 <= position < bins.size:
                ends[state][position] = count
            first_start = min(first_start, position) if field == "started" else first_start
    for unit in store.records.unit_page({"earlier_tries": Above(0)}, limit=_MAX_RETRIED_UNITS):
        for attempt in unit.attempts if unit.assignment else unit.attempts[:-1]:
            cores, gpus, slots = held_resources(unit, attempt.places)
            levels["cores"].hold(cores, attempt.started, attempt.stopped)
            levels["gpus"].hold(gpus or (slots or 0) * slot, attempt.started, attempt.stopped)

    def rate(counts: list[int], last: int) -> float:
        first = min(last, max(last - lead, first_start))  # The time before any unit started does not count.
        return sum(counts[first : last + 1]) / ((last + 1 - first) * width)

    return {
        "time": [since + width * (index + 1) for index in range(points)],
        **{state.lower(): [rate(counts, last) for last in range(lead, bins.size)] for state, counts in ends.items()},
        **{name: level.means()[lead:] for name, level in levels.items()},
    }


def _smoothing_steps(store: SessionStore, width: float) -> int:
    typical = statistics.median([stop - start for start, stop in latest_spans(store)] or [0])
    return max(1, min(math.ceil(_SMOOTHING_DURATIONS * typical / width), _MAX_SMOOTHING_STEPS))


def _check_bounds(since: object, until: object) -> None:
    if not all(bound is None or (isinstance(bound, int | float) and math.isfinite(bound)) for bound in (since, until)):
        raise BadParameter(f"since and until must be seconds since the epoch, not {since!r} and {until!r}.")


def tries_between(store: SessionStore, limit: int, since: float | None, until: float | None) -> list[TryRow]:
    """The tries of the first `limit` units that ran after `since`, or else of the last that started."""
    _check_bounds(since, until)
    session: dict[str, Any] = {"session": store.uid}
    find = store.backend.find
    if since is None and until is None:
        chosen = find("units", session | {"started": Above(0)}, ["uid"], "started", descending=True, limit=limit)
    else:
        chosen = find("units", session | {"try_stopped": Above(since or 0)}, ["uid"], "started", limit=limit)
        chosen += find("units", session | {"earlier_tries": Above(0)}, ["uid"], limit=_MAX_RETRIED_UNITS)
    chosen += find("units", session | {"state": str(State.EXECUTING)}, ["uid"], limit=limit)
    units = store.records.units_named({uid for (uid,) in chosen})
    store.journal.fold()  # A fold writes units before pilots, so a unit's pilot may have no record yet.
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    rows = (row for unit in units for row in tries_of(unit, pilots))
    first, last = since or 0, math.inf if until is None else until
    within = [row for row in rows if row["start_time"] < last and (row["stop_time"] or math.inf) > first]
    return sorted(within, key=lambda row: row["start_time"])


def tries_of(unit: Unit, pilots: Mapping[str, Pilot]) -> list[TryRow]:
    """A unit's tries, the running one included."""
    tries: list[tuple[Any, ...]] = [
        (each.pilot, each.started, each.stopped, each.places, each.exit_code, each.reason) for each in unit.attempts
    ]
    if (running := unit.assignment) is not None and running.started is not None:
        tries.append((unit.pilot, running.started, None, running.places, None, None))
    return [
        {
            "uid": unit.uid,
            "name": unit.name,
            "state": str(_state_of_try(stopped, reason)),
            "pilot_id": pilot,
            "start_time": started,
            "stop_time": stopped,
            "exit_code": exit_code,
            "reason": reason,
            "places": list(_places(places, unit.needs.cores, pilots[pilot])),
        }
        for pilot, started, stopped, places, exit_code, reason in tries
    ]


def _state_of_try(stopped: float | None, reason: str | None) -> State:
    if stopped is None:
        return State.EXECUTING
    if reason == _CANCELED_REASON:
        return State.CANCELED
    return State.FAILED if reason else State.DONE


def _places(places: Iterable[Place], cores: float, pilot: Pilot) -> Iterator[PlaceRow]:
    ranks = sum(place.ranks for place in places)
    for place in places:
        node = pilot.nodes[place.node]
        share = place.ranks / ranks if ranks else 1
        yield {"node": node.host, "cores": cores * share, "gpus": [node.gpus[device] for device in place.devices]}
