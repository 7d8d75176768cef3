"""The embedded back end: one SQLite file, for the processes of one host."""

import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import apsw
from msgspec.json import Decoder

from pilot.model.errors import DatabaseError, StoreLost
from pilot.model.records import FORMAT_VERSION, Blob
from pilot.system.state_folder import private_folder

from .base import LOGS, TABLES, Above, Bins, Contains, Prefix, Row, Where, pages
from .host_lock import HostLock
from .sqlite_files import StoreFiles, shows_damage
from .sqlite_pool import Pool

T = TypeVar("T")
_ROWS_PER_WRITE = 300
_LOCK_WAIT = 8.0
_INCREMENTAL = 2  # the `auto_vacuum` mode in which free pages can be given back on request
_PAGES_PER_STEP = 4096
_ROW_BYTES = 150  # This allows for the keys and indexes of a row.
_VERIFY_INTERVAL = 0.02  # Checking the files costs as much as a short read, so reads share one check for this long.
_APPLICATION_ID = 0x50494C54  # "PILT"
_decode_numbers = Decoder(list[int]).decode

_SCHEMA = ";".join(
    [
        *(
            f"CREATE TABLE {table}(session TEXT, uid TEXT, version INTEGER, {''.join(f'{name}, ' for name in fields)}"
            "body BLOB, PRIMARY KEY(session, uid))"
            for table, fields in TABLES.items()
        ),
        "CREATE INDEX units_by_state ON units(session, state, serial)",
        "CREATE INDEX units_by_age ON units(session, serial)",
        "CREATE INDEX units_by_cache_key ON units(cache_key) WHERE cache_key IS NOT NULL",
        "CREATE TABLE inbox(session TEXT, writer TEXT, number INTEGER, body BLOB,"
        " PRIMARY KEY(session, writer, number))",
        "CREATE TABLE journal(session TEXT, agent TEXT, number INTEGER, body BLOB,"
        " PRIMARY KEY(session, agent, number))",  # an empty `agent` marks the entry itself
        f"PRAGMA application_id={_APPLICATION_ID}",
        f"PRAGMA user_version={FORMAT_VERSION}",
    ]
)


