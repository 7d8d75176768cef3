"""Passes NumPy arrays to joblib's calls as its own back end does: a large one once, and a memory map by its file."""

from __future__ import annotations

import contextlib
import copyreg
import mmap
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import pilot

_submitting = ContextVar("submitting", default=False)


class SharedArrays:
    """The large arrays of one call of a `Parallel`. The next call stores them afresh, as they may have changed."""

    def __init__(self, session: pilot.Session, max_nbytes: int | None, read_only: bool) -> None:
        self._session, self._max_nbytes, self._read_only = session, max_nbytes, read_only
        self._stored: dict[int, tuple[weakref.ref[Any], _Loaded]] = {}

    def replaced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A call with stand-ins for its arrays. Pilot finds those inside other objects itself, by their content."""
        return function, tuple(map(self._stand_in, args)), {name: self._stand_in(kwargs[name]) for name in kwargs}

    @contextlib.contextmanager
    def by_reference(self) -> Iterator[None]:
        """Within this block a `numpy.memmap` is pickled as its file, at any depth, so that writes reach the file."""
        if (numpy := sys.modules.get("numpy")) is not None and numpy.memmap not in copyreg.dispatch_table:
            copyreg.pickle(numpy.memmap, _reduce_memmap)
        token = _submitting.set(True)
        try:
            yield
        finally:
            _submitting.reset(token)

    def _stand_in(self, value: Any) -> Any:
        if (numpy := sys.modules.get("numpy")) is None or type(value) is not numpy.ndarray:
            return value
        if (place := _place_in_file(value)) is not None:
            return _Loaded(_mapped, *place)
        if self._max_nbytes is None or value.nbytes <= self._max_nbytes or value.dtype.hasobject:
            return value
        if (known := self._stored.get(id(value))) is None or known[0]() is not value:
            stand_in = _Loaded(_protected, pilot.put(value, self._session), self._read_only)
            known = self._stored[id(value)] = weakref.ref(value), stand_in
        return known[1]


class _Loaded:
    """Unpickles as the result of a function."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _protected(array: Any, read_only: bool) -> Any:
    """The calls of a batch share one array, so one that wrote to it would change the others' input."""
    if read_only:
        array.flags.writeable = False
    return array


def _reduce_memmap(array: Any) -> Any:
    place = _place_in_file(array) if _submitting.get() else None
    return array.__reduce__() if place is None else (_mapped, place)


def _place_in_file(array: Any) -> tuple[Any, ...] | None:
    """The arguments of `_mapped`, if the array is a view of a named file whose changes others can see."""
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    if getattr(whole, "filename", None) is None or whole.mode == "c" or not array.size:
        return None
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    mode = "r+" if array.flags.writeable else "r"
    return str(whole.filename), mode, whole.offset, whole.nbytes, (array.shape, array.dtype, start, array.strides)


def _mapped(path: str, mode: Any, offset: int, size: int, layout: tuple[Any, ...]) -> Any:
    import numpy  # It is optional, and a call that has a memory map needs it anyway.

    shape, dtype, start, strides = layout
    whole = numpy.memmap(path, numpy.uint8, mode, offset, (size,))
    array = numpy.ndarray.__new__(numpy.memmap, shape, dtype, whole, start, strides)
    array.__array_finalize__(whole)  # This gives it its `filename` and `mode`.
    return array
