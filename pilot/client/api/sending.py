"""Submits calls, and hands them to the `batch` and `finish` blocks that are open."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Protocol

from pilot.client.connection.outbox import Drafts
from pilot.model.states import FINAL

from .handles import ComputeUnit, SessionConnection


class Collector(Protocol):
    """An open `batch` block."""

    ended: bool

    def add(self, connection: SessionConnection, drafts: Drafts) -> list[ComputeUnit]: ...


current_batch: ContextVar[Collector | None] = ContextVar("batch", default=None)
finish_blocks: ContextVar[tuple[list[ComputeUnit], ...]] = ContextVar("finishing", default=())


def send(connection: SessionConnection, drafts: Drafts) -> list[ComputeUnit]:
    """Submit drafts in the background, or add them to the open `batch`. Open `finish` blocks will wait for them."""
    if (open_batch := current_batch.get()) is not None and not open_batch.ended:
        units = open_batch.add(connection, drafts)
    else:
        units = connection.submit_later(drafts)
        if drafts.derived and any(unit.state in FINAL for unit in units):
            # A unit from an earlier run shows its old failure until the service has handled this submission.
            connection.settle()
    for spawned in finish_blocks.get():
        spawned += units
    return units


def send_parts(connection: SessionConnection, parts: Iterable[Drafts], singleton: bool = False) -> list[ComputeUnit]:
    """Send the parts of one `map`. With `singleton`, each unit waits for the earlier ones of its name."""
    units: list[ComputeUnit] = []
    for drafts in parts:
        if units:
            connection.settle()  # Wait for the previous part, so that the service never holds all parts in memory.
        if singleton:
            drafts.singletons = [unit.uid for unit in drafts.units]
        units += send(connection, drafts)
    return units
