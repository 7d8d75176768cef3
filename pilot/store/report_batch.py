"""An agent's batch of reports with the blobs that they name, as it is sent to the store or kept in the spool."""

from msgspec import Struct
from msgspec.msgpack import decode, encode

from pilot.model.messages import Report
from pilot.model.records import Blob

from .session_store import SessionStore


class ReportBatch(Struct, frozen=True):
    agent: str
    number: int
    reports: list[Report]
    blobs: list[tuple[Blob, bytes]]

    def send(self, store: SessionStore) -> None:
        """Write the batch to the inbox. The agent and a service may both do so: its number makes it count once."""
        store.blobs.write(dict(self.blobs))
        store.inbox.send(self.agent, self.number, self.reports)

    def encoded(self) -> bytes:
        return encode(self)

    @staticmethod
    def decoded(data: bytes) -> "ReportBatch":
        return decode(data, type=ReportBatch)
