"""The MongoDB back end. It uses nothing that a standalone server lacks."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import pymongo
from pymongo import InsertOne, MongoClient, ReplaceOne
from pymongo.database import Database
from pymongo.errors import (
    BulkWriteError,
    ConnectionFailure,
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
    ServerSelectionTimeoutError,
)

from pilot.model.errors import DatabaseError, StoreLost
from pilot.model.records import FORMAT_VERSION, Blob
from pilot.store.address import VALUES, Address

from .base import LOGS, PAGE, TABLES, Above, Bins, Contains, Prefix, Row, Where, pages
from .mongo_connection import ClientMaker, Document, MongoConnection
from .mongo_notices import MongoNotices

P = ParamSpec("P")
T = TypeVar("T")
REQUESTS = "pilot-value-requests"  # the database in which hosts that do not see VALUES ask for its files
_DUPLICATE_KEY = 11000
_MANY_ROWS = 8
_MAINTENANCE_TIMEOUT = 3600.0
_VERIFY_INTERVAL = 1.0
_NOT_ALLOWED = (13, 18)  # Unauthorized, AuthenticationFailed
_READS = ("find", "count", "histogram", "journal", "format_version")
_COLLECTIONS = ["meta", *TABLES, *LOGS]
_FIELDS = {table: ("_id", "session", "uid", "version", "body", *fields) for table, fields in TABLES.items()}
_DETAILS = re.compile(r", Timeout:| \(configured timeouts|, full error:")
_INDEXES: list[tuple[str, list[str], dict[str, Any]]] = [
    *((table, ["session"], {}) for table in (*TABLES, "inbox") if table not in ("units", "beats")),
    ("beats", ["session", "role"], {}),  # Each agent looks for the service's heartbeat among those of all agents.
    ("units", ["session", "state", "serial"], {}),
    ("units", ["session", "serial"], {}),
    ("units", ["cache_key"], {"sparse": True}),
    ("journal", ["session", "agents", "number"], {}),
]


def _translated(method: Callable[Concatenate["MongoBackend", P], T]) -> Callable[Concatenate["MongoBackend", P], T]:
    @wraps(method)
    def call(self: "MongoBackend", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            try:
                return method(self, *args, **kwargs)
            except PyMongoError as error:
                # A command that only looks at the store has no retries of its own, and the server may have moved.
                may_have_moved = self._connection.note_failure() and not isinstance(error, ServerSelectionTimeoutError)
                if not (may_have_moved and method.__name__ in _READS):
                    raise
                return method(self, *args, **kwargs)
        except PyMongoError as error:
            found = self.address.conceal(_DETAILS.split(str(error))[0])[:500]
            advice = (
                "Check that the server runs and can be reached from here."
                if isinstance(error, ConnectionFailure)
                else "Check the URL, the user's rights and the server's free disk space."
            )
            failure = DatabaseError(f"The store {self.address} cannot be used: {found.rstrip('.')}. {advice}")
            failure.lasting = getattr(error, "code", None) in _NOT_ALLOWED
            raise failure from None

    return call


class MongoBackend:
    def __init__(self, address: Address, make_client: ClientMaker = MongoClient, create: bool = True) -> None:
        self.address, self._create = address, create
        self._connection = MongoConnection(address, make_client)
        self._collections: dict[str, object] = {}  # The UUID that each collection had when the store was opened.
        self._notices = MongoNotices()
        self._verified_at, self._verify_interval = 0.0, _VERIFY_INTERVAL
        self._lost: str | None = None

    @property
    def _db(self) -> Database[Document]:
        if self._lost is not None or time.monotonic() - self._verified_at > self._verify_interval:
            self.verify()
        return self._connection.database

    @_translated
    def verify(self) -> None:
        """MongoDB makes a dropped collection again at the next write, without a word but with a new UUID."""
        if self._lost is None and self._collections:
            present = self._list_collections()
            changed = [name for name, uuid in self._collections.items() if present.get(name) != uuid]
            if "meta" in changed:
                self._lost = str(self._dropped())
            elif changed:
                self._lost = str(StoreLost.damaged(self.address, f"its collection {changed[0]!r} was dropped"))
        if self._lost is not None:
            raise StoreLost(self._lost)
        self._verified_at = time.monotonic()

    def _list_collections(self) -> dict[str, object]:
        found = self._connection.database.list_collections(filter={"name": {"$in": _COLLECTIONS}})
        return {each["name"]: each.get("info", {}).get("uuid", "") for each in found}

    def _dropped(self) -> StoreLost:
        return StoreLost.gone(self.address, f"the database {self.address.database!r} was dropped or replaced")

    @_translated
    def format_version(self) -> int:
        if found := self._db.meta.find_one({"_id": "format"}):
            # A role may lack the right to list collections. The store then works, and its loss is noticed later.
            with contextlib.suppress(OperationFailure):
                # A store that was restored from an export may lack the collections that were empty.
                self._collections = self._collections or self._list_collections()
            if found["version"] <= FORMAT_VERSION:
                self.verify()
            return int(found["version"])
        if not self._create:
            raise self._dropped()
        for table, names, options in _INDEXES:
            self._db[table].create_index([(name, 1) for name in names], **options)
        self._insert("meta", {"_id": "format", "version": FORMAT_VERSION})
        return self.format_version()

    @_translated
    def insert(self, table: str, session: str, row: Row) -> bool:
        return self._insert(table, _document(table, session, row))

    @_translated
    def put(self, table: str, session: str, rows: Sequence[Row]) -> None:
        if table == "beats" and len(rows) == 1 and self._lost is None:
            # A row that is replaced shows that its collection is there, which spares each heartbeat a `verify`.
            beat = _document(table, session, rows[0])
            older = {"_id": beat["_id"], "version": {"$lt": beat["version"]}}
            if self._connection.database.beats.replace_one(older, beat).matched_count:
                return
        for page in pages(rows):
            # An upsert costs the server five times what an insert does, so for many rows it pays to look first.
            stored = self._versions(table, session, page) if len(page) >= _MANY_ROWS else None
            newer = page if stored is None else [row for row in page if stored.get(row[0], -1) < row[1]]
            documents = [_document(table, session, row) for row in newer]
            # A duplicate key means that the stored row is as new, or was inserted just now. So try once more.
            for _ in range(2):
                if documents:
                    documents, stored = self._write_newer(table, documents, stored), None

    def _versions(self, table: str, session: str, rows: Sequence[Row]) -> dict[str, int]:
        where = {"session": session, "uid": [row[0] for row in rows]}
        return dict(self._connection.read_durable(lambda: self.find(table, where, ["uid", "version"])))

    def _write_newer(self, table: str, documents: list[Document], stored: Collection[str] | None) -> list[Document]:
        """Returns the documents that met a duplicate key."""
        requests: list[InsertOne[Document] | ReplaceOne[Document]] = [
            InsertOne(document)
            if stored is not None and document["uid"] not in stored
            else ReplaceOne({"_id": document["_id"], "version": {"$lt": document["version"]}}, document, upsert=True)
            for document in documents
        ]
        try:
            self._db[table].bulk_write(requests, ordered=False)
        except BulkWriteError as error:
            failures = error.details["writeErrors"]
            if error.details.get("writeConcernErrors") or any(found["code"] != _DUPLICATE_KEY for found in failures):
                raise PyMongoError((error.details.get("writeConcernErrors") or failures)[0]["errmsg"]) from None
            return [documents[found["index"]] for found in failures]
        return []

    @_translated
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
        if limit == 0:  # which MongoDB takes for no limit
            return []
        projection = {"_id": False} | dict.fromkeys(fields, True)
        cursor = self._db[table].find(_filter(where), projection, skip=skip, limit=limit or 0, batch_size=10 * PAGE)
        if order:
            cursor = cursor.sort(order, -1 if descending else 1)
        rows = [tuple(map(document.get, fields)) for document in cursor]
        # A dropped collection reads as an empty one. Marks are polled with the journal, and are no answer to a user.
        if not rows and table != "marks":
            self.verify()
        return rows

    @_translated
    def count(self, table: str, where: Where) -> int:
        return self._db[table].count_documents(_filter(where))

    @_translated
    def histogram(self, table: str, where: Where, field: str, bins: Bins, weights: Sequence[str]) -> list[Row]:
        offset = {"$subtract": [f"${field}", bins.origin]}
        position = {"$max": [-1, {"$min": [bins.size, {"$floor": {"$divide": [offset, bins.width]}}]}]}
        terms = [1, *(term for weight in weights for term in (f"${weight}", {"$multiply": [f"${weight}", offset]}))]
        sums = {f"sum{index}": {"$sum": term} for index, term in enumerate(terms)}
        groups = self._db[table].aggregate(
            [{"$match": _filter({**where, field: Above(0)})}, {"$group": {"_id": [position, "$state"], **sums}}]
        )
        return [(int(group["_id"][0]), group["_id"][1], *(group[name] for name in sums)) for group in groups]

    @_translated
    def delete(self, table: str, where: Where) -> None:
        if table == "journal":
            self._notices.forget(self._db, where["session"])
        # In pages, so that no single call outlasts the socket's timeout.
        while keys := [found["_id"] for found in self._db[table].find(_filter(where), ["_id"], limit=10 * PAGE)]:
            self._db[table].delete_many({"_id": {"$in": keys}})
            if len(keys) < 10 * PAGE:
                return

    @_translated
    def send(self, session: str, writer: str, number: int, body: bytes) -> None:
        document = {"session": session, "writer": writer, "number": number, "body": body}
        self._insert("inbox", {"_id": _key(session, writer, number), **document})

    @_translated
    def inbox(self, session: str, known: Collection[tuple[str, int]]) -> list[tuple[str, int, bytes]]:
        found = self._db.inbox.find({"session": session, "_id": {"$nin": list(_batch_keys(session, known))}})
        return [(batch["writer"], batch["number"], batch["body"]) for batch in found.batch_size(PAGE)]

    @_translated
    def discard(self, session: str, batches: Collection[tuple[str, int]]) -> None:
        self._db.inbox.delete_many({"_id": {"$in": list(_batch_keys(session, batches))}})

    @_translated
    def append(self, session: str, number: int, body: bytes, orders: Mapping[str, bytes]) -> bool:
        # Agents' uids are random hex, so they can be field names. The empty one lists the entry for its readers.
        document = {"session": session, "number": number, "body": body, "agents": ["", *orders], "orders": dict(orders)}
        return self._insert("journal", {"_id": _key(session, number), **document})

    @_translated
    def journal(self, session: str, after: int, limit: int, durable: int = 0) -> list[tuple[int, bytes]]:
        return [(found["number"], found["body"]) for found in self._entries(session, "", after, "body", limit, durable)]

    @_translated
    def orders(self, session: str, agent: str, after: int, durable: int = 0) -> list[tuple[int, bytes]]:
        entries = self._entries(session, agent, after, f"orders.{agent}", 0, durable)
        return [(found["number"], found["orders"][agent]) for found in entries]

    def _entries(self, session: str, agent: str, after: int, field: str, limit: int, durable: int) -> list[Document]:
        wanted = {"session": session, "agents": agent, "number": {"$gt": after}}
        return self._connection.read_durable(
            lambda: list(self._db.journal.find(wanted, ["number", field], sort=[("number", 1)], limit=limit)),
            lambda last: last["number"] <= durable,
        )

    @_translated
    def announce(self, session: str, notices: Mapping[str, bytes]) -> None:
        self._notices.announce(self._db, session, notices)

    def listen(self, session: str, agent: str, seconds: float) -> Iterator[bytes | None]:
        notices = self._listen(agent, seconds)
        try:
            while found := self._next_notice(notices):
                if found[0] is None:  # The read has just begun. From here on, dropping the database would break it.
                    self.verify()
                    self._verify_interval = seconds
                yield found[0]
        finally:
            self._verify_interval = _VERIFY_INTERVAL

    def _listen(self, agent: str, seconds: float) -> Iterator[bytes | None]:
        yield from self._notices.listen(self._db, agent, seconds)

    @_translated
    def _next_notice(self, notices: Iterator[bytes | None]) -> list[bytes | None]:
        return list(itertools.islice(notices, 1))

    @_translated
    def trim(self, session: str, through: int) -> None:
        self._db.journal.delete_many({"session": session, "agents": "", "number": {"$lte": through}})

    @_translated
    def size(self, session: str) -> int:
        steps: list[Document] = [
            {"$match": {"session": session}},
            {"$group": {"_id": None, "size": {"$sum": {"$bsonSize": "$$ROOT"}}}},
        ]
        with pymongo.timeout(_MAINTENANCE_TIMEOUT):
            return sum(found["size"] for table in (*TABLES, *LOGS) for found in self._db[table].aggregate(steps))

    @_translated
    def compact(self) -> None:
        """Only the managed server is Pilot's to maintain. Any other reuses the space."""
        if not self.address.managed:
            return
        with pymongo.timeout(_MAINTENANCE_TIMEOUT):
            for _ in range(2):  # Deleted data counts as free space only after a checkpoint, which `fsync` makes.
                self._db.client.admin.command("fsync")
            for table in self._list_collections():
                self._db.command("compact", table, freeSpaceTargetMB=1)

    def value_folder(self) -> Path | None:
        folder = self.address.certificate_folder
        return folder / VALUES / str(self.address.database) if folder and (folder / VALUES).is_dir() else None

    @_translated
    def request_value(self, session: str, file: Blob) -> None:
        requests, name = self._db.client[REQUESTS], _request_name(str(self.address.database), session, file)
        try:
            if requests.server.find_one() is None:
                return
        except OperationFailure:  # Only the managed MongoDB is sure to let its user read another database.
            return
        requests.requests.replace_one(name, name, upsert=True)
        deadline = time.monotonic() + 120 + file.size / 1e6
        while requests.requests.find_one(name) is not None:
            if time.monotonic() > deadline:
                raise ConnectionFailure(f"its host has not sent a value of {file.size:,} bytes")
            time.sleep(0.05)

    @_translated
    def announce_value_server(self) -> None:
        self._db.server.replace_one({"_id": 0}, {}, upsert=True)

    @_translated
    def value_requests(self) -> list[tuple[str, str, Blob]]:
        """For the value server, whose database is REQUESTS: the database, Session and file of each request."""
        names = [each["_id"] for each in self._db.requests.find()]
        return [(each["database"], each["session"], Blob(each["key"], each["size"])) for each in names]

    @_translated
    def answer_value_request(self, database: str, session: str, file: Blob) -> None:
        self._db.requests.delete_one(_request_name(database, session, file))

    def close(self) -> None:
        self._connection.close()

    def _insert(self, table: str, document: Document) -> bool:
        try:
            self._db[table].insert_one(document)
        except DuplicateKeyError as error:
            error.__traceback__ = None  # PyMongo's frames hold the error, and that cycle would keep a large document.
            # The first copy may be from a write that timed out, and PyMongo hides this write's own timeout.
            self._connection.await_durable()
            return False
        return True


