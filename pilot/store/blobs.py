"""Values that are too large to be stored inside a record."""

import hashlib
from collections.abc import Iterable

from pilot.model.errors import DoesNotExist
from pilot.model.records import INLINE_BYTES, Blob, Value

from .backends.base import Backend

CHUNK = 4 << 20  # well below MongoDB's limit for a document


def content_blob(data: bytes) -> Blob:
    return Blob(hashlib.blake2b(data, digest_size=16).hexdigest(), len(data))


def inline_or_blob(data: bytes, pending: dict[Blob, bytes], key: str | None = None, limit: int = INLINE_BYTES) -> Value:
    """`data` itself if it is small. Otherwise its name, with the data added to `pending` for the caller to write.

    The name is the content's hash unless `key` is given; only a blob with a key of its own can be deleted safely.
    """
    if len(data) <= limit:
        return data
    blob = content_blob(data) if key is None else Blob(key, len(data))
    pending[blob] = data
    return blob


class Blobs:
    """One Session's blobs. A blob never changes, and is written before anything names it."""

    def __init__(self, backend: Backend, session: str, table: str = "blobs") -> None:
        self._backend, self._session, self._table = backend, session, table

    def write(self, blobs: dict[Blob, bytes], version: int = 0) -> None:
        rows, size = [], 0
        for blob, data in blobs.items():
            for index, uid in enumerate(_chunks(blob)):
                rows.append((uid, version, data[index * CHUNK : (index + 1) * CHUNK]))
                size += len(rows[-1][2])
                if size >= CHUNK:
                    self._backend.put(self._table, self._session, rows)
                    rows, size = [], 0
        self._backend.put(self._table, self._session, rows)

    def read(self, value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        parts = []
        for uid in _chunks(value):
            found = self._backend.find(self._table, {"session": self._session, "uid": uid}, ["body"])
            if not found:
                raise DoesNotExist(f"A value of {value.size} bytes is no longer in the Session {self._session!r}.")
            parts.append(found[0][0])
        return b"".join(parts)

    def delete(self, blobs: Iterable[Blob]) -> None:
        if uids := [uid for blob in blobs for uid in _chunks(blob)]:
            self._backend.delete(self._table, {"session": self._session, "uid": uids})


def _chunks(blob: Blob) -> list[str]:
    return [f"{blob.key}/{index}" for index in range(-(-blob.size // CHUNK))]
