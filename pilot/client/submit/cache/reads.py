"""Notices when a running call with `cache` reads a unit that its key does not cover, as through a TaskSpace."""

from pilot.client.connection.connection import Connection
from pilot.model.messages import RunningTry, WithdrawKey

# For the running try: the units that its key covers, or None if it has no such key or has lost it.
_covered: dict[RunningTry, set[str] | None] = {}


def note_read(connection: Connection, uid: str) -> None:
    """Call this in a process of a running unit, before the outcome of the unit `uid` is used."""
    if connection.closed or (running := connection.running_try()) is None or uid in connection.submitted_by(running):
        return
    if running not in _covered:
        _covered.clear()
        own = connection.lookup(running.uid)
        _covered[running] = None if own is None or own.holds is None else {own.uid, *own.holds, *dict(own.parents)}
    if (covered := _covered.get(running)) is not None and uid not in covered:
        connection.request(WithdrawKey(running.uid))
        _covered[running] = None
