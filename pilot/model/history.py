"""A record's past states, packed into bytes because a million waiting units each carry one."""

import struct
from collections.abc import Iterator
from functools import lru_cache

from .states import FINAL, State

# A state is stored as its index here, so a new one goes last.
_STORED = (
    *(State.PENDING_LAUNCH, State.LAUNCHING, State.PENDING_ACTIVE, State.ACTIVE, State.SCHEDULING, State.UNSCHEDULED),
    *(State.PENDING_INPUT_STAGING, State.STAGING_INPUT, State.PENDING_EXECUTION, State.ALLOCATING, State.EXECUTING),
    *(State.PENDING_OUTPUT_STAGING, State.STAGING_OUTPUT, State.DONE, State.FAILED, State.CANCELED),
)
_CODE = {state: code for code, state in enumerate(_STORED)}
_STEP = struct.Struct("<BdQ")  # state, time, journal entry
_MAX_BYTES = 2000 * _STEP.size


def extended(history: bytes, state: State, time: float, entry: int) -> bytes:
    """`history` with one more step. A very long history keeps its first and latest steps."""
    if len(history) >= _MAX_BYTES:
        history = history[: _STEP.size] + history[2 * _STEP.size :]
    return history + _STEP.pack(_CODE[state], time, entry)


def steps(history: bytes, after_entry: int = -1) -> Iterator[tuple[State, float, int]]:
    """Yield the (state, time, journal entry) steps that were made after the entry `after_entry`.

    The times come from several clocks, and are adjusted so that they never run backwards.
    """
    latest = 0.0
    for code, time, entry in _STEP.iter_unpack(history):
        latest = max(latest, time)
        if entry > after_entry:
            yield _STORED[code], latest, entry


def since_reopening(history: bytes) -> list[State]:
    """The states of a unit since it was last retried by its user, or else since it was submitted."""
    states = [_STORED[code] for code in history[:: _STEP.size]]
    return states[max((at + 1 for at, state in enumerate(states[:-1]) if state in FINAL), default=0) :]


def first_time(history: bytes) -> float | None:
    """When the record entered its first state; None if it has no history."""
    return _STEP.unpack_from(history)[1] if history else None


def last_time(history: bytes) -> float | None:
    """When the record last changed state; None if it has no history."""
    return max(_times(len(history)).unpack(history)) if history else None


@lru_cache(maxsize=32)
def _times(size: int) -> struct.Struct:
    """The layout that reads only the times from a history of this many bytes."""
    return struct.Struct("<" + "xd8x" * (size // _STEP.size))
