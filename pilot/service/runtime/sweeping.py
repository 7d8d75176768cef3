"""Deletes the large results that a crash has left behind, once their pilot has ended and can report no more."""

from collections.abc import Iterable

from pilot.model.records import Pilot, Unit
from pilot.model.states import FINAL
from pilot.store.session_store import SessionStore
from pilot.store.value_files import unit_of


def is_needed(key: str, pilot: str, unit: Unit) -> bool:
    """Whether a record may name this result of a unit."""
    outcome = unit.outcome
    # A process of the first release drops `result_file` from the records that it writes.
    if outcome and outcome.result is not None and (outcome.result_file is None or outcome.result_file.key == key):
        return True
    # Another unit may have reused an outcome that a retry has since taken from this one.
    return unit.cache_key is not None and any(each.pilot == pilot and each.reason is None for each in unit.attempts)


class Sweeper:
    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self._ended: dict[str, int] = {}  # Each pilot that is yet to be swept has the entry that ended it.
        self._has_looked = False

    def note(self, pilots: Iterable[Pilot]) -> None:
        """Any thread may call this."""
        self._ended.update({pilot.uid: pilot.entry for pilot in pilots if pilot.state in FINAL})

    def sweep(self, folded: int) -> None:
        """`folded` is the last entry that the records include."""
        files, records = self._store.files, self._store.records
        if not self._has_looked:
            self.note(records.pilots())
            files.discard_abandoned_drafts()
            self._has_looked = True
        for pilot in [uid for uid, entry in self._ended.copy().items() if entry <= folded]:
            files.discard_drafts(pilot)
            keys = files.results_of(pilot)
            units = {unit.uid: unit for unit in records.units_named(set(map(unit_of, keys)))}
            files.delete(
                key for key in keys if unit_of(key) in units and not is_needed(key, pilot, units[unit_of(key)])
            )
            del self._ended[pilot]