def _key(session: str, *rest: object) -> str:
    return "\n".join((session, *map(str, rest)))  # no name has a line break


def _batch_keys(session: str, batches: Collection[tuple[str, int]]) -> Iterator[str]:
    return (f"{session}\n{writer}\n{number}" for writer, number in batches)


def _document(table: str, session: str, row: Row) -> Document:
    fields = zip(_FIELDS[table], (f"{session}\n{row[0]}", session, *row), strict=True)
    return {name: value for name, value in fields if value is not None}


def _filter(where: Where) -> Document:
    wanted: Document = {}
    if "session" in where and isinstance(where.get("uid"), str | list):
        uids = where["uid"] if isinstance(where["uid"], list) else [where["uid"]]
        wanted["_id"] = {"$in": [_key(where["session"], uid) for uid in uids]}
        where = {name: value for name, value in where.items() if name not in ("session", "uid")}
    elif isinstance(prefix := where.get("uid"), Prefix):
        first = _key(where["session"], prefix.text)
        wanted["_id"] = {"$gte": first, "$lt": first + "\x7f"}
        where = {name: value for name, value in where.items() if name not in ("session", "uid")}
    for name, value in where.items():
        if isinstance(value, Above):
            wanted[name] = {"$gt": value.value}
        elif isinstance(value, Contains):
            pattern = {"$regex": re.escape(value.text).replace("\0", r"\x00"), "$options": "i"}
            wanted["$or"] = [{each: pattern} for each in (name, *value.also)]
        else:
            wanted[name] = {"$in": value} if isinstance(value, list) else {"$eq": value}
    return wanted


def _request_name(database: str, session: str, file: Blob) -> Document:
    return {"_id": {"database": database, "session": session, "key": file.key, "size": file.size}}
