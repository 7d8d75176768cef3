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
        """Return its `state` and `timestamp` as a dict."""
        return {"state": self.state, "timestamp": self.timestamp}


class Logentry(str):
    """A line of a unit's or pilot's `log`. It is equal to its `message`, and has a `timestamp`."""

    message: str
    timestamp: datetime

    def __new__(cls, message: str, timestamp: datetime | None = None) -> Self:
        entry = super().__new__(cls, message)
        entry.message, entry.timestamp = message, timestamp or datetime.now(UTC)
        return entry

    def as_dict(self) -> dict[str, Any]:
        """Return its `message` and `timestamp` as a dict."""
        return {"message": self.message, "timestamp": self.timestamp}


class _Fields(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has {', '.join(self)}, and no {name!r}") from None


class Usage(_Fields):
    """What a unit used: `cpu_time` in seconds and `peak_memory` in bytes."""

    cpu_time: float
    peak_memory: int


class AttemptEntry(_Fields):
    """One try of a unit. While it runs, it has no `stop_time`, `exit_code` or `reason`."""

    pilot_id: str
    start_time: datetime
    stop_time: datetime | None
    exit_code: int | None
    reason: str | None
    locations: list["Location"]

    # These are items only where they are set, so that other tries stay equal to those that the first release pickled.
    @property
    def memory(self) -> int:
        """The bytes of memory that it booked."""
        return int(self.get("memory", 0))

    @property
    def memory_limit(self) -> int | None:
        """The memory use above which it would be killed; None for no limit."""
        return self.get("memory_limit")

    @property
    def out_of_memory(self) -> bool:
        """Whether it failed for lack of memory."""
        return bool(self.get("out_of_memory"))


class Location(_Fields):
    """Where a try ran: `node` (a host name), `cores` (ids; empty if unpinned) and `gpus` (ids)."""

    node: str
    cores: list[int]
    gpus: list[str]

    @classmethod
    def of(cls, place: Place, pilot: Pilot) -> Self:
        node = pilot.nodes[place.node]
        return cls(node=node.host, cores=list(place.cores), gpus=[node.gpus[device] for device in place.devices])
