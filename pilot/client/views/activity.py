"""What ran when and where: series that the store sums up, and the latest tries."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from pilot.model.errors import BadParameter
from pilot.model.records import Pilot, Place, Unit
from pilot.model.states import State
from pilot.store.backends.base import Above, Bins
from pilot.store.records import held_resources
from pilot.store.session_store import SessionStore

from .pilots import capacity, stop_time

# The store sums up only each unit's latest try. Earlier tries are read from at most this many units.
_MAX_RETRIED_UNITS = 5000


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


def series(store: SessionStore, since: float | None, until: float | None, points: int) -> dict[str, list[float]]:
    pilots = store.records.pilots()
    lives = [(pilot, start, stop_time(pilot)) for pilot in pilots if (start := pilot.active_at) is not None]
    if not all(bound is None or (isinstance(bound, int | float) and math.isfinite(bound)) for bound in (since, until)):
        raise BadParameter(f"since and until must be seconds since the epoch, not {since!r} and {until!r}.")
    now = time.time()
    since = min((start for _, start, _ in lives), default=now) if since is None else since
    until = max((stop or now for _, _, stop in lives), default=now) if until is None else until
    bins = Bins(float(since), max(until - since, 0.001) / points, points)
    levels = {name: _Level(bins) for name in ("cores", "gpus", "cores_total", "gpus_total")}
    rates = {str(state): [0.0] * points for state in (State.DONE, State.FAILED)}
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
            if field == "try_stopped" and state in rates and 0 <= position < points:
                rates[state][position] = count / bins.width
    for unit in store.records.unit_page({"earlier_tries": Above(0)}, limit=_MAX_RETRIED_UNITS):
        for attempt in unit.attempts if unit.assignment else unit.attempts[:-1]:
            cores, gpus, slots = held_resources(unit, attempt.places)
            levels["cores"].hold(cores, attempt.started, attempt.stopped)
            levels["gpus"].hold(gpus or (slots or 0) * slot, attempt.started, attempt.stopped)
    return {
        "time": [since + bins.width * (index + 1) for index in range(points)],
        **{state.lower(): rate for state, rate in rates.items()},
        **{name: level.means() for name, level in levels.items()},
    }


def latest_tries(store: SessionStore, limit: int) -> list[TryRow]:
    where = {"session": store.uid, "started": Above(0)}
    latest = store.backend.find("units", where, ["uid"], "started", descending=True, limit=limit)
    running = store.backend.find("units", {"session": store.uid, "state": str(State.EXECUTING)}, ["uid"], limit=limit)
    units = store.records.units_named({uid for (uid,) in (*latest, *running)})
    store.journal.fold()  # A fold writes units before pilots, so a unit's pilot may have no record yet.
    pilots = {pilot.uid: pilot for pilot in store.records.pilots()}
    return sorted((row for unit in units for row in tries_of(unit, pilots)), key=lambda row: row["start_time"])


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
            "state": str(_state_of_try(unit, stopped, reason, latest=number == len(tries))),
            "pilot_id": pilot,
            "start_time": started,
            "stop_time": stopped,
            "exit_code": exit_code,
            "reason": reason,
            "places": list(_places(places, unit.needs.cores, pilots[pilot])),
        }
        for number, (pilot, started, stopped, places, exit_code, reason) in enumerate(tries, 1)
    ]


def _state_of_try(unit: Unit, stopped: float | None, reason: str | None, latest: bool) -> State:
    if stopped is None:
        return State.EXECUTING
    if latest and unit.state is State.CANCELED:
        return State.CANCELED
    return State.FAILED if reason else State.DONE


def _places(places: Iterable[Place], cores: float, pilot: Pilot) -> Iterator[PlaceRow]:
    ranks = sum(place.ranks for place in places)
    for place in places:
        node = pilot.nodes[place.node]
        share = place.ranks / ranks if ranks else 1
        yield {"node": node.host, "cores": cores * share, "gpus": [node.gpus[device] for device in place.devices]}
