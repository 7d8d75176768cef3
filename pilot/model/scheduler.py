"""What a scheduler plug-in is given and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from .states import State

# How many units of one kind are tried, in one call, for an estimate short enough to pass a held place.
LOOK_AHEAD = 64


def should_stop_looking(blocked: int, has_free_cores: Callable[[], bool]) -> bool:
    """Whether a scheduler should stop after it has met `blocked` kinds of unit that cannot start.

    Without a limit, every call would visit all waiting units if they all differ.
    """
    return blocked >= 512 or (blocked % 16 == 0 and not has_free_cores())


class UnitView(Protocol):
    """A read-only view of a waiting unit whose dependencies are met."""

    @property
    def uid(self) -> str:
        """The unit's identifier."""

    @property
    def name(self) -> str | None:
        """The name in its description, if it has one."""

    @property
    def cores(self) -> float:
        """The cores that it needs, which may be a fraction."""

    @property
    def memory(self) -> int:
        """The memory that it needs, in bytes; 0 if it asked for none."""

    @property
    def gpus(self) -> float:
        """The GPUs that it needs: a number of whole devices, or a fraction of one."""

    @property
    def gpu_slots(self) -> int:
        """The slots that it needs on one GPU, out of the pilot's `slots_per_gpu`."""

    @property
    def gpu_memory(self) -> int:
        """The memory that it needs on each of its GPUs, in bytes."""

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that a pilot must have to run it."""

    @property
    def priority(self) -> int:
        """Its priority. Units with a higher one are offered first."""

    @property
    def estimate(self) -> float | None:
        """How many seconds it is expected to run; None if that is unknown."""

    @property
    def metadata(self) -> Any:
        """The metadata in its description; an empty dict if it has none."""

    @property
    def parent_pilots(self) -> tuple[str, ...]:
        """The uids of the pilots that ran its parents, the one with the most bytes of results first."""

    @property
    def kind(self) -> bytes:
        """An opaque key that is equal for units with equal needs."""


class PilotView(Protocol):
    """A read-only view of a pilot that is Active or starting. Each proposal counts in its load once it is yielded."""

    @property
    def uid(self) -> str:
        """The pilot's identifier."""

    @property
    def name(self) -> str | None:
        """The name in its description, if it has one."""

    @property
    def state(self) -> State:
        """Its state. A unit may be bound to it earlier, but starts only once it is Active."""

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags in its description."""

    @property
    def cores(self) -> int:
        """Its cores on all nodes. Until it is Active, this is what was asked for, or 0."""

    @property
    def memory(self) -> int:
        """Its memory on all nodes, in bytes. Until it is Active, this is what was asked for, or 0."""

    @property
    def gpus(self) -> int:
        """Its GPUs on all nodes. Until it is Active, this is what was asked for, or 0."""

    @property
    def free_cores(self) -> float:
        """The cores that no unit has booked; 0 until it is Active."""

    @property
    def free_memory(self) -> int:
        """The bytes of memory that no unit has booked; 0 until it is Active."""

    @property
    def free_gpus(self) -> float:
        """The sum of the unbooked fractions of its GPUs; 0 until it is Active."""

    @property
    def load(self) -> int:
        """How many units are bound to it, running or not."""

    @property
    def time_left(self) -> float | None:
        """The seconds for which it can still run units; None if it has no limit."""

    def fits(self, unit: UnitView) -> bool:
        """Whether it could run the unit if it were idle, and has the time left. Every proposal must pass this."""

    def has_room(self, unit: UnitView) -> bool:
        """Whether the unit would start now, without delaying one for which a place is held."""

    def can_queue(self, unit: UnitView) -> bool:
        """Whether units of this kind end so quickly there that this one would start within moments."""

    def can_hold(self, unit: UnitView) -> bool:
        """Whether the unit fits, and running units will leave room for it while the pilot still has time for it."""

    def free_in(self, unit: UnitView) -> float:
        """Seconds until running units leave room for it, by their estimates; infinite if unknown."""


class WaitingUnits(Protocol):
    """The units to place, produced lazily by priority and age. Those that no pilot has the time for are left out."""

    def __iter__(self) -> Iterator[UnitView]:
        """Yield the units, highest priority first and then oldest first."""

    def __len__(self) -> int:
        """How many units are ready to be placed, including those that iteration leaves out."""

    def skip_like(self, unit: UnitView, after: int = 0) -> None:
        """Leave the other units of this unit's `kind` out of the current iteration.

        With `after`, that many calls for the kind are ignored first, so that a few more of its units are tried.
        """


class NarrowingUnits(ABC):
    """Waiting units as the service gives them to the built-in schedulers. A plug-in's are not of this class."""

    @abstractmethod
    def skip_too_large(self, unit: UnitView, for_now: bool) -> None:
        """Allow the iteration to leave out units that differ from this one only in memory, and have too much.

        That is more than any pilot has, or with `for_now` more than any could start or queue at this moment.
        """


class Hold(NamedTuple):
    """A proposal to keep a place for a unit that goes on waiting. It lasts until the next call of `schedule`."""

    unit: UnitView
    """The unit that cannot start yet."""
    pilot: PilotView
    """The pilot on which other units may start only if they do not delay it."""


class Likewise(NamedTuple):
    """A proposal to queue a unit on a pilot's agent, along with the units of its kind that are next in line.

    Only a scheduler that is given NarrowingUnits may make it.
    """

    unit: UnitView
    pilot: PilotView


class Scheduler(ABC):
    """The base class of schedulers, which choose a pilot for each unit.

    Subclass it, implement `schedule`, and pass the class as a UnitManager's `scheduler`. It runs in a process of the
    Session's service, which may make a new instance at any time. So it must keep nothing that has to last.
    """

    late_binding: ClassVar[bool] = False
    """If true, a unit that its pilot hands back unstarted is offered again. Otherwise it stays with that pilot."""

    max_pilots: ClassVar[int | None] = None
    """How many live pilots a manager with this scheduler may have; None for any number."""

    @abstractmethod
    def schedule(self, units: WaitingUnits, pilots: Sequence[PilotView]) -> Iterable[tuple[UnitView, PilotView]]:
        """Yield a `(unit, pilot)` pair for each unit to bind, or a `Hold` to keep a place for one.

        Use the objects that were passed in, and only pairs for which `pilot.fits(unit)` is true. Units that are left
        out keep waiting, and are offered again. If this raises, the error becomes the reason why they wait.
        """

    def pilot_added(self, pilot: PilotView) -> None:  # noqa: B027
        """Called for each pilot before it is first offered, and again after a restart."""

    def pilot_removed(self, pilot_id: str) -> None:  # noqa: B027
        """Called when a pilot is removed or ends."""
