"""Notices in capped collections, on which even a standalone MongoDB lets a reader block."""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pymongo
from pymongo import CursorType, WriteConcern
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from .mongo_connection import Document

# An insert rouses every reader of its collection inside the server, so the agents are spread over several.
_COLLECTIONS = 32
_CAPPED_BYTES = 1 << 20
_DOCUMENT_BYTES = 128 << 10
_EXISTS = 48  # NamespaceExists
_MARGIN = 15.0  # seconds for the server's answer, beyond the time that it was asked to wait


class MongoNotices:
    def __init__(self) -> None:
        self._made: set[str] = set()

    def announce(self, database: Database[Document], session: str, notices: Mapping[str, bytes]) -> None:
        groups: defaultdict[str, list[dict[str, bytes]]] = defaultdict(lambda: [{}])
        for agent, notice in notices.items():
            parts = groups[_name(agent)]
            if sum(map(len, parts[-1].values())) > _DOCUMENT_BYTES:
                parts.append({})
            parts[-1][agent] = notice
        for name, parts in groups.items():
            documents = [{"session": session, "agents": list(part), "notices": part} for part in parts]
            self._collection(database, name).insert_many(documents)

    def listen(self, database: Database[Document], agent: str, seconds: float) -> Iterator[bytes | None]:
        self._made.discard(name := _name(agent))
        collection = self._collection(database, name)
        collection.insert_one({"agents": [agent], "notices": {}})  # A cursor on an empty collection would end at once.
        cursor = collection.find({"agents": agent}, [f"notices.{agent}"], cursor_type=CursorType.TAILABLE_AWAIT)
        with cursor.max_await_time_ms(int(1000 * seconds)):
            document = next(cursor, None)
            yield None
            while document is not None or cursor.alive:
                if document is not None and agent in document["notices"]:
                    yield document["notices"][agent]
                elif document is None:
                    yield b""
                with pymongo.timeout(seconds + _MARGIN):
                    document = next(cursor, None)

    def forget(self, database: Database[Document], session: str) -> None:
        """Delete a Session's notices, since they hold copies of its orders."""
        with contextlib.suppress(OperationFailure):  # Before version 5.0, a capped collection can only be overwritten.
            for name in database.list_collection_names(filter={"name": {"$regex": r"^notices\d+$"}}):
                database[name].delete_many({"session": session})

    def _collection(self, database: Database[Document], name: str) -> Collection[Document]:
        # A notice only repeats what is on disk in the journal, so it needs no flush of its own.
        database = database.with_options(write_concern=WriteConcern(w=1, j=False), read_concern=ReadConcern())
        if name not in self._made:
            try:
                database.create_collection(name, capped=True, size=_CAPPED_BYTES, check_exists=False)
            except OperationFailure as error:
                if error.code != _EXISTS:
                    raise
            self._made.add(name)
        return database[name]


def _name(agent: str) -> str:
    return f"notices{zlib.crc32(agent.encode()) % _COLLECTIONS}"
