"""Prepares the rows of an Overview for printing."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pilot import FINAL, State

Row = Mapping[str, Any]


def unfinished(counts: Mapping[Any, int]) -> int:
    """How many of the units in these counts by state have not ended."""
    return sum(count for state, count in counts.items() if state not in FINAL)


def session_phase(session: Row) -> str:
    """One word for the whole Session: running, queued, paused, stopped, failed, canceled, done or empty."""
    counts, pilots = session["units"], {pilot["state"] for pilot in session["pilots"]}
    if all(state in FINAL for state in counts):
        ended = (state.lower() for state in (State.FAILED, State.CANCELED, State.DONE) if state in counts)
        return next(ended, "empty")
    if session["paused"]:
        return "paused"
    return "running" if State.ACTIVE in pilots else "queued" if pilots - set(FINAL) else "stopped"


def with_datetimes(row: Row) -> dict[str, Any]:
    moments = ("created", "time", "submission_time", "start_time", "stop_time")
    return {**row} | {key: datetime.fromtimestamp(row[key], UTC) for key in moments if row.get(key) is not None}
