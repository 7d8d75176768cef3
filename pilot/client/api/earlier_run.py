"""What an earlier run of a script made, for a run with `resume=True` to take up in the same order."""

from collections.abc import Iterable

from pilot.client.connection.mirror import Tracked, record_of
from pilot.model.records import Manager, Pilot, PilotSpec
from pilot.system import forks


class EarlierRun:
    """Hands out each manager and pilot of the earlier run once. It is empty for a Session that does not resume."""

    def __init__(self, managers: Iterable[Manager] = (), pilots: Iterable[Tracked[Pilot]] = ()) -> None:
        self._lock = forks.ForkSafeLock()
        self._managers, self._pilots = list(managers), list(pilots)
        self._added = {(manager, pilot.uid) for pilot in map(record_of, self._pilots) for manager in pilot.serves}

    def manager(self, of_units: bool) -> str | None:
        """The uid of the next earlier manager of this kind."""
        with self._lock:
            for manager in self._managers:
                if bool(manager.scheduler) == of_units:
                    self._managers.remove(manager)
                    return manager.uid
        return None

    def take_manager(self, uid: str) -> bool:
        """Take the manager with this uid, and return whether it had not been handed out yet."""
        with self._lock:
            before = len(self._managers)
            self._managers = [manager for manager in self._managers if manager.uid != uid]
            return len(self._managers) < before

    def pilot(self, manager: str, spec: PilotSpec) -> str | None:
        """The uid of a live pilot that this manager made from an equal description."""
        with self._lock:
            for pilot in self._pilots:
                record = record_of(pilot)
                if record.live and (record.manager, record.spec.description) == (manager, spec.description):
                    self._pilots.remove(pilot)
                    return record.uid
        return None

    def was_added(self, manager: str, pilot: str) -> bool:
        """Whether the earlier run added this pilot to this manager, so that doing it again deserves no warning."""
        with self._lock:
            found = (manager, pilot) in self._added
            self._added.discard((manager, pilot))
            return found
