"""Values that are too large to be stored inside a record."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

from pilot.model.errors import DoesNotExist
from pilot.model.records import INLINE_BYTES, Blob, Value

from .backends.base import Backend, Prefix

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

    def write_chunks(self, blob: Blob, read: Callable[[int], bytes]) -> None:
        """Write a blob that is too large to hold in memory, unless it is there. `read` gives the chunk at an offset."""
        if not self.has(blob):
            for index, uid in enumerate(_chunks(blob)):
                self._backend.insert(self._table, self._session, (uid, 0, read(index * CHUNK)))

    def has(self, blob: Blob) -> bool:
        """Chunks are written in order, so the last one shows that the blob is whole."""
        return bool(self._backend.find(self._table, {"session": self._session, "uid": _chunks(blob)[-1]}, ["uid"]))

    def read(self, value: Value) -> bytes:
        return value if isinstance(value, bytes) else b"".join(self.chunks(value))

    def chunks(self, blob: Blob, on_request: bool = False) -> Iterator[bytes]:
        """With `on_request`, the blob is a value file, which the store's host may first have to copy here."""
        for uid in _chunks(blob):
            where = {"session": self._session, "uid": uid}
            if not (found := self._backend.find(self._table, where, ["body"])) and on_request:
                self._backend.request_value(self._session, blob)
                found = self._backend.find(self._table, where, ["body"])
            if not found:
                raise DoesNotExist(
                    f"A value of {blob.size} bytes ({blob.key}) is no longer in the Session {self._session!r}."
                )
            yield found[0][0]

    def keys_within(self, group: str) -> set[str]:
        """The keys of the blobs, whole or not, whose keys are `group`, a slash and a name."""
        return {uid.rpartition("/")[0] for uid in self._uids_within(group)}

    def delete_within(self, key: str) -> None:
        """Delete a blob whose size is not known."""
        if uids := self._uids_within(key):
            self._backend.delete(self._table, {"session": self._session, "uid": uids})

    def _uids_within(self, key: str) -> list[str]:
        where = {"session": self._session, "uid": Prefix(f"{key}/")}
        return [uid for (uid,) in self._backend.find(self._table, where, ["uid"])]

    def delete(self, blobs: Iterable[Blob]) -> None:
        if uids := [uid for blob in blobs for uid in _chunks(blob)]:
            self._backend.delete(self._table, {"session": self._session, "uid": uids})


def _chunks(blob: Blob) -> list[str]:
    return [f"{blob.key}/{index}" for index in range(-(-blob.size // CHUNK))]
