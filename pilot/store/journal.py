"""The journal: the service's decisions, in order. Only the service writes it."""

from collections.abc import Callable, Mapping

from msgspec import DecodeError, Struct
from msgspec.msgpack import Decoder, encode

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.messages import Entry, Order
from pilot.model.records import Manager, Pilot, Session, Unit

from .backends.base import Backend
from .blobs import CHUNK, Blobs
from .records import Records
from .spills import spill, unspill
from .value_files import ValueFiles

_entry = Decoder(Entry).decode
_orders = Decoder(list[Order]).decode
_ENTRIES_PER_READ = 1000
_BYTES_PER_READ = 2 << 20
_RECORDS_PER_FOLD = 80_000  # the more, the fewer units are written both before and after they run
_QUICK_FOLD = 512 << 10  # bytes of entries


class _Outline(Struct):
    """The fields of an Entry that do not grow with its units. The decoder passes over the others."""

    number: int
    session: Session | None = None
    managers: list[Manager] = []
    pilots: list[Pilot] = []


_outline = Decoder(_Outline).decode


def _without_units(body: bytes) -> Entry:
    found = _outline(body)
    return Entry(found.number, "", found.session, found.managers, found.pilots)


class Page(list[Entry]):
    is_last = True  # it reaches to the journal's end
    size = 0  # in bytes, as stored


class Superseded(Exception):
    """Another service has written the journal. This one must stop."""


class Journal:
    """Entries are numbered from 1 without gaps. They are folded into the records, and later trimmed (deleted)."""

    def __init__(self, backend: Backend, session: str, files: ValueFiles) -> None:
        self._backend, self._session, self._files = backend, session, files
        self._blobs = Blobs(backend, session)
        self._spills = Blobs(backend, session, "spills")
        self._records = Records(backend, session)
        self._page_length = _ENTRIES_PER_READ
        self.durable_through = 0  # A reader sets this once the service has said that this entry is on disk.

    def append(self, entry: Entry, orders: Mapping[str, list[Order]]) -> None:
        """Write the next entry, or raise Superseded. After a DatabaseError, repeat the call unchanged."""
        key = f"journal.{entry.number}.{entry.author}"
        limit = CHUNK // max(1, len(orders))
        parts = {
            agent: spill(self._spills, f"{key}.{agent}", encode(each), limit, entry.number)
            for agent, each in orders.items()
        }
        body = spill(self._spills, key, encode(entry), version=entry.number)
        if not self._backend.append(self._session, entry.number, body, parts):
            found = self._backend.journal(self._session, entry.number - 1, 1)
            if not found and self.trimmed_through() < entry.number:
                raise DatabaseError(f"Journal entry {entry.number} is taken, and not yet durable.")
            if found != [(entry.number, body)]:  # a body names its author, so an equal one is this very write
                raise Superseded

    def confirm(self, number: int) -> None:
        """Raise Superseded if the entry just written took a number that trimming had set free."""
        if self.trimmed_through() >= number:
            raise Superseded

    def read(self, after: int, decode: Callable[[bytes], Entry] = _entry) -> Page | None:
        """Some entries that follow `after`: none at the end, or None if they may have been trimmed."""
        limit = self._page_length
        rows = self._backend.journal(self._session, after, limit, self.durable_through)
        if not rows:  # the last entry is never trimmed
            return Page()
        bodies, size = [], 0
        try:
            for _, body in rows:
                bodies.append(unspill(self._spills, body))
                if (size := size + len(bodies[-1])) > _BYTES_PER_READ:  # decoded, they take several times as much
                    break
        except DoesNotExist:
            return None
        # Read after the entries: a superseded service may have written entries under trimmed numbers.
        if self.trimmed_through() > after:
            return None
        self._page_length = len(bodies) + 1 if size > _BYTES_PER_READ else min(_ENTRIES_PER_READ, 2 * limit)
        try:
            page = Page(map(decode, bodies))
        except DecodeError as error:
            failure = DatabaseError(
                f"The journal of {self._session!r} cannot be read ({error}). If a newer Pilot wrote it, upgrade."
            )
            failure.lasting = True
            raise failure from None
        page.is_last, page.size = len(bodies) == len(rows) < limit, size
        return page

    def orders(self, agent: str, after: int) -> tuple[int, list[Order]]:
        """An agent's orders in entries after `after`, and the number of the last such entry."""
        rows = self._backend.orders(self._session, agent, after, self.durable_through)
        orders = [order for _, body in rows for order in _orders(unspill(self._spills, body))]
        return rows[-1][0] if rows else after, orders

    def folded_through(self) -> int:
        """The number of the last entry that the records include."""
        return self._positions().get("mark", 0)

    def outlined_through(self) -> int:
        """The number of the last entry that the records of the Session, its managers and its pilots include."""
        positions = self._positions()
        return max(positions.get("mark", 0), positions.get("outline", 0))

    def trimmed_through(self) -> int:
        """The number of the last entry that may have been deleted."""
        return self._positions().get("floor", 0)

    def _positions(self) -> dict[str, int]:
        return dict(self._backend.find("marks", {"session": self._session}, ["uid", "version"]))

    def fold(self, until: int | None = None) -> int:
        """Bring the records up to the journal's end, or at least to `until`, and return `folded_through`.

        Entries hold whole records and only a newer record replaces a stored one, so anyone may do this at any time.
        """
        folded = self.folded_through()
        while until is None or folded < until:
            if (entries := self._read_merged(folded)) is None:
                if (latest := self.folded_through()) <= folded:
                    raise DoesNotExist(f"The Session {self._session!r} has been deleted.")
                folded = latest
                continue
            if entries:
                self._records.put(entries)
                self._blobs.delete(blob for entry in entries for blob in entry.garbage)
                self._files.delete(key for entry in entries for key in entry.dropped_files)
                folded = entries[-1].number
                self._backend.put("marks", self._session, [("mark", folded, b"")])
            if entries.is_last:
                break
        return folded

    def outline(self) -> bool:
        """If a fold would take long, bring all records but the units' up to the journal's end, and return True.

        The managers' records have the counts, so these need not wait for a hundred thousand units to be written.
        """
        positions, entries, size = self._positions(), list[Entry](), 0
        folded, outlined = positions.get("mark", 0), positions.get("outline", 0)
        while (page := self.read(entries[-1].number if entries else max(folded, outlined), _without_units)) is not None:
            entries += page
            size += page.size
            if page.is_last:
                break
        if page is None or (outlined <= folded and size < _QUICK_FOLD):
            return False
        if entries:
            self._records.put(entries)
            self._backend.put("marks", self._session, [("outline", entries[-1].number, b"")])
        return True

    def _read_merged(self, after: int) -> Page | None:
        """As `read`, over many pages. Only each unit's latest image is kept, in the last entry."""
        merged = Page()
        units: dict[str, Unit] = {}
        while (page := self.read(merged[-1].number if merged else after)) is not None:
            for entry in page:
                units.update({unit.uid: unit for unit in entry.units})
                entry.units = []
            merged += page
            if page.is_last or len(units) + len(merged) >= _RECORDS_PER_FOLD:
                if merged:
                    merged[-1].units, merged.is_last = list(units.values()), page.is_last
                return merged
        return None

    def trim(self, through: int) -> None:
        """Delete entries up to `through`, which must be less than `folded_through`."""
        self._backend.put("marks", self._session, [("floor", through, b"")])
        self._backend.trim(self._session, through)
        spills = self._backend.find("spills", {"session": self._session}, ["uid", "version"])
        if old := [uid for uid, number in spills if number <= through]:
            self._backend.delete("spills", {"session": self._session, "uid": old})
