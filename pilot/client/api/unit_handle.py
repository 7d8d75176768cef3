"""A live view of a unit, which stays readable after its Session ends."""

import contextlib
import os
import time
from collections.abc import Callable, Generator
from datetime import datetime
from typing import Any, Generic, NoReturn, cast

from msgspec.structs import astuple
from typing_extensions import TypeVar

from pilot.client.connection import stalls
from pilot.client.connection.connection import connection_of
from pilot.client.connection.mirror import record_of
from pilot.client.describe import lazy
from pilot.client.describe.directives import UnitFile
from pilot.client.describe.hints import Duration
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit.cache.reads import note_read
from pilot.client.submit.drafts import chosen_fields
from pilot.client.views import output
from pilot.client.views.notebook import unit_html
from pilot.model import messages
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, UnitFailed
from pilot.model.manifest import files_of
from pilot.model.reasons import label, why_waiting
from pilot.model.records import Blob, Outcome, Pilot, Unit, Value
from pilot.model.states import FINAL, State
from pilot.model.work import TAIL_BYTES, Settings, Work, decode_work, settings_of
from pilot.staging.local import STREAMS
from pilot.staging.wildcards import outlasts_scratch
from pilot.values.packed import read_packed

from . import calls, futures, staging
from .base_handle import Handle
from .details import AttemptEntry, Location, Logentry, Usage, moment
from .echo import echo_of

T = TypeVar("T", default=Any, covariant=True)
_NO_OUTCOME = Outcome()
_MEMORY_FIELDS = ("memory", "memory_limit", "out_of_memory")


