"""A value that `pilot.put` has stored."""

import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from pilot.client.connection.connection import Connection
from pilot.model.errors import BadParameter
from pilot.model.manifest import files_of
from pilot.model.records import INLINE_BYTES
from pilot.store.value_files import ValueFiles
from pilot.values import large, pickling
from pilot.values.paths import collecting_paths
from pilot.values.picklers import SCRIPT, CallPickler, References
from pilot.values.scope import collecting, scope

T = TypeVar("T", covariant=True)


class StoredValue(Generic[T]):
    """A value in a Session's store, as `put` returns it. It lasts as long as that Session.

    As an argument of a call it arrives as the value. In a closure or a result it stays a StoredValue.
    """

    __slots__ = ("_connect", "_pickle", "_references", "_session", "_units")

    def __init__(
        self,
        session: str,
        pickle: bytes,
        references: References,
        connect: Callable[[str], Connection],
        units: tuple[str, ...] = (),
    ) -> None:
        """Use `pilot.put`. `connect` finds the open Session with a uid."""
        self._session, self._pickle, self._references, self._connect = session, pickle, references, connect
        self._units = units  # the uids of the units in the value

    def __repr__(self) -> str:
        size = len(self._pickle) + sum(file.size for file in files_of(self._pickle))
        return f"<StoredValue of {size:,} bytes in {self._session!r}>"

    def result(self) -> T:
        """Return a copy of the value as it was when it was stored."""
        script = pickling.in_script(vars(sys.modules[SCRIPT]))
        with script, pickling.reading(lambda file: self._connect(self._session).read_file(file)):
            return cast(T, large.load(self._pickle))

    def __reduce__(self) -> tuple[Any, ...]:
        if not scope.active:
            raise BadParameter("What pilot.put() returns cannot be pickled. Pass it to a call, or use its result().")
        if scope.inputs is None:
            pickling.note_handles(self._units)
            return StoredValue, (self._session, self._pickle, self._references, self._connect, self._units)
        if (files := scope.files) is None:  # The call is for a worker of the first release.
            return next, (iter([self.result()]),)
        self._copy_to(files)
        return large.load, (self._pickle,)

    def __pilot_references__(self) -> References:
        return self._references

    def __pilot_fingerprint__(self, key_of: Callable[[str], str]) -> object:
        """A value with code of the user's in it counts by that code too. Any other's pickle names its content."""
        if self._references:
            return self.result()
        return (self._pickle, *map(key_of, self._units)) if self._units else self._pickle

    def _copy_to(self, files: ValueFiles) -> None:
        for file in files_of(self._pickle):
            if not files.has(file):
                self._connect(self._session).store.files.copy_to(files, file)


def store_value(value: Any, connection: Connection, connect: Callable[[str], Connection]) -> StoredValue[Any]:
    """Write the value to the Session's files, unless it is tiny."""
    writer = large.Writer(connection.store.files.save)
    pickler = CallPickler(writer, 5, writer.keeps_in_band)
    refusing = pickling.refusing(lambda error: BadParameter(f"The value cannot be stored: {error}. Pass plain data."))
    with refusing, pickling.pickling_units(None), collecting_paths() as paths, collecting("handles") as units:
        pickler.dump(value)
    if paths:  # No call would wait for the file's writer, and the cache would not notice a change to it.
        raise BadParameter(f"pilot.put() cannot store {paths[0]!r}. Pass the path to the call itself.")
    stored = writer.finish(INLINE_BYTES // 2)
    return StoredValue(connection.store.uid, stored, pickler.references, connect, tuple(units))
