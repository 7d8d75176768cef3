"""What a scheduler plug-in is given and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from .states import State

# How many units of one kind are tried, in one call, for an estimate short enough to pass a held place.
LOOK_AHEAD = 64


def should_stop_looking(blocked: int, has_free_cores: Callable[[], bool]) -> bool:
    """Whether to stop after so many kinds of blocked unit. Without a limit, units that all differ cost a walk each."""
    return blocked >= 512 or (blocked % 16 == 0 and not has_free_cores())


class UnitView(Protocol):
    """A waiting unit whose dependencies are met. The fields mean what they do in its description."""

    @property
    def uid(self) -> str: ...
    @property
    def name(self) -> str | None: ...
    @property
    def cores(self) -> float: ...
    @property
    def memory(self) -> int: ...
    @property
    def gpus(self) -> float: ...
    @property
    def gpu_slots(self) -> int: ...
    @property
    def gpu_memory(self) -> int: ...
    @property
    def tags(self) -> tuple[str, ...]: ...
    @property
    def priority(self) -> int: ...
    @property
    def estimate(self) -> float | None: ...
    @property
    def metadata(self) -> Any: ...
    @property
    def parent_pilots(self) -> tuple[str, ...]:
        """The uids of the pilots that ran its parents, the one with the most bytes of results first."""

    @property
    def kind(self) -> bytes:
        """Equal for units with equal needs."""


class PilotView(Protocol):
    """A pilot that runs units or is on its way to. Its load follows each proposal as it is yielded."""

    @property
    def uid(self) -> str: ...
    @property
    def name(self) -> str | None: ...
    @property
    def state(self) -> State: ...
    @property
    def tags(self) -> tuple[str, ...]: ...
    @property
    def cores(self) -> int:
        """Like `memory` and `gpus`: the total, or until it is Active what was asked for (0 if nothing)."""

    @property
    def memory(self) -> int: ...
    @property
    def gpus(self) -> int: ...
    @property
    def free_cores(self) -> float: ...
    @property
    def free_memory(self) -> int: ...
    @property
    def free_gpus(self) -> float: ...
    @property
    def load(self) -> int:
        """How many units are bound to it, running or not."""

    @property
    def time_left(self) -> float | None:
        """Seconds; None without a limit."""

    def fits(self, unit: UnitView) -> bool:
        """It could run the unit if it were idle, and has the time left for it."""

    def has_room(self, unit: UnitView) -> bool:
        """The unit would start now, without delaying one for which a place is held."""

    def can_queue(self, unit: UnitView) -> bool:
        """Such units end so quickly there that this one would start within moments."""

    def can_hold(self, unit: UnitView) -> bool:
        """It fits, and running units will leave room for it while there is still time."""

    def free_in(self, unit: UnitView) -> float:
        """Seconds until running units leave room for it, by their estimates; infinite if unknown."""


class WaitingUnits(Protocol):
    """The units to place, produced lazily by priority and age. Those that no pilot has the time for are left out."""

    def __iter__(self) -> Iterator[UnitView]: ...
    def __len__(self) -> int: ...
    def skip_like(self, unit: UnitView, after: int = 0) -> None:
        """Leave out the remaining units of this `kind`, once this has been asked more than `after` times."""


class Hold(NamedTuple):
    """A proposal to keep a place for a unit that goes on waiting. It lasts until the next call of `schedule`."""

    unit: UnitView
    pilot: PilotView


class Scheduler(ABC):
    """Chooses a pilot for each unit. It does no I/O and keeps nothing that must survive a restart."""

    late_binding: ClassVar[bool] = False
    """Whether a unit that its pilot did not start after all is offered again, or stays with that pilot."""

    max_pilots: ClassVar[int | None] = None

    @abstractmethod
    def schedule(self, units: WaitingUnits, pilots: Sequence[PilotView]) -> Iterable[tuple[UnitView, PilotView]]:
        """Yield `(unit, pilot)` pairs. Units left out keep waiting."""

    def pilot_added(self, pilot: PilotView) -> None:  # noqa: B027
        """Called for each pilot before it is first offered, and again after a restart."""

    def pilot_removed(self, pilot_id: str) -> None:  # noqa: B027
        """Called when a pilot is removed or ends."""