class SqliteBackend:
    """Each write is one statement, and so its own transaction.

    SQLite's write lock is then never held while a thread waits for the GIL, which would stall every other process.
    """

    def __init__(self, path: Path, create: bool = True) -> None:
        self._path, self._create = path, create
        self._files = StoreFiles(path)
        self._lost: str | None = None
        self._verified_until = 0.0
        self._pool = Pool(path)
        self._host_lock = HostLock(path)

    def format_version(self) -> int:
        return int(self._use(lambda db: db.pragma("user_version")))

    def verify(self) -> None:
        self._use(lambda db: None)

    def insert(self, table: str, session: str, row: Row) -> bool:
        def write(db: apsw.Connection) -> bool:
            db.execute(_insert(table) + " DO NOTHING", (session, *row))
            return db.changes() == 1

        return self._use(write)

    def put(self, table: str, session: str, rows: Sequence[Row]) -> None:
        changes = ", ".join(f"{name}=excluded.{name}" for name in ("version", "body", *TABLES[table]))
        for page in pages(rows, _ROWS_PER_WRITE):
            statement = f"{_insert(table, len(page))} DO UPDATE SET {changes} WHERE excluded.version > version"
            self._write(statement, [session, *chain.from_iterable(page)])

    def find(
        self,
        table: str,
        where: Where,
        fields: Sequence[str],
        order: str | None = None,
        descending: bool = False,
        limit: int | None = None,
        skip: int = 0,
    ) -> list[Row]:
        condition, values = _condition(where)
        ordering = f"ORDER BY {order} {'DESC' if descending else ''}" if order else ""
        # Without statistics SQLite may prefer the index that gives the order, and scan a Session for a few uids.
        if order and "uid" in where:
            ordering = ordering.replace("BY ", "BY +")
        return self._query(
            f"SELECT {', '.join(fields)} FROM {table} WHERE {condition} {ordering} LIMIT ? OFFSET ?",
            (*values, -1 if limit is None else limit, skip),
        )

    def count(self, table: str, where: Where) -> int:
        return int(self.find(table, where, ["count(*)"])[0][0])

    def histogram(self, table: str, where: Where, field: str, bins: Bins, weights: Sequence[str]) -> list[Row]:
        condition, values = _condition({**where, field: Above(0)})
        sums = "".join(f", total({weight}), total({weight} * ({field} - ?1))" for weight in weights)
        return self._query(
            f"SELECT CAST(max(0, min(({field} - ?1) / ?2 + 1, ?3 + 1)) AS INTEGER) - 1, state, count(*){sums}"
            f" FROM {table} WHERE {condition} GROUP BY 1, 2",
            (*bins, *values),
        )

    def delete(self, table: str, where: Where) -> None:
        condition, values = _condition(where)
        statement = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT 5000)"

        def write(db: apsw.Connection) -> int:
            db.execute(statement, values)
            return db.changes()

        while self._use(write) == 5000:
            pass

    def send(self, session: str, writer: str, number: int, body: bytes) -> None:
        self._write("INSERT OR IGNORE INTO inbox VALUES(?,?,?,?)", (session, writer, number, body))

    def inbox(self, session: str, known: Collection[tuple[str, int]]) -> list[tuple[str, int, bytes]]:
        # Most batches are known, and a row for each would cost several times as much.
        found = self._query("SELECT writer, json_group_array(number) FROM inbox WHERE session=? GROUP BY 1", (session,))
        keys = [(writer, number) for writer, numbers in found for number in _decode_numbers(numbers)]
        statement = "SELECT writer, number, body FROM inbox WHERE session=? AND writer=? AND number=?"
        return [row for key in keys if key not in known for row in self._query(statement, (session, *key))]

    def discard(self, session: str, batches: Collection[tuple[str, int]]) -> None:
        keys = "SELECT value ->> 0, value ->> 1 FROM json_each(?)"
        self._write(
            f"DELETE FROM inbox WHERE session=? AND (writer, number) IN ({keys})", (session, json.dumps([*batches]))
        )

    def append(self, session: str, number: int, body: bytes, orders: Mapping[str, bytes]) -> bool:
        parts = {"": body, **orders}
        statement = f"INSERT INTO journal(session, number, agent, body) VALUES {','.join(['(?1,?2,?,?)'] * len(parts))}"

        def write(db: apsw.Connection) -> bool:
            try:
                db.execute(statement, [session, number, *(value for part in parts.items() for value in part)])
            except apsw.ConstraintError:
                return False
            return True

        return self._use(write)

    def journal(self, session: str, after: int, limit: int, durable: int = 0) -> list[tuple[int, bytes]]:
        return self._parts(session, "", after, limit)

    def orders(self, session: str, agent: str, after: int, durable: int = 0) -> list[tuple[int, bytes]]:
        return self._parts(session, agent, after, -1)

    def _parts(self, session: str, agent: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        statement = "SELECT number, body FROM journal WHERE session=? AND agent=? AND number>? ORDER BY number LIMIT ?"
        return self._query(statement, (session, agent, after, limit))

    def announce(self, session: str, notices: Mapping[str, bytes]) -> None:
        """All processes of a SQLite store are on one host, and get wake-ups."""

    def listen(self, session: str, agent: str, seconds: float) -> Iterator[bytes | None]:
        return iter(())

    def trim(self, session: str, through: int) -> None:
        self._write("DELETE FROM journal WHERE session=? AND number<=?", (session, through))

    def size(self, session: str) -> int:
        """SQLite knows a blob's length without reading it."""
        sums = (f"SELECT total(length(body) + {_ROW_BYTES}) FROM {table} WHERE session=?" for table in (*TABLES, *LOGS))
        return int(sum(self._query(statement, (session,))[0][0] for statement in sums))

    def compact(self) -> None:
        """Free pages go in short steps. A file of the first release lacks the means, and is rewritten once."""
        free, pages, mode = self._query(
            "SELECT * FROM pragma_freelist_count, pragma_page_count, pragma_auto_vacuum", ()
        )[0]
        if mode == _INCREMENTAL:
            for _ in range(0, free, _PAGES_PER_STEP):
                self._write(f"PRAGMA incremental_vacuum({_PAGES_PER_STEP})", ())
                time.sleep(0.01)  # Waiting writers get the lock.
        elif free > pages // 10:
            self._write(f"PRAGMA auto_vacuum={_INCREMENTAL}; VACUUM", ())
        # The files shrink only when the log is written back, which fails at once while another process does the same.
        deadline = time.monotonic() + _LOCK_WAIT
        while self._query("PRAGMA wal_checkpoint(TRUNCATE)", ())[0][0] and time.monotonic() < deadline:
            time.sleep(0.02)

    def value_folder(self) -> Path | None:
        return Path(f"{self._path}-values")

    def request_value(self, session: str, file: Blob) -> None:
        pass  # Whoever can open the store sees its folder.

    def close(self) -> None:
        self._pool.close(then=self._host_lock.release)

    def _query(self, statement: str, values: Sequence[Any]) -> list[Any]:
        return self._use(lambda db: db.execute(statement, values).fetchall(), only_reads=True)

    def _write(self, statement: str, values: Sequence[Any]) -> None:
        self._use(lambda db: db.execute(statement, values).fetchall())

    def _use(self, action: Callable[[apsw.Connection], T], only_reads: bool = False) -> T:
        """Run `action` on a connection that no other thread has meanwhile."""
        if self._lost is not None:
            raise StoreLost(self._lost)
        try:
            try:
                db = self._pool.idle.pop()
            except IndexError:
                db = self._pool.open(self._connect)
            try:
                must_verify = True
                try:
                    result = action(db)
                    must_verify = not only_reads or time.monotonic() > self._verified_until
                    return result
                finally:
                    if must_verify:  # This comes last, so that a write to a deleted file does not count.
                        self._verified_until = time.monotonic() + _VERIFY_INTERVAL
                        self._files.verify(db)
            finally:
                self._pool.idle.append(db)
        except StoreLost as error:
            self._lost = str(error)
            raise
        except (apsw.Error, OSError) as error:
            if shows_damage(error):
                self._lost = str(StoreLost.damaged(self._path, f'SQLite says "{error}"'))
                raise StoreLost(self._lost) from None
            advice = {
                apsw.FullError: "Free some disk space; what was stored before is safe.",
                apsw.BusyError: "Another process holds its write lock; resume or end that process if it is paused.",
            }.get(type(error), "Check the path, its permissions and the free disk space.")  # type: ignore[arg-type]
            failure = DatabaseError(f"The store {self._path} cannot be used: {error}. {advice}")
            failure.lasting = not isinstance(error, apsw.BusyError)
            raise failure from error

    def _connect(self) -> apsw.Connection:
        if not self._pool.size:
            self._files.forget_log()
        self._files.verify()
        if not self._create and not self._path.exists():
            raise StoreLost.gone(self._path, "its file was deleted or moved")
        private_folder(self._path.parent)
        self._host_lock.acquire()
        if not self._path.exists():
            # Not open() and close(): closing any descriptor on the file would drop this process's locks on it.
            _create_private(self._path)
        db = apsw.Connection(str(self._path))
        db.set_busy_handler(_LockWaiter())
        _refuse_foreign(db, self._path)
        waiter, tries = _LockWaiter(), 0
        while True:
            try:
                if not db.pragma("page_count"):  # The mode can be chosen only before the first page is written.
                    db.pragma("auto_vacuum", _INCREMENTAL)
                db.execute("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL").fetchall()
                break
            except apsw.BusyError:  # changing the mode does not call the busy handler
                if not waiter(tries):
                    raise
                tries += 1
        db.execute(f"PRAGMA journal_size_limit={64 << 20}").fetchall()
        if not db.pragma("user_version"):
            if not self._create:
                raise StoreLost.damaged(self._path, "its file was emptied")
            _transaction(db, lambda db: db.pragma("user_version") or db.execute(_SCHEMA).fetchall())
        self._create = False
        self._files.remember()
        return db


def _create_private(path: Path) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    draft.touch(mode=0o600)
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink()


def _refuse_foreign(db: apsw.Connection, path: Path) -> None:
    statement = "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id"
    application, tables = db.execute(statement).fetchall()[0]
    if tables and application != _APPLICATION_ID:
        raise DatabaseError(f"{path} is another program's SQLite database. Give Pilot a file of its own.")


class _LockWaiter:
    """SQLite's own back-off soon sleeps 100 ms at a time, which is a hundred of our transactions."""

    _since = 0.0

    def __call__(self, tries: int) -> bool:
        if not tries:
            self._since = time.monotonic()
        time.sleep(min(0.0001 * (tries + 1), 0.005))
        return time.monotonic() - self._since < _LOCK_WAIT


def _transaction(db: apsw.Connection, action: Callable[[apsw.Connection], T]) -> T:
    try:
        db.execute("BEGIN IMMEDIATE")
        result = action(db)
        db.execute("COMMIT")
        return result
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def _insert(table: str, rows: int = 1) -> str:
    names = ("session", "uid", "version", "body", *TABLES[table])
    values = f"(?1{',?' * (len(names) - 1)})"  # All rows share the session.
    return f"INSERT INTO {table}({', '.join(names)}) VALUES {','.join([values] * rows)} ON CONFLICT"


def _condition(where: Where) -> tuple[str, list[Any]]:
    parts = ["1"]
    values: list[Any] = []
    for name, wanted in where.items():
        if isinstance(wanted, Above):
            parts.append(f"{name} > ?")
            values.append(wanted.value)
        elif isinstance(wanted, Prefix):
            parts.append(f"{name} >= ? AND {name} < ?")
            values += [wanted.text, wanted.text + "\x7f"]
        elif isinstance(wanted, Contains):
            names = (name, *wanted.also)
            parts.append("(" + " OR ".join(f"instr(lower({each}), lower(?))" for each in names) + ")")
            values += [wanted.text] * len(names)
        elif isinstance(wanted, list):
            # The null test lets SQLite use a partial index.
            parts.append(f"{name} IS NOT NULL AND {name} IN (SELECT value FROM json_each(?))")
            values.append(json.dumps(wanted))
        else:
            parts.append(f"{name} = ?")
            values.append(wanted)
    return " AND ".join(parts), values
