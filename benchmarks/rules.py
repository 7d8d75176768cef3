"""What the service's rules cost as nodes, kinds of unit and managers grow, without a store or agents.

Each function takes the meter to read. The benchmarks give it the CPU time, and the tests a count of executed lines.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from random import Random
from typing import Any

from msgspec.msgpack import encode

from pilot.model import messages as m
from pilot.model.features import SUPPORTED
from pilot.model.records import Manager, Node, Outcome, Pilot, PilotSpec, Profile, ScalingRule, Session, Unit
from pilot.model.states import State
from pilot.service.rules.core import Rules
from pilot.service.rules.events import Launched
from pilot.service.rules.working_set import WorkingSet
from pilot.system.plugins import load

Meter = Callable[[], float]
GIB = 1 << 30


class Rig:
    """Rules with one manager and one Active pilot."""

    def __init__(self, nodes: int, cores: int, memory: int, gpus: int = 0, scheduler: str = "backfilling") -> None:
        """`cores`, `memory` and `gpus` are each node's."""
        self.working_set = WorkingSet("service", 0, 0.0, Session("session", 0.0, "host", "/home"))
        self.rules = Rules(self.working_set, (), lambda manager: load("scheduler", manager.scheduler or "")())
        self.ordered: deque[Unit] = deque()
        self.order_bytes = 0
        self._serials = count()
        pilot = Pilot("pilot", None, PilotSpec(nodes=nodes), serves=("manager",))
        self.send("client", m.PutManager(Manager("manager", scheduler, raise_insufficient=False)))
        self.send("client", m.SubmitPilots([pilot]))
        self.rules.handle_event(Launched("pilot", "job", "/sandboxes"))
        for at in range(nodes):
            node = Node(at, f"nid{at:06}.cluster", 1, cores, memory, ("gpu",) * gpus, (GIB,) * gpus, features=SUPPORTED)
            self.send(f"agent{at}", m.Hello("pilot", node, nodes, 0.0, None))
        step = self.rules.decide()
        assert step is not None and pilot.state is State.ACTIVE
        self.order_bytes = sum(len(encode(orders)) for orders in step.orders.values())

    def send(self, writer: str, *messages: Any) -> None:
        self.rules.apply(m.Batch(writer, self.rules.cursor(writer) + 1, list(messages)))

    def submit(self, profiles: Iterable[Profile]) -> list[Unit]:
        units = [Unit(f"unit.{next(self._serials)}", "manager", encode(profile), b"work") for profile in profiles]
        self.send("client", m.SubmitUnits(units))
        return units

    def decide(self) -> None:
        if (step := self.rules.decide()) is not None:
            runs = (order for orders in step.orders.values() for order in orders if isinstance(order, m.Run))
            self.ordered += (self.working_set.units[run.uid] for run in runs if run.work is not None)

    def end(self, units: int, seconds: float = 5.0) -> None:
        """Take one step, in which the units that were ordered first have ended."""
        now = self.working_set.now = self.working_set.now + 0.001
        for _ in range(units):
            unit = self.ordered.popleft()
            assert unit.assignment is not None
            place = unit.assignment.places[0]
            ended = m.Ended(unit.uid, unit.attempt, now - seconds, now, place, m.Cause.SUCCEEDED, Outcome(0))
            self.send(f"agent{place.node}", ended)
        self.decide()


def filling(meter: Meter, nodes: int, cores: int = 8192) -> float:
    """The cost of a placement while an idle pilot with these cores in all is filled by half."""
    rig = Rig(nodes, cores // nodes, 64 * GIB)
    rig.submit([Profile()] * (cores // 2))
    began = meter()
    rig.decide()
    assert len(rig.ordered) == cores // 2
    return (meter() - began) / len(rig.ordered)


def refilling(meter: Meter, nodes: int, profile: Profile, steps: int = 200, seconds: float = 5.0) -> float:
    """The cost of a step in which four units end on a full pilot, and others take their places."""
    rig = Rig(nodes, 4, 8 * GIB, gpus=2)
    rig.submit([profile] * (4 * nodes + 20 * steps + 1000))
    rig.decide()
    for _ in range(10):
        rig.end(4, seconds)
    began = meter()
    for _ in range(steps):
        rig.end(4, seconds)
    return (meter() - began) / steps


def spanning(meter: Meter, nodes: int) -> float:
    """The cost of booking one MPI unit on all nodes, until its command is ordered."""
    rig = Rig(nodes, 4, 64 * GIB)
    began = meter()
    (unit,) = rig.submit([Profile(cores=4 * nodes, mpi=True)])
    rig.decide()
    assert unit.assignment is not None and len(unit.assignment.places) == nodes
    for place in unit.assignment.places:
        rig.send(f"agent{place.node}", m.Started(unit.uid, unit.attempt, 0.0, place))
        rig.decide()
    assert list(rig.ordered) == [unit]
    return meter() - began


SIZES: dict[str, Callable[[int, Random], int]] = {
    "equal": lambda at, _: 2 * GIB,
    "rising": lambda at, _: 2 * GIB + at,
    "falling": lambda at, _: 3 * GIB - 10_000 * at,
    "scattered": lambda _, chance: chance.randrange(GIB, 6 * GIB),
}


def differing(meter: Meter, units: int, sizes: str, steps: int = 300, scheduler: str = "backfilling") -> float:
    """The cost of a step in which one unit ends, while many wait for memory, and as many that fit no pilot."""
    rig, chance = Rig(1, 16, 9 * GIB, scheduler=scheduler), Random(1)
    rig.send("client", m.Autoscale("manager", ScalingRule("rule", PilotSpec(cores=1, memory=GIB // 2), 1)))
    rig.submit(Profile(memory=10 * GIB + SIZES[sizes](at, chance)) for at in range(units))
    rig.submit(Profile(memory=SIZES[sizes](at, chance)) for at in range(units))
    rig.decide()
    began = meter()
    for _ in range(steps):
        rig.end(1)
    return (meter() - began) / steps


def beside_managers(meter: Meter, managers: int, steps: int = 200) -> float:
    """The cost of one unit, submitted and ended alone, while other managers have nothing to do."""
    rig = Rig(1, 2, GIB)
    for at in range(managers):
        rig.send("client", m.PutManager(Manager(f"other{at}", "backfilling")), m.AddPilots(f"other{at}", ["pilot"]))
    rig.decide()
    began = meter()
    for _ in range(steps):
        rig.submit([Profile()])
        rig.decide()
        rig.end(1)
    return (meter() - began) / steps
