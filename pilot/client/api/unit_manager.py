"""Takes units, and has them run on its pilots."""

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from pilot.client.connection import waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.describe.arguments import as_list, is_single, like, uids_of
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit import submission
from pilot.client.submit.scheduler_choice import choose_scheduler
from pilot.client.views.notebook import manager_html
from pilot.client.views.tables import flat_record
from pilot.model import messages
from pilot.model.errors import BadParameter, DoesNotExist, suggest
from pilot.model.records import CLOSED, Manager, PilotSpec, Profile, ScalingRule, Unit, profile_of
from pilot.model.states import FINAL, Metric, State
from pilot.system.uids import new_uid

from . import unit_waits
from .base_manager import BaseManager
from .handles import ComputePilot, ComputeUnit

if TYPE_CHECKING:
    from .session import Session

_SURVEY_TIMEOUT = 15.0


class UnitManager(BaseManager):
    _unit_description = ComputeUnitDescription

    def __init__(
        self,
        session: "Session",
        scheduler: Any = None,
        input_transfer_workers: int = 2,
        output_transfer_workers: int = 2,
        raise_insufficient: bool = True,
    ) -> None:
        self._require_session(session)
        inputs = _count("input_transfer_workers", 2 if input_transfer_workers is None else input_transfer_workers, 1)
        outputs = _count(
            "output_transfer_workers", 2 if output_transfer_workers is None else output_transfer_workers, 1
        )
        name, code, blobs = choose_scheduler(scheduler)
        uid = session._earlier.manager(of_units=True) or f"umgr.{new_uid()}"
        record = Manager(uid, name, code, inputs, outputs, raise_insufficient is None or bool(raise_insufficient))
        self._create(session, record, blobs)

    @classmethod
    def reconnect(cls, uid: Any, database_url: str | None = None, database_name: str | None = None) -> Self:
        """The manager with this uid, with its scheduler, pilots and units, from any process."""
        from .session import Session

        uid = uids_of([uid], "UnitManager")[0]
        session = Session._of_manager(uid, database_url, database_name)
        if uid not in session.list_unit_managers():
            session.detach()
            raise DoesNotExist(f"{uid} is not a UnitManager.")
        return cls._existing(session, uid)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self._record.counts.items()) or "no units"
        return f"<UnitManager {self.uid} ({self.scheduler}): {counts}>"

    def _repr_html_(self) -> str:
        return manager_html(self._record, [pilot._record for pilot in self._own()])

    @property
    def scheduler(self) -> str:
        return self._record.scheduler or ""

    @property
    def wait_queue_size(self) -> int:
        """How many unfinished units are bound to no pilot."""
        self._connection.refresh()
        return self._record.waiting

    @property
    def scheduler_details(self) -> dict[str, Any]:
        """What the scheduler holds back, and why. `reasons` covers the hundred oldest waiting units."""
        connection, size = self._connection, self.wait_queue_size
        where = {"manager": self.uid, "state": [str(State.UNSCHEDULED), str(State.SCHEDULING)]}
        oldest = connection.mirror.load(lambda: connection.store.records.unit_page(where, order="serial", limit=100))
        return {
            "name": self.scheduler,
            "pilots": [pilot.uid for pilot in self._own()],
            "wait_queue_size": size,
            "reasons": {unit.uid: unit.reason for unit in oldest},
            "holds": dict(self._record.holds),
            "problem": self._record.problem,
            "autoscale": [
                {"resource": rule.spec.resource, "launched": rule.launched, "stopped": rule.stopped}
                for rule in self._record.rules
            ],
        }

    def counts(self) -> dict[State, int]:
        """How many of its units are in each state."""
        self._connection.refresh()
        return dict(self._record.counts)

    def as_dict(self) -> dict[str, Any]:
        own = {"uid": self.uid, "session": self.session.uid, "units": self.counts()}
        return own | {name: getattr(self, name) for name in ("scheduler", "scheduler_details", "wait_queue_size")}

    def close(self) -> None:
        """End this handle. The units go on."""
        if not self._closed:
            waits.await_callbacks(self._connection, None)
        self._close()

    def add_pilots(self, pilots: Any) -> None:
        connection, uids = self._open(), uids_of(pilots, "pilot")
        present = set(self.list_pilots())
        for uid in uids:
            if uid in present and not self.session._earlier.was_added(self.uid, uid):
                warnings.warn(f"{uid} has already been added to {self.uid}.", stacklevel=2)
            present.add(uid)
        connection.request(messages.AddPilots(self.uid, uids))

    add_pilot = add_pilots

    def list_pilots(self) -> list[str]:
        return [pilot.uid for pilot in self.get_pilots()]

    def get_pilots(self, pilot_ids: Any = None) -> Any:
        self._open().refresh()
        return like(pilot_ids, self._pilots_among(self._own(), pilot_ids))

    def remove_pilots(self, pilot_ids: Any, drain: bool = True) -> None:
        """Units not yet started go to other pilots. Running ones finish, or without `drain` are cancelled."""
        uids = [pilot.uid for pilot in as_list(self.get_pilots(pilot_ids))]
        self._open().request(messages.RemovePilots(self.uid, uids, drain is None or bool(drain)))

    remove_pilot = remove_pilots

    def autoscale(
        self, pilot_description: Any, max_pilots: int | None = None, min_pilots: int = 0, max_total: int | None = None
    ) -> None:
        """Keep such pilots coming while units that fit them wait. `autoscale(None)` stops that."""
        connection, rule = self._open(), None
        if pilot_description is not None:
            least = _count("min_pilots", min_pilots or 0, 0)
            most = _count("max_pilots", max_pilots, max(1, least))
            total = None if max_total is None else _count("max_total", max_total, 1)
            rule = ScalingRule(
                f"pilot.{new_uid()}", self.session._pilot_specs([pilot_description])[0], most, least, total
            )
        connection.request(messages.Autoscale(self.uid, rule))

    def submit_units(self, unit_descriptions: Any) -> Any:
        """Submit all or none. When this returns, the units are on disk."""
        connection = self._open()
        drafts = submission.draft_new(connection, self.uid, as_list(unit_descriptions), self._unit_description)
        self._await_sizes(drafts.units)
        return like(unit_descriptions, connection.submit(drafts) if drafts.units else [])

    def list_units(self) -> list[str]:
        return [uid for _, uid in self._fields("uid")]

    def get_units(self, unit_ids: Any = None, state: Any = None) -> Any:
        connection = self._open()
        states = None if state is None else waits.parse_states(state, of_units=True)
        if unit_ids is None:
            connection.settle()
            units = connection.mirror.load(lambda: connection.store.records.units(**self._where(states)))
        else:
            units = self._named(unit_ids)
            connection.refresh()
        if states is not None:
            units = [unit for unit in units if unit.state in states]
        return next(iter(units), None) if is_single(unit_ids) else units

    def cancel_units(self, unit_ids: Any = None) -> None:
        """Ask for units to be cancelled. Those that run are Canceled once their processes have ended."""
        uids = None if unit_ids is None else [unit.uid for unit in self._named(unit_ids)]
        self._open().request(messages.CancelUnits(self.uid, uids))

    def retry_units(self, unit_ids: Any = None, **changes: Any) -> Any:
        """Reopen final units, with new values for any description fields.

        By default these are the failed ones, and those that were cancelled because of them or by a close.
        """
        if unit_ids is None:
            ended = self.get_units(state=[State.FAILED, State.CANCELED])
            roots = self._connection.units({unit._record.cause for unit in ended} - {None, CLOSED})
            # A root that has been retried since counts too; one that was cancelled, or simply succeeded, does not.
            causes = {CLOSED} | {uid for uid, root in roots.items() if str(State.FAILED) in root.state_history}
            units = [unit for unit in ended if unit.state is State.FAILED or unit._record.cause in causes]
        else:
            units = self._named(unit_ids)
        drafts = submission.draft_retries(units, changes)
        self._await_sizes(drafts.units)
        self._open().request(messages.RetryUnits(drafts.units), drafts.blobs)
        return like(unit_ids, units)

    def wait_units(self, unit_ids: Any = None, state: Any = FINAL, timeout: Any = None, progress: bool = False) -> Any:
        """Wait until the units are in, or past, `state`, and return their states, also at the timeout.

        Without a timeout, raises Stalled if no live or coming pilot can run what is left.
        """
        connection, test, seconds = self._open(), waits.reached(state, of_units=True), timeout_seconds(timeout)
        if unit_ids is None and (state is None or waits.parse_states(state, of_units=True) <= set(FINAL)):
            self._wait_for_all(seconds, progress)
            return [State(found) for _, found in self._fields("state")]
        deadline = waits.Deadline(seconds)
        while True:
            units = self._named(unit_ids) if unit_ids is not None else self.get_units()
            found = unit_waits.wait_for_these(connection, units, test, deadline, progress)
            if unit_ids is not None or not found or sum(self.counts().values()) == len(units):
                return like(unit_ids, [unit.state for unit in units])

    def as_completed(self, unit_ids: Any = None) -> Iterator[ComputeUnit]:
        """The units, each as soon as it is final."""
        return unit_waits.as_completed(self._connection, as_list(self.get_units(unit_ids)))

    def records(self, state: Any = None, results: bool = False) -> list[dict[str, Any]]:
        """One flat dict a unit, ready for `pandas.DataFrame`. Metadata keys become columns."""
        units = self.get_units(state=state)
        return [flat_record(unit._record, unit.reason, unit.result if results else None) for unit in units]

    def register_callback(
        self, callback_function: Callable[..., Any], metric: Any = Metric.UNIT_STATE, callback_data: Any = NO_DATA
    ) -> None:
        """Have it called on every change from now on: as `(unit, state)`, or for WAIT_QUEUE_SIZE `(manager, size)`."""
        if metric is not None and metric not in list(Metric):
            raise BadParameter(f"There is no metric {metric!r}. {suggest(str(metric), map(str, Metric))}")
        callback, connection = Callback(callback_function, callback_data), self._open()
        connection.refresh()
        with connection.mirror.changed:
            if metric == Metric.WAIT_QUEUE_SIZE:
                connection.mirror.queue_callbacks.setdefault(self.uid, []).append((callback, self))
            else:
                connection.mirror.state_callbacks.setdefault(self.uid, []).append(callback)

    def _own(self) -> list[ComputePilot]:
        return [pilot for pilot in list(self._connection.mirror.pilots.values()) if self.uid in pilot._record.serves]

    def _named(self, unit_ids: Any) -> list[ComputeUnit]:
        connection, given = self._open(), as_list(unit_ids)
        if all(isinstance(each, ComputeUnit) and each._connection is connection for each in given):
            units = given
        else:
            uids = uids_of(given, "unit")
            known = connection.units(uids)
            units = [known.get(uid, uid) for uid in uids]
        for unit in units:
            if isinstance(unit, str) or unit._record.manager != self.uid:
                uid = getattr(unit, "uid", unit)
                raise DoesNotExist(f"{self.uid} has no unit {uid!r}. list_units() names those that it has.")
        return units

    def _where(self, states: Any = None) -> dict[str, Any]:
        return {"manager": self.uid} | ({} if states is None else {"state": sorted(map(str, states))})

    def _fields(self, name: str) -> Iterator[tuple[Any, ...]]:
        connection = self._open()
        connection.settle()
        connection.mirror.fold()
        return connection.store.records.unit_fields([name], **self._where())

    def _wait_for_all(self, seconds: float | None, progress: bool = False) -> None:
        unit_waits.wait_for_all(self._connection, self.uid, waits.Deadline(seconds), progress)

    def _await_sizes(self, units: list[Unit]) -> None:
        """Let local pilots that are starting report their size, so that a unit too large for them is refused now."""
        if self._record.raise_insufficient:
            needs = [profile_of(profile) for profile in {unit.profile for unit in units}]
            unsure = [pilot for pilot in self._own() if any(_size_decides(pilot._record.spec, each) for each in needs)]

            def known() -> bool:
                return all(pilot.state is State.ACTIVE or not pilot._record.live for pilot in unsure)

            if unsure:
                waits.wait_until(self._connection, known, _SURVEY_TIMEOUT)


def _size_decides(spec: PilotSpec, needs: Profile) -> bool:
    """Whether only a local pilot's agent can tell if such a unit fits."""
    return spec.local and bool(
        (needs.cores > 1 and spec.cores is None)
        or (needs.memory and spec.memory is None)
        or ((needs.gpus or needs.gpu_slots or needs.gpu_memory) and spec.gpus is None)
        or (needs.gpu_memory and spec.gpu_memory is None)
    )


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= 10**9:
        raise BadParameter(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value
