"""An agent's batch of reports with the values that they name, as it is sent to the store or kept in the spool."""

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from pilot.model.errors import DatabaseError, DoesNotExist, StoreLost
from pilot.model.messages import Cause, Ended, Report
from pilot.model.records import Blob

from .session_store import SessionStore
from .value_files import Location, ValueFiles


class ReportBatch(Struct, frozen=True):
    agent: str
    number: int
    reports: list[Report]
    blobs: list[tuple[Blob, bytes]]
    pilot: str = ""
    drafts: Location | None = None  # where the agent's workers write large results
    supervisor: str = ""  # the agent's

    @property
    def needs_upload(self) -> bool:
        """Whether it names large results that other hosts may not see until it has been sent."""
        return self.drafts is not None and self.drafts.is_cache and bool(self._result_files())

    def can_be_sent_whole(self, store: SessionStore) -> bool:
        """If not, `send` would report a success as a result that is lost."""
        return not self.needs_upload or all(map(self._files(store).can_commit, self._result_files()))

    def send(self, store: SessionStore) -> None:
        """Write the batch to the inbox. The agent and a service may both do so: its number makes it count once."""
        store.blobs.write(dict(self.blobs))
        files = self._files(store)
        for position, report in enumerate(self.reports):
            if type(report) is Ended and (report.cause or report.outcome.result_file) and report.reused is None:
                self.reports[position] = self._settled(report, files)
        store.inbox.send(self.agent, self.number, self.reports)

    def sync_drafts(self, store: SessionStore) -> None:
        """Put the large results on the agent's disk, as they must be before the spool names them."""
        for file in self._result_files():
            self._files(store).sync_draft(file)

    def _result_files(self) -> list[Blob]:
        ran = (each for each in self.reports if type(each) is Ended and each.reused is None)
        return [file for each in ran if each.cause is Cause.SUCCEEDED and (file := each.outcome.result_file)]

    def _files(self, store: SessionStore) -> ValueFiles:
        """A service that reads the spool may keep its own files elsewhere than the agent did."""
        if (drafts := self.drafts) is None or drafts == store.files.location:
            return store.files
        return ValueFiles(lambda: drafts, lambda: store.blobs)

    def _settled(self, report: Ended, files: ValueFiles) -> Ended:
        """Commit the result of a success, and discard what any other try has written."""
        if report.cause is Cause.SUCCEEDED:
            assert report.outcome.result_file is not None
            try:
                files.commit(report.outcome.result_file)
                return report
            except DoesNotExist as error:
                report = replace(report, cause=Cause.INTERRUPTED, reason=f"its result was lost: {error}")
            except DatabaseError as error:
                if isinstance(error, StoreLost) or not error.lasting:
                    raise
                report = replace(report, cause=Cause.FAILED, reason=f"its result cannot be stored: {error}")
        if self.drafts is not None:
            files.discard_try(self.pilot, report.uid, report.attempt)
        if report.outcome.result_file is None:
            return report
        return replace(report, outcome=replace(report.outcome, result=None, result_file=None))

    def encoded(self) -> bytes:
        return encode(self)

    @staticmethod
    def decoded(data: bytes) -> "ReportBatch":
        return decode(data, type=ReportBatch)
