"""Works out what a nipype node books, and whether the limits in `plugin_args` let it start. It does no I/O."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pilot import BadParameter

GB = 1 << 30
NodeSize = Mapping[str, int | None]  # as from UnitManager.node_sizes
_UNKNOWN: NodeSize = {"cores": None, "memory": None, "gpus": None, "slots_per_gpu": None}


class Demand(NamedTuple):
    """What a node asks for. A node without a GPU has no slots."""

    n_procs: float
    mem_gb: float
    slots: int


class Booking(NamedTuple):
    """What a node gets on one size of host."""

    granted: Demand
    slots_per_gpu: int
    fields: dict[str, Any]  # of its unit
    excess: list[str]  # Each phrase names a reason for which `raise_insufficient` refuses the node.


class Limits:
    """The limits in `plugin_args`, and what the submitted nodes hold of them. One that is not given is None."""

    def __init__(self, plugin_args: Mapping[str, Any]) -> None:
        self.n_procs = _number(plugin_args, "n_procs", 1)
        self.memory_gb = _number(plugin_args, "memory_gb", 0.001, numbers.Real)
        self.n_gpu_procs = _number(plugin_args, "n_gpu_procs", 0)
        self.n_gpus = _number(plugin_args, "n_gpus", 0)
        self.ngpuproc = _number(plugin_args, "ngpuproc", 1)
        self.maxtasksperchild = _number(plugin_args, "maxtasksperchild", 1)
        self._held: dict[int, tuple[Demand, int | None]] = {}  # The values are each job's demand and device.
        self._total = Demand(0, 0, 0)
        self._slots_taken = [0] * (self.n_gpus or 0)

    def book(self, demand: Demand, sizes: Sequence[NodeSize]) -> Booking:
        """The booking on the size of host that gives the node most of what it asks for."""
        bookings = [self._book_on(demand, size) for size in sizes or [_UNKNOWN]]
        return max(bookings, key=lambda each: (not each.excess, _has_gpu(each.fields), *_amounts(each.fields)))

    def take(self, job: int, booking: Booking) -> bool:
        """Count a node as running, or return False if it has to wait for others to end."""
        granted, device = booking.granted, None
        total = Demand(*map(sum, zip(self._total, granted, strict=True)))  # type: ignore[arg-type]
        limits = self.n_procs, self.memory_gb, self.n_gpu_procs
        if any(limit is not None and amount > limit + 1e-9 for amount, limit in zip(total, limits, strict=True)):
            return False
        if granted.slots and self._slots_taken:
            # A pilot fills its fullest device first, so the same choice here keeps the nodes on n_gpus devices.
            room = max(0, booking.slots_per_gpu - granted.slots)
            if not (usable := [(taken, at) for at, taken in enumerate(self._slots_taken) if taken <= room]):
                return False
            self._slots_taken[device := max(usable)[1]] += granted.slots
        self._held[job], self._total = (granted, device), total
        return True

    def give_back(self, job: int) -> None:
        granted, device = self._held.pop(job)
        self._total = Demand(*(total - own for total, own in zip(self._total, granted, strict=True)))  # type: ignore[arg-type]
        if device is not None:
            self._slots_taken[device] -= granted.slots

    @property
    def are_reached(self) -> bool:
        """Whether no further node of a whole process could start."""
        return self.n_procs is not None and self._total.n_procs >= self.n_procs

    def _book_on(self, demand: Demand, size: NodeSize) -> Booking:
        """As in MultiProc, a limit that the user gives says what is too large, whatever the host has."""
        cores, host_gb = size["cores"] or math.inf, (size["memory"] or math.inf) / GB
        excess: list[str] = []

        def cut(name: str, asked: float, most: float, source: str) -> Any:
            if asked > most:
                excess.append(f"it asks for {name}={asked:g}, and {source} {most:.3g}")
            return min(asked, most)

        source = "plugin_args has n_procs of" if self.n_procs else "the cores of a pilot's host are"
        n_procs = cut("n_procs", demand.n_procs, self.n_procs or cores, source)
        source = "plugin_args has memory_gb of" if self.memory_gb else "the GB of a pilot's host are"
        mem_gb = cut("mem_gb", demand.mem_gb, self.memory_gb or host_gb, source)
        memory = min(int(mem_gb * GB), size["memory"] or 1 << 62)
        fields = {"cores": min(n_procs, cores), "memory": memory and max(memory, 1 << 20), "gpus": 0, "gpu_slots": 0}
        slots, per_gpu = demand.slots, self._slots_per_gpu(demand, size)
        if slots and self.n_gpu_procs is not None:
            slots = cut("GPU slots", slots, self.n_gpu_procs, "plugin_args has n_gpu_procs of")
        if slots and 0 in (size["gpus"], self.n_gpus):
            if self.n_gpus is not None or not self.n_gpu_procs:
                excess.append(f"it asks for a GPU, and {'no pilot has one' if self.n_gpus != 0 else 'n_gpus is 0'}")
        elif slots:
            if self.ngpuproc or not self.n_gpu_procs:
                slots = cut("GPU slots", slots, per_gpu, "ngpuproc, the slots on each device, is")
            on_device = min(slots, per_gpu)
            fields |= {"gpu_slots": on_device} if per_gpu == size["slots_per_gpu"] else {"gpus": on_device / per_gpu}
        return Booking(Demand(n_procs, mem_gb, slots), per_gpu, fields, excess)

    def _slots_per_gpu(self, demand: Demand, size: NodeSize) -> int:
        if self.ngpuproc:
            return int(self.ngpuproc)
        if self.n_gpu_procs:  # Until the devices are known, each node gets a whole one.
            devices = min(filter(None, (self.n_gpus, size["gpus"])), default=self.n_gpu_procs)
            return int(-(-self.n_gpu_procs // devices))
        return size["slots_per_gpu"] or max(1, demand.slots)


def _has_gpu(fields: Mapping[str, Any]) -> bool:
    return bool(fields["gpus"] or fields["gpu_slots"])


def _amounts(fields: Mapping[str, Any]) -> tuple[float, ...]:
    return fields["memory"], fields["cores"], fields["gpu_slots"]


def _number(plugin_args: Mapping[str, Any], name: str, least: float, kind: type = numbers.Integral) -> Any:
    value: Any = plugin_args.get(name)
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value >= least):  # type: ignore[operator]
        what = "a whole number" if kind is numbers.Integral else "a number"
        raise BadParameter(f"plugin_args[{name!r}] must be {what} of at least {least:g}, not {value!r:.80}.")
    return value
