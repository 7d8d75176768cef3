"""Takes units, and has them run on its pilots."""

# A uid is a `str`, and so an `Iterable[str]` too. The first overload that matches is the right one.
# mypy: disable-error-code="overload-overlap"

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, Union, Unpack, overload

from pilot.client.connection import waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.connection.connection import connection_of
from pilot.client.connection.mirror import record_of
from pilot.client.describe import lazy
from pilot.client.describe.arguments import as_list, is_single, like, uids_of
from pilot.client.describe.hints import Duration, Uid, Uids, UnitChanges, UnitFields, UntypedFields
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit import retries, submission
from pilot.client.submit.scheduler_choice import choose_scheduler
from pilot.client.views.notebook import manager_html
from pilot.client.views.tables import add_bad_nodes, flat_record
from pilot.model import messages
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, suggest
from pilot.model.fit import node_sizes
from pilot.model.reasons import label
from pilot.model.records import Blob, Manager, ScalingRule
from pilot.model.states import FINAL, UNIT_STATES, Metric, State
from pilot.system.uids import new_uid

from . import steering, unit_waits
from .actor_handle import ActorHandle, find_actor
from .base_handle import CallbackFunction, States
from .base_manager import BaseManager
from .handles import ComputePilot, ComputeUnit
from .pilot_manager import PilotDescription

T = TypeVar("T")
_WAITING = UNIT_STATES[: UNIT_STATES.index(State.ALLOCATING)]
UnitDescription: TypeAlias = Union["lazy.ComputeUnitDescription", UnitFields, UntypedFields]


