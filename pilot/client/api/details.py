"""The small values that handles give out."""

from datetime import UTC, datetime
from typing import Any, Self

from pilot.model.records import Pilot, Place
from pilot.model.states import State


def moment(time: float | None) -> datetime | None:
    return None if time is None else datetime.fromtimestamp(time, UTC)


class StateEntry(str):
    """A state and when it was reached. It is equal to the state."""

    state: State
    timestamp: datetime

    def __new__(cls, state: State, time: float) -> Self:
        entry = super().__new__(cls, state)
        entry.state, entry.timestamp = state, datetime.fromtimestamp(time, UTC)
        return entry

    def __reduce__(self) -> tuple[Any, ...]:
        return StateEntry, (self.state, self.timestamp.timestamp())

    def as_dict(self) -> dict[str, Any]:
        return {"state": self.state, "timestamp": self.timestamp}


class _Fields(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has {', '.join(self)}, and no {name!r}") from None


class Usage(_Fields):
    """`cpu_time` in seconds and `peak_memory` in bytes."""


class AttemptEntry(_Fields):
    """`pilot_id`, `start_time`, `stop_time`, `exit_code`, `reason` and `locations`."""


class Location(_Fields):
    """`node` (a host name), `cores` (ids; empty if unpinned) and `gpus` (ids)."""

    @classmethod
    def of(cls, place: Place, pilot: Pilot) -> Self:
        node = pilot.nodes[place.node]
        return cls(node=node.host, cores=list(place.cores), gpus=[node.gpus[device] for device in place.devices])
