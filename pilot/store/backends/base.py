"""The few operations that the protocol needs of a database. Every write is on disk when it returns."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from pilot.model.records import Blob

# Keyed tables, with the fields that stand beside each encoded record so that it can be queried.
TABLES: dict[str, tuple[str, ...]] = {
    "sessions": (),
    "managers": (),
    "pilots": ("state", "name", "resource"),
    "units": (
        *("state", "manager", "serial", "name", "pilot", "exit_code", "reason", "submitted", "started", "stopped"),
        "cache_key",  # only where the unit did the work or may yet, so that a key finds few units despite many hits
        *("try_stopped", "cores", "gpus", "gpu_slots", "earlier_tries"),  # of the latest try
    ),
    "writers": (),
    "marks": (),  # the journal's positions ("mark", "outline" and "floor"), and the "contexts"
    "beats": ("role",),  # heartbeats
    "blobs": (),
    "spills": (),  # the bodies of oversized journal entries, with the entry's number as their version
}
LOGS = ("inbox", "journal")
PAGE = 2000

Row: TypeAlias = tuple[Any, ...]  # uid, version, body, then the table's fields


class Above(NamedTuple):
    value: float


class Contains(NamedTuple):
    """Matches text that has this in it, whatever the case."""

    text: str
    also: tuple[str, ...] = ()  # other fields that may have it instead


class Prefix(NamedTuple):
    """Matches the uids of one Session that start with this ASCII text, through the table's key."""

    text: str


class Bins(NamedTuple):
    """Equal spans of time, numbered from 0. What is earlier falls into bin -1, and what is later into bin `size`."""

    origin: float
    width: float
    size: int


# A condition is a value, a list of values, Above, Contains or Prefix.
Where: TypeAlias = Mapping[str, Any]


class Backend(Protocol):
    """`session` and `uid` together are the key of a keyed table.

    Failures are raised as DatabaseError. Within a second of the store's loss, every call raises StoreLost for good.
    While a process listens for notices, it may take one read's time to see that a single table has gone.
    """

    def format_version(self) -> int: ...

    def verify(self) -> None:
        """Raise StoreLost if the store has been lost, even a moment ago."""

    def insert(self, table: str, session: str, row: Row) -> bool:
        """Insert if absent, and return whether the row was inserted."""

    def put(self, table: str, session: str, rows: Sequence[Row]) -> None:
        """Insert each row, or replace one of a lower version."""

    def find(
        self,
        table: str,
        where: Where,
        fields: Sequence[str],
        order: str | None = None,
        descending: bool = False,
        limit: int | None = None,
        skip: int = 0,
    ) -> list[Row]: ...

    def count(self, table: str, where: Where) -> int:
        """Here and in `delete`, `table` may be one of LOGS too, with only `session` in `where`."""

    def histogram(self, table: str, where: Where, field: str, bins: Bins, weights: Sequence[str]) -> list[Row]:
        """For each bin of `field` and each state: bin, state, count, then each weight's sum and moment.

        A weight's moment is the sum of `weight * (field - origin)`.
        """

    def delete(self, table: str, where: Where) -> None: ...

    def send(self, session: str, writer: str, number: int, body: bytes) -> None:
        """Put a batch into the inbox, unless it is there."""

    def inbox(self, session: str, known: Collection[tuple[str, int]]) -> list[tuple[str, int, bytes]]:
        """Every (writer, number, body) but the known ones, in no particular order."""

    def discard(self, session: str, batches: Collection[tuple[str, int]]) -> None: ...

    def append(self, session: str, number: int, body: bytes, orders: Mapping[str, bytes]) -> bool:
        """Write a journal entry with each agent's orders, all or nothing, unless the number is taken."""

    def journal(self, session: str, after: int, limit: int, durable: int = 0) -> list[tuple[int, bytes]]:
        """This returns only entries that are on disk. The caller already knows that those up to `durable` are."""

    def orders(self, session: str, agent: str, after: int, durable: int = 0) -> list[tuple[int, bytes]]: ...

    def announce(self, session: str, notices: Mapping[str, bytes]) -> None:
        """Pass each agent its notice, if it listens. Unlike other writes, this one need not be on disk."""

    def listen(self, session: str, agent: str, seconds: float) -> Iterator[bytes | None]:
        """Yield None once no later notice can be missed, and block for each notice, in reads of `seconds`.

        A read that finds none yields no bytes, and earlier notices may come too. It ends or raises when one may have
        been missed, or if the store has no notices.
        """

    def trim(self, session: str, through: int) -> None: ...

    def size(self, session: str) -> int:
        """Roughly how many bytes the Session's rows take."""

    def compact(self) -> None:
        """Give the space of deleted rows back to the file system, while other processes go on."""

    def value_folder(self) -> Path | None:
        """The folder of value files that is part of the store, if it has one and this host sees it."""

    def request_value(self, session: str, file: Blob) -> None:
        """Return once the host of that folder has copied a file into the blobs, or cannot."""

    def close(self) -> None:
        """Close the connections. A later call opens them again."""


def pages(items: Sequence[Any], size: int = PAGE) -> Iterator[Sequence[Any]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]