class BaseUnitManager(BaseManager):
    """The methods of `UnitManager`, which session.py defines beside the Session that it names."""

    _unit_description: "type[lazy.ComputeUnitDescription] | None" = None  # `pilot.radical` has its own class.

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self._record.counts.items()) or "no units"
        return f"<UnitManager {self.uid} ({self.scheduler}): {counts}>"

    def _repr_html_(self) -> str:
        return manager_html(self._record, [record_of(pilot) for pilot in self._own()])

    @property
    def scheduler(self) -> str:
        """The name of its scheduler."""
        return self._record.scheduler or ""

    @property
    def wait_queue_size(self) -> int:
        """How many unfinished units are bound to no pilot."""
        self._connection.refresh()
        return self._record.waiting

    @property
    def paused(self) -> bool:
        """Whether `pause` keeps its units from starting."""
        self._connection.refresh()
        return self._record.paused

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
        """Return how many of its units are in each state. This loads no unit."""
        self._connection.refresh()
        return dict(self._record.counts)

    def as_dict(self) -> dict[str, Any]:
        """Return its `uid`, `session`, `units` (counts by state) and the scheduler's properties as a dict."""
        own = {"uid": self.uid, "session": self._connection.store.uid, "units": self.counts()}
        return own | {name: getattr(self, name) for name in ("scheduler", "scheduler_details", "wait_queue_size")}

    def close(self) -> None:
        """Close this handle and drop its callbacks, once those that are due have run. The units go on."""
        if not self._closed:
            waits.await_callbacks(self._connection, None)
        self._close()

    def add_pilots(self, pilots: Uids) -> None:
        """Let it run units on these pilots: handles or uids, one or several. Adding one twice gives a warning."""
        connection, uids = self._open(), uids_of(pilots, "pilot")
        present = set(self.list_pilots())
        for uid in uids:
            if uid in present and not self._state.earlier.was_added(self.uid, uid):
                warnings.warn(f"{uid} has already been added to {self.uid}.", stacklevel=2)
            present.add(uid)
        connection.request(messages.AddPilots(self.uid, uids))

    add_pilot = add_pilots

    def remove_pilots(self, pilot_ids: Uids | None, drain: bool = True) -> None:
        """Stop running units on these pilots. The pilots themselves go on.

        Units that have not started go to other pilots. Running ones finish, or without `drain` are cancelled.
        """
        uids = [pilot.uid for pilot in as_list(self.get_pilots(pilot_ids))]
        self._open().request(messages.RemovePilots(self.uid, uids, drain is None or bool(drain)))

    remove_pilot = remove_pilots

    def node_sizes(self) -> list[dict[str, int | None]]:
        """Return the `cores`, `memory`, `gpus` and `slots_per_gpu` of each size of node that its units may get.

        These are the nodes of its live pilots, and of those that `autoscale` may start. A value is None until a pilot
        has reported it, unless the pilot's description gives it. This waits for local pilots that are starting.
        """
        self._open().refresh()
        unit_waits.wait_for_sizes(self._connection, [each for each in self._own() if record_of(each).spec.local])
        return node_sizes([*map(record_of, self._own())], self._record.rules)

    def autoscale(
        self,
        pilot_description: PilotDescription | None,
        max_pilots: int | None = None,
        min_pilots: int = 0,
        max_total: int | None = None,
    ) -> None:
        """Start pilots of this description while units that fit them wait. `autoscale(None)` stops that.

        `max_pilots` is required, and with `min_pilots` bounds how many there are at once. `max_total` bounds how
        many are ever started.
        """
        connection, rule = self._open(), None
        if pilot_description is not None:
            least = _count("min_pilots", min_pilots or 0, 0)
            most = _count("max_pilots", max_pilots, max(1, least))
            total = None if max_total is None else _count("max_total", max_total, 1)
            rule = ScalingRule(
                f"pilot.{new_uid()}", self._state.pilot_specs([pilot_description])[0], most, least, total
            )
        connection.request(messages.Autoscale(self.uid, rule))

    @overload
    def submit_units(self, unit_descriptions: UnitDescription) -> ComputeUnit: ...
    @overload
    def submit_units(self, unit_descriptions: Iterable[UnitDescription]) -> list[ComputeUnit]: ...
    def submit_units(self, unit_descriptions: object) -> object:
        """Submit units from descriptions or dicts, all or none. Returns one handle, or a list for a list.

        When this returns, the units are on disk. Raises BadParameter for a bad description, and with the manager's
        `raise_insufficient` for a unit that is too large for all its pilots.
        """
        connection = self._open()
        kind = self._unit_description or lazy.ComputeUnitDescription
        given = unit_descriptions if isinstance(unit_descriptions, Iterator) else as_list(unit_descriptions)
        drafts = submission.draft_new(connection, self.uid, given, kind)
        unit_waits.wait_for_pilot_sizes(self._connection, self.uid, drafts.units)
        return like(unit_descriptions, connection.submit(drafts) if drafts.units else [])

    def list_units(self) -> list[str]:
        """Return the uids of its units, in the order of submission."""
        return [uid for _, uid in self._fields("uid")]

    @overload
    def get_units(self, unit_ids: Uid, state: None = None) -> ComputeUnit: ...
    @overload
    def get_units(self, unit_ids: Uid, state: States | None = None) -> ComputeUnit | None: ...
    @overload
    def get_units(self, unit_ids: Iterable[Uid] | None = None, state: States | None = None) -> list[ComputeUnit]: ...
    def get_units(self, unit_ids: Uids | None = None, state: States | None = None) -> object:
        """Return the unit with this uid, a list for several uids, or by default a list of all its units.

        With `state` (one or several), units in other states are left out, and a single one gives None.
        Raises DoesNotExist for a unit that it does not have.
        """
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

    def get_actor(self, name: str) -> ActorHandle:
        """Return the actor that was started with this `name`, from any process. Raises DoesNotExist if none runs."""
        return find_actor(self._open(), self.uid, name)

    def cancel_units(self, unit_ids: Uids | None = None) -> None:
        """Ask for units (by default all) to be cancelled. Those that run are Canceled once their processes end."""
        uids = None if unit_ids is None else [unit.uid for unit in self._named(unit_ids)]
        self._open().request(messages.CancelUnits(self.uid, uids))

    def pause(self) -> None:
        """Start no more units until `resume` is called, by any process.

        Running units finish, and the nested units that they submit still start. Waits go on meanwhile.
        """
        steering.pause(self._open(), self.uid)

    def resume(self) -> None:
        """Start units again after `pause`."""
        self._open().request(messages.PauseUnits(self.uid, False))

    @overload
    def update_units(self, unit_ids: Uid, **changes: Unpack[UnitChanges]) -> ComputeUnit: ...
    @overload
    def update_units(
        self, unit_ids: Iterable[Uid] | None = None, **changes: Unpack[UnitChanges]
    ) -> list[ComputeUnit]: ...
    def update_units(self, unit_ids: Uids | None = None, **changes: Unpack[UnitChanges]) -> object:
        """Change the priority, resources or limits of units (by default all) that have not started.

        Returns those that it has changed: one handle or a list. Raises IncorrectState if all the named units have
        started. With `raise_insufficient`, raises BadParameter and changes nothing if a unit would fit no pilot.
        """
        units = self.get_units(state=_WAITING) if unit_ids is None else as_list(self.get_units(unit_ids))
        changed = steering.update(self._open(), self.uid, units, changes)
        if unit_ids is not None and units and not changed:
            first = record_of(units[0])
            if first.needs.is_actor_call:
                raise IncorrectState(f"{label(first)} is a call of an actor, which runs its calls in order, as it is.")
            raise IncorrectState(f"{label(first)} is {first.state}. Only a unit that has not started can be changed.")
        return like(unit_ids, changed)

    @overload
    def retry_units(self, unit_ids: Uid, **changes: Unpack[UnitFields]) -> ComputeUnit: ...
    @overload
    def retry_units(
        self, unit_ids: Iterable[Uid] | None = None, **changes: Unpack[UnitFields]
    ) -> list[ComputeUnit]: ...
    def retry_units(self, unit_ids: Uids | None = None, **changes: Unpack[UnitFields]) -> object:
        """Run final units again, with new values for any description fields. Returns one handle or a list.

        By default these are the failed units, and those that were cancelled because of them or by a close. Units
        that a failed try has submitted are left to its next try. A dropped result that is needed is computed again.
        An actor that has ended starts again for its calls. `function`, `args`, `kwargs` and `cache` cannot change.
        """
        if unit_ids is None:
            ended = self.get_units(state=[State.FAILED, State.CANCELED])
            chosen = retries.retried_by_default(self._connection, [*map(record_of, ended)])
            units = [unit for unit in ended if unit.uid in chosen]
        else:
            units = self._named(unit_ids)
        drafts = submission.draft_retries(self._connection, [*map(record_of, units)], changes)
        unit_waits.wait_for_pilot_sizes(self._connection, self.uid, drafts.units)
        self._open().request(messages.RetryUnits(drafts.units), drafts.blobs)
        return like(unit_ids, units)

    @overload
    def wait_units(
        self, unit_ids: Uid, state: States | None = FINAL, timeout: Duration | None = None, progress: bool = False
    ) -> State: ...
    @overload
    def wait_units(
        self,
        unit_ids: Iterable[Uid] | None = None,
        state: States | None = FINAL,
        timeout: Duration | None = None,
        progress: bool = False,
    ) -> list[State]: ...
    def wait_units(
        self,
        unit_ids: Uids | None = None,
        state: States | None = FINAL,
        timeout: Duration | None = None,
        progress: bool = False,
    ) -> object:
        """Wait until the units (by default all) are in or past `state`, or are final.

        Returns one state or a list, also when `timeout` (seconds, or text such as "5m") has passed. `progress` draws
        a bar on stderr. Without a timeout, raises Stalled if no live or coming pilot can run what is left.
        """
        connection, test, seconds = self._open(), waits.reached(state, of_units=True), timeout_seconds(timeout)
        if unit_ids is None and (state is None or waits.parse_states(state, of_units=True) <= set(FINAL)):
            unit_waits.wait_for_all(connection, self.uid, waits.Deadline(seconds), progress)
            connection.raise_unsubmitted([self.uid])
            return [State(found) for _, found in self._fields("state")]
        deadline = waits.Deadline(seconds)
        while True:
            units = self._named(unit_ids) if unit_ids is not None else self.get_units()
            awaited = units if unit_ids is not None else self._awaitable(units)
            found = unit_waits.wait_for_these(connection, awaited, test, deadline, progress)
            if unit_ids is not None or not found or sum(self.counts().values()) == len(units):
                return like(unit_ids, [unit.state for unit in units])

    @overload
    def as_completed(self, unit_ids: Iterable[ComputeUnit[T]]) -> Iterator[ComputeUnit[T]]: ...
    @overload
    def as_completed(self, unit_ids: Uids | None = None) -> Iterator[ComputeUnit]: ...
    def as_completed(self, unit_ids: Uids | None = None) -> Iterator[ComputeUnit]:
        """Yield the units (by default all), each as soon as it is final. Raises Stalled if the rest cannot run."""
        units = self._awaitable(self.get_units()) if unit_ids is None else as_list(self.get_units(unit_ids))
        return unit_waits.as_completed(self._connection, units)

    def records(self, state: States | None = None, results: bool = False) -> list[dict[str, Any]]:
        """Return one flat dict for each unit, ready for `pandas.DataFrame`. Metadata keys become columns.

        `state` (one or several) selects units, and `results` adds the column `result`.
        """
        units = self.get_units(state=state)
        rows = [flat_record(record_of(unit), unit.reason, unit.result if results else None) for unit in units]
        add_bad_nodes(rows, [record_of(unit) for unit in units], self._connection.mirror.pilot_records())
        return rows

    def register_callback(
        self,
        callback_function: CallbackFunction[Any, Any],
        metric: str | None = Metric.UNIT_STATE,
        callback_data: Any = NO_DATA,
    ) -> None:
        """Have a function called on every change from now on.

        For the metric UNIT_STATE it gets `(unit, state)`, and for WAIT_QUEUE_SIZE `(manager, size)`. Callbacks run
        in order on one background thread. `callback_data`, if given, is passed as a third argument.
        """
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
        return [pilot for pilot in list(self._connection.mirror.pilots.values()) if self.uid in record_of(pilot).serves]

    def _awaitable(self, units: list[ComputeUnit]) -> list[ComputeUnit]:
        """An actor's replica runs until it is stopped, so only a wait that names it waits for it."""
        return [unit for unit in units if unit.state in FINAL or not record_of(unit).needs.is_replica]

    def _named(self, unit_ids: object) -> list[ComputeUnit]:
        connection, given = self._open(), as_list(unit_ids)
        if all(isinstance(each, ComputeUnit) and connection_of(each) is connection for each in given):
            units = given
        else:
            uids = uids_of(given, "unit")
            known = connection.units(uids)
            units = [known.get(uid, uid) for uid in uids]
        for unit in units:
            if isinstance(unit, str) or record_of(unit).manager != self.uid:
                uid = getattr(unit, "uid", unit)
                raise DoesNotExist(f"{self.uid} has no unit {uid!r}. list_units() names those that it has.")
        return units

    def _where(self, states: Iterable[State] | None = None) -> dict[str, Any]:
        return {"manager": self.uid} | ({} if states is None else {"state": sorted(map(str, states))})

    def _fields(self, name: str) -> Iterator[tuple[Any, ...]]:
        connection = self._open()
        connection.settle()
        connection.mirror.fold()
        return connection.store.records.unit_fields([name], **self._where())


def unit_manager_record(
    scheduler: object, input_workers: object, output_workers: object, raise_insufficient: object
) -> tuple[Manager, dict[Blob, bytes]]:
    """Check the arguments of `UnitManager`, and return a new manager's record with the blobs that it names."""
    inputs = _count("input_transfer_workers", 2 if input_workers is None else input_workers, 1)
    outputs = _count("output_transfer_workers", 2 if output_workers is None else output_workers, 1)
    name, most, code, blobs = choose_scheduler(scheduler)
    refuses = raise_insufficient is None or bool(raise_insufficient)
    return Manager(f"umgr.{new_uid()}", name, code, inputs, outputs, refuses, max_pilots=most), blobs


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= 10**9:
        raise BadParameter(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value
