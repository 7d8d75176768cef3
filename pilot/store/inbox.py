"""The inbox: batches of requests and reports that clients and agents send to the service."""

import logging
from collections.abc import Collection, Sequence

from msgspec import DecodeError
from msgspec.msgpack import Decoder, encode

from pilot.model.errors import DoesNotExist
from pilot.model.messages import Batch, Report, Request
from pilot.model.records import Blob

from .backends.base import Backend
from .blobs import Blobs
from .spills import spill, spilled_blobs, unspill

log = logging.getLogger("pilot")
_messages = Decoder(list[Request | Report] | str).decode


class Inbox:
    def __init__(self, backend: Backend, session: str) -> None:
        self._backend, self._session = backend, session
        self._blobs = Blobs(backend, session)
        self._spills: dict[tuple[str, int], list[Blob]] = {}

    def send(self, writer: str, number: int, messages: Sequence[Request | Report]) -> None:
        """A writer numbers its batches from 1 without gaps, and repeats this call unchanged until it returns."""
        try:
            encoded = encode(messages)
        except (UnicodeError, OverflowError, TypeError) as error:
            # Retrying would block all later batches. Send the error instead, so that the service refuses the batch.
            log.exception("Batch %s of %s cannot be encoded", number, writer)
            encoded = encode(f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode())
        body = spill(self._blobs, f"inbox.{writer}.{number}", encoded)
        self._backend.send(self._session, writer, number, body)

    def read(self, known: Collection[tuple[str, int]] = ()) -> list[Batch]:
        """The batches that are not `known`, each writer's in order."""
        batches = []
        for writer, number, body in sorted(self._backend.inbox(self._session, known)):
            try:
                if spills := spilled_blobs(body):
                    self._spills[writer, number] = spills
                messages = _messages(unspill(self._blobs, body))
            except (DecodeError, DoesNotExist, TypeError, UnicodeError, RecursionError):
                messages = None
            batches.append(
                Batch(writer, number, None, messages) if isinstance(messages, str) else Batch(writer, number, messages)
            )
        return batches

    def discard(self, batches: Collection[tuple[str, int]]) -> None:
        """Delete batches that the journal has answered."""
        self._blobs.delete(blob for batch in batches for blob in self._spills.get(batch, ()))
        self._backend.discard(self._session, batches)
        for batch in batches:
            self._spills.pop(batch, None)