class ComputeUnit(Handle[Unit], Generic[T]):
    """A live view of one unit. `T` is the type of its result, which `result()` and `await` give.

    `UnitManager.submit_units` and `Task.distribute` return these. One stays readable after its Session has ended.
    As an argument of a task it stands for its result, and makes that call wait for it.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        code = f"exit code {self.exit_code}" if self.exit_code else None
        facts = [self.uid, self.name and repr(self.name), self.state, code]
        return f"<ComputeUnit {' '.join(str(fact) for fact in facts if fact)}>"

    def _repr_html_(self) -> str:
        # Working out why a unit waits reads the store, which a detached Session no longer does.
        return unit_html(self._record, self.reason if self.state in FINAL or not self._connection.closed else None)

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for its result without blocking the event loop. Cancelling the wait does not cancel the unit."""
        return self._awaited().__await__()

    @property
    def name(self) -> str | None:
        """The `name` of its description. A task's units are named after the function."""
        return self._record.name

    @property
    def description(self) -> "lazy.ComputeUnitDescription":
        """A new copy of its description. For a function unit, this unpickles the function and its arguments."""
        work = self._work()
        call = calls.call_fields(self._connection, work, self._read, self._read_file)
        return lazy.ComputeUnitDescription.restored(chosen_fields(self._record, work) | call)

    @property
    def reason(self) -> str | None:
        """Why it waits, failed or was cancelled, in words. None if there is nothing to explain."""
        record, connection = self._record, self._connection
        if record.state in FINAL:
            return record.reason
        pilots = {pilot.uid: pilot for pilot in connection.mirror.pilot_records()}
        return why_waiting(record, connection.mirror.managers[record.manager], pilots, connection.lookup, time.time())

    @property
    def log(self) -> list[Logentry]:
        """One line for each try that has ended, followed by its present `reason`."""
        tries = [
            Logentry(f"on {each.pilot}: {each.reason or 'it succeeded'}", moment(each.stopped))
            for each in self._record.attempts
        ]
        reason = self.reason
        is_new = reason and not (tries and tries[-1].endswith(reason))
        return [*tries, Logentry(str(reason), self.stop_time)] if is_new else tries

    @property
    def pilot_id(self) -> str | None:
        """The uid of the pilot that it is bound to or ran on, or None."""
        return self._record.pilot

    @property
    def start_time(self) -> datetime | None:
        """When its latest try started, in UTC. None if it has not started."""
        return moment(self._record.start_time)

    @property
    def exit_code(self) -> int | None:
        """The exit code of its process. None until it has ended, or if it has none."""
        return self._outcome.exit_code

    @property
    def cached(self) -> bool:
        """Whether its outcome was taken from an earlier unit with the same cache key, so that it did not run."""
        return self._record.cached

    @property
    def usage(self) -> Usage | None:
        """The `cpu_time` and `peak_memory` that it used. None until it has an outcome."""
        outcome = self._record.outcome
        return None if outcome is None else Usage(cpu_time=outcome.cpu_time, peak_memory=outcome.peak_memory)

    @property
    def attempts(self) -> list[AttemptEntry]:
        """Its tries, oldest first, including one that is running."""
        record = self._record
        found: list[Any] = [astuple(each) for each in record.attempts]
        if (running := record.assignment) is not None and running.started is not None:
            booked = record.needs.memory, record.needs.memory_limit, False
            found.append((record.pilot, running.started, None, running.places, None, None, *booked))
        return [
            AttemptEntry(
                pilot_id=pilot,
                start_time=moment(started),
                stop_time=moment(stopped),
                exit_code=code,
                reason=reason,
                locations=[Location.of(place, self._pilot(pilot)) for place in places],
                **{name: value for name, value in zip(_MEMORY_FIELDS, memory, strict=True) if value},
            )
            for pilot, started, stopped, places, code, reason, *memory in found
        ]

    @property
    def execution_locations(self) -> list[Location]:
        """The `node`, `cores` and `gpus` of its latest try, one entry a node."""
        return next((list(each.locations) for each in reversed(self.attempts)), [])

    @property
    def execution_details(self) -> dict[str, Any]:
        """The same as `as_dict()`."""
        return self.as_dict()

    @property
    def sandbox(self) -> str | None:
        """Its folder on its pilot's host, which exists only if something was written there."""
        return output.sandbox(self._record, self._pilot)

    @property
    def working_directory(self) -> str | None:
        """The folder that it runs in: its `cwd`, its sandbox, or for most functions the submitter's folder."""
        return output.working_directory(self._record, self._work(), self.sandbox)

    @property
    def stdout(self) -> str:
        """The last 64 KiB of its standard output, with a mark if more was cut. `output()` gives all of it.

        While the unit runs, this is read from its file, provided that this host can see that file.
        """
        return self._tail("stdout")

    @property
    def stderr(self) -> str:
        """The last 64 KiB of its standard error, in the same way as `stdout`."""
        return self._tail("stderr")

    def output(self, stream: str = "stdout") -> bytes:
        """Return all of "stdout" or "stderr", byte for byte, once the unit has ended.

        Output above 64 KiB is read from its file on the pilot's host. Raises DoesNotExist if that is gone or changed.
        """
        outcome = self._outcome
        size, tail = getattr(outcome, f"{_checked(stream)}_size"), self._read(getattr(outcome, stream))
        if size <= TAIL_BYTES:
            return tail
        whole = staging.read_output(self._connection, self._record, stream, path := self.output_path(stream))[:size]
        if len(whole) < size or not whole.endswith(tail):
            raise DoesNotExist(
                f"{path} has been overwritten since {self.uid} ended. `{stream}` has the end of that unit's output. "
                "Give each unit a file of its own."
            )
        return whole

    def output_path(self, stream: str = "stdout") -> str | None:
        """Return the file, on its pilot's host, that holds all of "stdout" or "stderr". None while that is unknown."""
        return output.output_path(self._record, self._work(), self.sandbox, _checked(stream))

    def echo(self) -> None:
        """Print its output in this process, as `echo=True` does for all units: what there is, and then what comes."""
        self._connection.require_open()
        echo_of(self._connection).follow_submitted(self)

    def file(self, name: str | os.PathLike[str]) -> UnitFile:
        """Name one of its files as a source for another unit's `input_staging`. That unit then depends on this one.

        `name` is relative to this unit's working directory.
        """
        if not isinstance(name, str | os.PathLike) or not (path := os.fsdecode(name)) or "\0" in path:
            raise BadParameter(f"unit.file() takes the path of one of the unit's files, not {name!r:.80}.")
        if (settings := self._settings()).scratch and not outlasts_scratch(path, settings):
            raise BadParameter(
                f"{path!r} is removed with the scratch folder of {self.uid}. Name it in that unit's output_staging."
            )
        # Use the full path if the unit is known to work outside its sandbox.
        pilots = self._connection.mirror.pilot_records()
        certain = self._settings().cwd is not None or all(pilot.spec.local for pilot in pilots)
        sandbox, folder = self.sandbox, self.working_directory  # The sandbox may be assigned between two reads.
        if certain and path not in STREAMS and folder is not None and folder not in (sandbox, self.sandbox):
            path = os.path.join(folder, path)
        return UnitFile(self.uid, path)

    def cancel(self) -> None:
        """Ask for it to be cancelled, and do not wait. One that runs is Canceled once its processes have ended."""
        self._connection.request(messages.CancelUnits(self._record.manager, [self.uid]))

    def result(self, timeout: Duration | None = None) -> T:
        """Wait for the unit, and return a function's value or a command's whole stdout.

        Raises what the function raised, or UnitFailed if the unit failed otherwise or was cancelled. Raises
        TimeoutError after `timeout` (seconds, or text such as "5m"), or without one Stalled if it can never run.
        """
        if self._record.state not in FINAL and self.wait(timeout=timeout) not in FINAL:
            raise TimeoutError(f"{label(self._record)} is still {self.state} after {timeout_seconds(timeout):g} s.")
        record, outcome = self._record, self._outcome
        if (mirror := self._connection.mirror).observer is not None and not self._connection.closed:
            mirror.flush_observer(record.entry)
        if record.state is not State.DONE:
            if outcome.error is not None and record.state is State.FAILED:
                calls.raise_error(record, self._read(outcome.error), lambda: self.stderr)
            raise UnitFailed(f"{label(record)} is {record.state}: {record.reason}", record.uid)
        if outcome.dropped:
            raise IncorrectState(f"The result of {label(record)} was dropped, as keep_result=False asks.")
        if outcome.result is not None:
            return calls.load_result(record, self._read(outcome.result), self._read_file)  # type: ignore[no-any-return]
        return cast(T, self.output().decode(errors="replace"))

    def as_dict(self) -> dict[str, Any]:
        """Return its uid, name, state, reason, times, sandbox, pilot, exit code, tries and usage as a dict."""
        return self._summary("pilot_id", "exit_code", "cached", "attempts", "execution_locations", "usage")

    @property
    def _condition(self) -> NoReturn:
        """`concurrent.futures.as_completed` and `wait` ask a future for this first."""
        raise AttributeError(
            "A unit is not a concurrent.futures.Future. Use manager.as_completed(units) or manager.wait_units(units), "
            "with the manager that pilot.start() returns. Or submit through pilot.Executor, which gives futures."
        )

    @property
    def _outcome(self) -> Outcome:
        self._note_read()
        return self._record.outcome or _NO_OUTCOME

    def _note_read(self) -> None:
        if self._connection.inside_unit:
            note_read(self._connection, self.uid)

    def _read(self, value: Value) -> bytes:
        if isinstance(value, bytes):
            return value
        if self._hooks is not None and value in self._hooks.blobs:
            return bytes(self._hooks.blobs[value])
        return self._connection.read(self._record, value)

    def _read_file(self, file: Blob) -> memoryview:
        if self._hooks is not None and file in self._hooks.blobs:
            return memoryview(bytearray(self._hooks.blobs[file]))
        return self._connection.read_file(file)

    def _pilot(self, uid: str) -> Pilot:
        return record_of(self._connection.mirror.pilots[uid])

    async def _awaited(self) -> T:
        import asyncio  # It is slow to import, and most scripts never need it.

        await asyncio.wrap_future(futures.when_final(self))
        return self.result()

    def _work(self) -> Work:
        return decode_work(self._read(self._record.work))

    def _settings(self) -> Settings:
        return settings_of(self._work().settings)

    def _tail(self, stream: str) -> str:
        self._note_read()
        return output.tail(self._record, stream, self._read, self.output_path)

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        return lambda units: stalls.stalled_units(self._connection, units)


