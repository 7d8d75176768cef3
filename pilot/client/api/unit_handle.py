"""A live view of a unit, which stays readable after its Session ends."""

import os
import time
from collections.abc import Callable, Generator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from pilot.client.connection import stalls
from pilot.client.describe.directives import UnitFile
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit.drafts import chosen_fields
from pilot.client.views import output
from pilot.client.views.notebook import unit_html
from pilot.model import messages
from pilot.model.errors import BadParameter, IncorrectState, UnitFailed
from pilot.model.reasons import label, why_waiting
from pilot.model.records import Blob, Outcome, Unit, Value
from pilot.model.states import FINAL, State
from pilot.model.work import TAIL_BYTES, Settings, Work, decode_work, settings_of

from . import calls
from .base_handle import Handle
from .details import AttemptEntry, Location, Usage, moment

if TYPE_CHECKING:
    from pilot.client.describe.descriptions import ComputeUnitDescription


_NO_OUTCOME = Outcome()


class ComputeUnit(Handle[Unit]):
    __slots__ = ()

    def __repr__(self) -> str:
        code = f"exit code {self.exit_code}" if self.exit_code else None
        facts = [self.uid, self.name and repr(self.name), self.state, code]
        return f"<ComputeUnit {' '.join(str(fact) for fact in facts if fact)}>"

    def _repr_html_(self) -> str:
        # Working out why a unit waits reads the store, which a detached Session no longer does.
        return unit_html(self._record, self.reason if self.state in FINAL or not self._connection.closed else None)

    def __await__(self) -> Generator[Any, None, Any]:
        return calls.awaited(self).__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        return calls.reduce_unit(self)

    @property
    def name(self) -> str | None:
        return self._record.name

    @property
    def description(self) -> "ComputeUnitDescription":
        from pilot.client.describe.descriptions import ComputeUnitDescription

        work = self._work()
        return ComputeUnitDescription.restored(chosen_fields(self._record, work) | calls.call_fields(self, work))

    @property
    def reason(self) -> str | None:
        """Why it waits, failed or was cancelled."""
        record, connection = self._record, self._connection
        if record.state in FINAL:
            return record.reason
        pilots = {pilot.uid: pilot for pilot in connection.mirror.pilot_records()}
        return why_waiting(record, connection.mirror.managers[record.manager], pilots, connection.lookup, time.time())

    @property
    def log(self) -> list[str]:
        tries = [f"on {each.pilot}: {each.reason or 'it succeeded'}" for each in self._record.attempts]
        reason = self.reason
        return tries + ([reason] if reason and not (tries and tries[-1].endswith(reason)) else [])

    @property
    def pilot_id(self) -> str | None:
        return self._record.pilot

    @property
    def start_time(self) -> datetime | None:
        """Of its latest try."""
        return moment(self._record.start_time)

    @property
    def exit_code(self) -> int | None:
        return self._outcome.exit_code

    @property
    def cached(self) -> bool:
        return self._record.cached

    @property
    def usage(self) -> Usage | None:
        outcome = self._record.outcome
        return None if outcome is None else Usage(cpu_time=outcome.cpu_time, peak_memory=outcome.peak_memory)

    @property
    def attempts(self) -> list[AttemptEntry]:
        """Its tries, the running one included."""
        record = self._record
        found: list[Any] = [astuple(each) for each in record.attempts]
        if (running := record.assignment) is not None and running.started is not None:
            found.append((record.pilot, running.started, None, running.places, None, None))
        return [
            AttemptEntry(
                pilot_id=pilot,
                start_time=moment(started),
                stop_time=moment(stopped),
                exit_code=code,
                reason=reason,
                locations=[Location.of(place, self._connection.mirror.pilots[pilot]._record) for place in places],
            )
            for pilot, started, stopped, places, code, reason in found
        ]

    @property
    def execution_locations(self) -> list[Location]:
        """The `node`, `cores` and `gpus` of its latest try, one entry a node."""
        return next((list(each.locations) for each in reversed(self.attempts)), [])

    @property
    def sandbox(self) -> str | None:
        """Its folder on its pilot's host, which exists only if something was written there."""
        return output.sandbox(self._record, lambda uid: self._connection.mirror.pilots[uid]._record)

    @property
    def working_directory(self) -> str | None:
        return output.working_directory(self._record, self._work(), self.sandbox)

    @property
    def stdout(self) -> str:
        """The last 64 KiB, marked if cut. While it runs, what can be read of the file from here."""
        return self._tail("stdout")

    @property
    def stderr(self) -> str:
        return self._tail("stderr")

    def output(self, stream: str = "stdout") -> bytes:
        """All of "stdout" or "stderr", byte for byte, once it has ended. A long one is read from its file."""
        outcome = self._outcome
        if getattr(outcome, f"{_checked(stream)}_size") <= TAIL_BYTES:
            return self._read(getattr(outcome, stream))
        from .staging import read_output

        return read_output(self, stream)

    def output_path(self, stream: str = "stdout") -> str | None:
        """The file, on its pilot's host, that holds all of "stdout" or "stderr"."""
        return output.output_path(self._record, self._work(), self.sandbox, _checked(stream))

    def file(self, name: str | os.PathLike[str]) -> UnitFile:
        """One of its files, as a source for another unit's `input_staging`. That unit then depends on this one."""
        from .staging import unit_file

        return unit_file(self, name)

    def cancel(self) -> None:
        """Ask for it to be cancelled. One that runs is Canceled once its processes have ended."""
        self._connection.request(messages.CancelUnits(self._record.manager, [self.uid]))

    def result(self, timeout: Any = None) -> Any:
        """Wait for a function's value or a command's whole stdout. Raises what the function raised, or UnitFailed."""
        if self._record.state not in FINAL and self.wait(timeout=timeout) not in FINAL:
            raise TimeoutError(f"{label(self._record)} is still {self.state} after {timeout_seconds(timeout):g} s.")
        record, outcome = self._record, self._outcome
        if record.state is not State.DONE:
            if outcome.error is not None and record.state is State.FAILED:
                calls.raise_error(self, self._read(outcome.error))
            raise UnitFailed(f"{label(record)} is {record.state}: {record.reason}", record.uid)
        if outcome.dropped:
            raise IncorrectState(f"The result of {label(record)} was dropped, as keep_result=False asks.")
        if outcome.result is not None:
            return calls.load_result(self, self._read(outcome.result))
        return self.output().decode(errors="replace")

    def as_dict(self) -> dict[str, Any]:
        return self._summary("pilot_id", "exit_code", "cached", "attempts", "execution_locations", "usage")

    @property
    def _outcome(self) -> Outcome:
        return self._record.outcome or _NO_OUTCOME

    def _read(self, value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        if self._hooks is not None and value in self._hooks.values:
            return self._hooks.values[value]
        if not self._record.entry:
            self._connection.settle()
        return self._connection.store.blobs.read(value)

    def _work(self) -> Work:
        return decode_work(self._read(self._record.work))

    def _settings(self) -> Settings:
        return settings_of(self._work().settings)

    def _tail(self, stream: str) -> str:
        return output.tail(self._record, stream, self._read, self.output_path)

    def _rescue(self) -> None:
        """Fetch what this handle names, before the Session is deleted."""
        outcome = self._outcome
        named = [
            self._record.work,
            self._work().function,
            outcome.result,
            outcome.error,
            outcome.stdout,
            outcome.stderr,
        ]
        for blob in [value for value in named if isinstance(value, Blob)]:
            self._own_hooks().values[blob] = self._read(blob)

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        return lambda units: stalls.stalled_units(self._connection, units)


def _checked(stream: str) -> str:
    if stream not in ("stdout", "stderr"):
        raise BadParameter(f"stream must be 'stdout' or 'stderr', not {stream!r}.")
    return stream
