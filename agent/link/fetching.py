"""Fetches what a Run order names."""

import threading
from collections import OrderedDict
from functools import lru_cache

from pilot.model.errors import DoesNotExist
from pilot.model.messages import Run
from pilot.model.records import Blob, Value
from pilot.model.work import decode_work
from pilot.store.session_store import SessionStore
from pilot.values.packed import read_packed

from ..core.execution import Fetched, Payload


class BlobCache:
    """The latest blobs that passed through this agent, so that a unit's children find its result here."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._size = max_bytes, 0
        self._values: OrderedDict[Blob, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, blob: Blob) -> bytes | None:
        with self._lock:
            if blob in self._values:
                self._values.move_to_end(blob)
            return self._values.get(blob)

    def put(self, blob: Blob, data: bytes) -> None:
        with self._lock:
            if blob not in self._values and blob.size <= self._max_bytes:
                self._values[blob] = data
                self._size += blob.size
                while self._size > self._max_bytes:
                    self._size -= self._values.popitem(last=False)[0].size


class Fetcher:
    def __init__(self, store: SessionStore, cache: BlobCache) -> None:
        self._store, self._cache = store, cache

    def fetch(self, order: Run) -> Fetched:
        """Raises DatabaseError if the store is away."""
        if order.work is None:
            return None
        try:
            work = decode_work(self._read(order.work))
            function = None if work.function is None else self._read(work.function)
            inputs = tuple(None if each is None else self._read(each) for each in order.inputs)
            snapshot = function and _snapshot_of(function)
            return Payload(work, function, inputs, self._read(snapshot) if snapshot else None)
        except (DoesNotExist, ValueError) as error:
            return f"what it needs cannot be read from the store: {error}"

    def _read(self, value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        if (data := self._cache.get(value)) is None:
            self._cache.put(value, data := self._store.blobs.read(value))
        return data


@lru_cache(maxsize=4)
def _snapshot_of(function: bytes) -> Blob | None:
    return read_packed(function).snapshot