def keep_readable(unit: ComputeUnit, kept: dict[Blob, bytes | memoryview]) -> None:
    """Give a handle the values that its unit names, before the Session is deleted. Handles share those in `kept`.

    A value file is only mapped, so it takes no memory, and its disk is freed with the last handle.
    """
    outcome, work = unit._outcome, unit._work()
    values = record_of(unit).work, work.function, outcome.result, outcome.error, outcome.stdout, outcome.stderr
    files = [*files_of(work.call), *files_of(_kept(outcome.result or b"", unit._read, kept))]
    if work.function is not None:
        files += files_of(read_packed(_kept(work.function, unit._read, kept)).pickle)
    connection = connection_of(unit)
    for value in values:
        if isinstance(value, Blob):
            connection.mirror.hooks(unit).blobs[value] = _kept(value, unit._read, kept)
    for file in files:
        with contextlib.suppress(DoesNotExist):  # A file that is lost must not keep the rest from being deleted.
            connection.mirror.hooks(unit).blobs[file] = _kept(file, connection.read_file, kept)


def _kept(value: Value, read: Callable[[Blob], Any], kept: dict[Blob, bytes | memoryview]) -> bytes | memoryview:
    if isinstance(value, bytes):
        return value
    if value not in kept:
        kept[value] = read(value)
    return kept[value]


def _checked(stream: str) -> str:
    if stream not in ("stdout", "stderr"):
        raise BadParameter(f"stream must be 'stdout' or 'stderr', not {stream!r}.")
    return stream
