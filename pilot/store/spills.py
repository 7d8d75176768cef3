"""An inbox batch or journal entry that is too large for one document is "spilled" into a blob."""

from msgspec.msgpack import Decoder, encode

from pilot.model.records import Blob

from .blobs import CHUNK, Blobs

_blob = Decoder(Blob).decode
_SPILLED = b"\xc1"  # the one byte that MessagePack never uses


def spill(blobs: Blobs, key: str, body: bytes, limit: int = CHUNK, version: int = 0) -> bytes:
    """`body` if it is small. Otherwise write it as a blob and return a reference, so the document stays one write."""
    if len(body) <= limit:
        return body
    blob = Blob(key, len(body))
    blobs.write({blob: body}, version)
    return _SPILLED + encode(blob)


def spilled_blobs(body: bytes) -> list[Blob]:
    return [_blob(body[1:])] if body[:1] == _SPILLED else []


def unspill(blobs: Blobs, body: bytes) -> bytes:
    return blobs.read(_blob(body[1:])) if body[:1] == _SPILLED else body
