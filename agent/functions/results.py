"""Gives a worker its Session's value files: it reads large inputs and writes large results without its agent."""

import os
import time
from functools import cache
from pathlib import Path

import msgspec

from pilot.model.errors import DatabaseError
from pilot.model.manifest import files_of
from pilot.model.records import Blob
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.blobs import Blobs
from pilot.store.value_files import Draft, Location, ValueFiles
from pilot.values import large, pickling, worker_state


class WorkerFiles:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._files = ValueFiles(lambda: location, _blobs)
        self._pilot = os.environ.get("PILOT_ID", "")
        worker_state.fetch = self._fetch

    def pickled_result(self, value: object, unit: str, attempt: int) -> tuple[bytes, Blob | None]:
        """The pickle or its manifest, and the file that the agent must commit."""
        draft: Draft | None = None

        def append(data: memoryview) -> Blob:
            nonlocal draft
            draft = draft or self._files.result_draft(self._pilot, unit, attempt)
            return draft.append(data)

        stored = pickling.dumps_large(value, large.OneFileWriter(append))
        return stored, None if draft is None else files_of(stored)[0]

    def _fetch(self, file: Blob) -> memoryview:
        """An outage of the store must not fail the call, so this waits for as long as one lasts."""
        while True:
            try:
                return self._files.map(file)
            except DatabaseError as error:
                if error.lasting:
                    raise
                time.sleep(0.5)


class _Ticket(msgspec.Struct):
    """The part of an agent's ticket that leads to the store. The whole class would be slow to import."""

    address: Address
    session: str


@cache
def _blobs() -> Blobs:
    ticket = msgspec.msgpack.decode(Path(worker_state.ticket_path or "").read_bytes(), type=_Ticket)
    return Blobs(connect(ticket.address, create=False), ticket.session)
