"""Notices tell agents on other hosts of their orders, so that those need not poll the journal.

A notice is sent once its entry is in the journal. It may be lost, late or repeated, and the journal stays the truth.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from pilot.model.errors import DatabaseError
from pilot.model.messages import Order

from .backends.base import Backend

_LARGEST = 64 << 10  # Larger orders are left for the agent to read from the journal.


class Notice(Struct, array_like=True, gc=False):
    """An agent has these orders in the entry `number`, and none after the entry `previous` and before that one."""

    number: int
    previous: int
    orders: list[Order] | None = None  # None tells the agent to read the journal.

    def orders_after(self, position: int) -> list[Order] | None:
        """All of the agent's orders after `position` and up to `number`, or None if only the journal has them."""
        if self.number <= position:
            return []
        return self.orders if self.previous <= position else None


decode_notice = Decoder(Notice).decode


def listen(backend: Backend, session: str, agent: str, seconds: float) -> Iterator[Notice | None]:
    """As `Backend.listen`. A read that finds nothing gives a notice that has no news."""
    for body in backend.listen(session, agent, seconds):
        yield None if body is None else decode_notice(body) if body else Notice(0, 0)


class Announcer:
    """Sends a service's notices. `is_local` says whether an agent gets wake-ups instead."""

    def __init__(self, backend: Backend, session: str, is_local: Callable[[str], bool]) -> None:
        self._backend, self._session, self._is_local = backend, session, is_local
        self._began = 0
        self._previous: dict[str, int | None] = {}  # by agent: the last entry with orders for it; None if it is local
        self._unsent: dict[str, bytes] = {}

    def begin(self, number: int, agents: Iterable[str]) -> None:
        """Take over after the entry `number`. An earlier service may have died before it sent its last notices."""
        self._began, self._previous = number, {}
        self._unsent = {agent: encode(Notice(number, number)) for agent in agents if not self._is_local(agent)}

    def add(self, number: int, orders: Mapping[str, list[Order]]) -> None:
        """Call this for each entry that is in the journal."""
        for agent, own in orders.items():
            if agent not in self._previous:
                self._previous[agent] = None if self._is_local(agent) else self._began
            if (previous := self._previous[agent]) is not None:
                body = encode(Notice(number, previous, own))
                self._unsent[agent] = body if len(body) <= _LARGEST else encode(Notice(number, previous))
                self._previous[agent] = number

    def send(self) -> None:
        """Notices that the store does not take are kept for the next call."""
        if self._unsent:
            try:
                self._backend.announce(self._session, self._unsent)
            except DatabaseError:
                return
            self._unsent = {}
