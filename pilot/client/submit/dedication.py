"""Marks an Executor's calls, so that they run on workers which serve only that Executor."""

from collections.abc import Callable

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection.connection import Connection
from pilot.model.errors import IncorrectState
from pilot.model.records import Blob
from pilot.store.blobs import content_blob
from pilot.system.uids import new_uid
from pilot.values.packed import Dedication, read_packed
from pilot.values.picklers import SCRIPT

from .cache.call_digest import CallDigest
from .code.aliases import aliases_of
from .code.packer import PackedFunction
from .function_packing import packed_function


class DedicatedWorkers:
    """The initializer is packed with the first call, which is when the standard pool starts its processes."""

    def __init__(self, initializer: Callable[[], object] | None, max_calls: int | None) -> None:
        self._initializer, self._dedication = initializer, Dedication(new_uid(), None, max_calls)
        self.cache_arguments: tuple[object, ...] = ()
        """They stand for the initializer in the key of a call with `cache`."""
        self._blobs: dict[Blob, bytes] = {}
        self._last: tuple[Blob, Blob, dict[Blob, bytes]] | None = None  # a function, marked, and all its blobs

    def mark(self, function: PackedFunction) -> PackedFunction:
        """The same function, for these workers."""
        if self._last is None or self._last[0] != function.blob:
            _refuse_released(function)
            data = encode(replace(read_packed(function.blobs[function.blob]), dedication=self._dedication))
            others = {blob: each for blob, each in function.blobs.items() if blob != function.blob}
            self._last = function.blob, (blob := content_blob(data)), others | self._blobs | {blob: data}
        return function._replace(blob=self._last[1], blobs=self._last[2])

    def pack_initializer(self, connection: Connection, manager: str, cached: bool) -> None:
        """Call this before a function is packed, so that the function's snapshot has the initializer's modules."""
        if self._initializer is not None and self._dedication.initializer is None:
            _refuse_released(packed := packed_function(self._initializer, connection, manager, frozenset()))
            if aliases := aliases_of({name for module, name in packed.covers if module == SCRIPT}):
                needed = frozenset((SCRIPT, name) for name in aliases)
                packed = packed_function(self._initializer, connection, manager, needed)
            self._dedication, self._blobs = replace(self._dedication, initializer=packed.blob), packed.blobs
            # A digest is the same in every run, but slow for large arguments. The blob is this run's alone.
            digest = CallDigest(self._initializer, packed, str, ()).of((), {}) if cached else packed.blob.key
            self.cache_arguments = (digest,)


def _refuse_released(function: PackedFunction) -> None:
    if function.released:
        raise IncorrectState(
            "An initializer or max_tasks_per_child needs this version of Pilot, but the Session has a service or pilot "
            "of an earlier one. Nothing was submitted. Use a new Session."
        )
