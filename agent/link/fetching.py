"""Fetches what a Run order names."""

import math
import threading
from collections import OrderedDict
from functools import lru_cache
from weakref import WeakValueDictionary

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


class TooLarge(Exception):
    """A fetch would read more from the store than it may."""


class Fetcher:
    def __init__(self, store: SessionStore, cache: BlobCache) -> None:
        self._store, self._cache = store, cache
        self._reading: WeakValueDictionary[Blob, threading.Lock] = WeakValueDictionary()

    def fetch(self, order: Run, most_bytes: float = math.inf) -> Fetched:
        """Raises DatabaseError if the store is away, and TooLarge rather than read more than `most_bytes` from it."""
        if order.work is None:
            return None

        def read(value: Value) -> bytes:
            nonlocal most_bytes
            if isinstance(value, bytes):
                return value
            if (data := self._cache.get(value)) is not None:
                return data
            if (most_bytes := most_bytes - value.size) < 0:
                raise TooLarge
            return self._read(value)

        try:
            work = decode_work(read(order.work))
            function = None if work.function is None else read(work.function)
            inputs = tuple(None if each is None else read(each) for each in order.inputs)
            if function is None:
                return Payload(work, None, inputs)
            snapshot, initializer = _blobs_of(function)
            return Payload(
                work,
                function,
                inputs,
                read(snapshot) if snapshot else None,
                read(initializer) if initializer else None,
            )
        except (DoesNotExist, ValueError) as error:
            return f"what it needs cannot be read from the store: {error}"

    def _read(self, blob: Blob) -> bytes:
        """Units that share a blob have it read once."""
        with self._reading.setdefault(blob, threading.Lock()):
            if (data := self._cache.get(blob)) is None:
                self._cache.put(blob, data := self._store.blobs.read(blob))
            return data


@lru_cache(maxsize=4)
def _blobs_of(function: bytes) -> tuple[Blob | None, Blob | None]:
    """The function's snapshot and its worker's initializer."""
    packed = read_packed(function)
    return packed.snapshot, packed.dedication.initializer if packed.dedication else None
