"""Accepts new and retried units. A request is checked whole before any of it takes effect."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from msgspec.structs import replace

from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState
from pilot.model.messages import Batch, RetryUnits, SubmitUnits
from pilot.model.phrases import ASK_FOR_LESS
from pilot.model.reasons import label, listed, misfits
from pilot.model.records import ORPHANED, ActorPart, Files, Manager, Need, Unit, family_of
from pilot.model.states import FINAL, State

from . import reuse
from .lifecycle import CLOSE_REASON, Lifecycle, reusable
from .memory import grow_memory
from .nesting import comes_too_late
from .working_set import WorkingSet

Submission: TypeAlias = SubmitUnits | RetryUnits


def submissions_in(batches: Iterable[Batch]) -> list[Submission]:
    # Most messages are reports, on which `isinstance` would be several times slower.
    messages = [message for batch in batches for message in batch.messages or ()]
    return [message for message in messages if type(message) is SubmitUnits or type(message) is RetryUnits]


class Intake:
    def __init__(self, working_set: WorkingSet, lifecycle: Lifecycle) -> None:
        self._working_set, self._lifecycle = working_set, lifecycle
        self._shared: dict[Any, Any] = {}  # one copy of each profile and name
        self._by_name: dict[str | None, dict[str, Unit]] = {}  # only for names that have had a singleton

    def submit(self, request: SubmitUnits) -> None:
        working_set, lifecycle = self._working_set, self._lifecycle
        unfit = self.unfit(request.units)
        if not request.background:
            self._check(request.units, unfit)
            if taken := [
                unit.uid for unit in request.units if unit.cache_key is None and unit.uid in working_set.units
            ]:
                raise BadParameter(f"The unit {taken[0]} exists already.")
        refresh, singletons = set(request.refresh), set(request.singletons)
        spawner = working_set.units.get(request.spawner or "")
        late = spawner if spawner is not None and comes_too_late(request, spawner) else None
        if spawner is not None and spawner.state is State.DONE:
            spawner = None  # What a Done unit leaves behind goes on.
        for unit, order in zip(request.units, working_set.serials(len(request.units)), strict=True):
            earlier = working_set.units.get(unit.uid)
            if earlier is not None and late is not None:
                working_set.touch_unit(earlier)
                continue
            original = None if unit.cache_key is None else lifecycle.by_cache_key.get(unit.cache_key)
            if unit.files is not None:
                if spawner is not None and unit.files.reads:
                    lifecycle.withdraw_keys_above(spawner, unit.files.reads)
                original, outdated = self._weigh_files(
                    unit, unit.files, earlier, original, spawner, unit.uid in refresh
                )
                (refresh.add if outdated else refresh.discard)(unit.uid)
            if earlier is not None and self._keeps_existing(earlier, unit.uid in refresh, spawner):
                if unit.files is not None:
                    lifecycle.file_order.restore_users(unit, unit.files)
                if earlier.files is not None and earlier.state is State.DONE:
                    earlier.files = replace(earlier.files, reused_at_once=True)
                continue
            if original is not None and original.state not in FINAL:
                unit.parents = (*unit.parents, (original.uid, Need.SAME_WORK))
            if unit.uid in singletons:
                unit.parents = (*unit.parents, *((uid, Need.SAME_NAME) for uid in self._predecessors(unit.name)))
            found = unit if unit.cached else None
            if found is None and original and reusable(original) and unit.uid not in refresh:
                found = original
            unit.order = order
            if spawner is not None:
                unit.spawners = (spawner.uid,)
            self._open(unit, earlier, spawner)
            if unit.files is not None and unit.files.traced:
                unit.resumes = None  # A checkpoint of the earlier run may come from other inputs.
                unit.files = replace(unit.files, clears_sandbox_at=unit.tries and unit.tries + 1)
            if working_set.session.closed:
                lifecycle.finish(unit, State.CANCELED, CLOSE_REASON)
            elif found is not None:
                lifecycle.reuse_outcome(unit, found)
                lifecycle.wake_children(unit)
            elif late is not None:
                lifecycle.orphan(unit, f"{label(late)} submitted it from a try that is over")
            elif unit.uid in unfit:
                lifecycle.finish(unit, State.FAILED, f"no pilot could ever run it: {unfit[unit.uid]}")
            else:
                lifecycle.queue(unit)

    def retry(self, units: list[Unit]) -> None:
        working_set = self._working_set
        units = list({unit.uid: unit for unit in units}.values())
        for unit in units:
            if unit.uid not in working_set.units:
                raise DoesNotExist(f"There is no unit {unit.uid!r} to retry.")
            if (state := working_set.units[unit.uid].state) not in FINAL:
                raise IncorrectState(f"{label(unit)} is {state}. Only a unit that has ended can be retried.")
            if self._is_relied_on(working_set.units[unit.uid]):
                raise IncorrectState(
                    f"{label(unit)} is Done, and unfinished units rely on that. Wait for them or cancel them first."
                )
            unit.parents = tuple(edge for edge in unit.parents if edge[1] is not Need.SAME_WORK)
        self._keep_stopped(units)
        self._check(units, self.unfit(units))
        retried = {unit.uid for unit in units}
        users = self._users_to_await(units, retried)
        # All are reopened before any looks at its parents, which may be among them.
        for unit in units:
            earlier = working_set.units[unit.uid]
            spawners = filter(None, map(working_set.units.get, earlier.spawners))
            unit.spawners = tuple(each.uid for each in spawners if each.assignment is not None)
            if unit.files is not None:
                self._order_retry(unit, unit.files, earlier, retried, users[unit.uid])
            self._open(unit, earlier)
            grow_memory(unit, working_set)
        for unit in units:
            self._lifecycle.queue(unit)

    def _users_to_await(self, units: list[Unit], retried: set[str]) -> dict[str, list[str]]:
        """By retried unit, the unfinished users of its outputs. Raise if waiting for them would close a cycle."""
        users_of, known = self._lifecycle.file_order.users_before_retry, self._working_set.units
        users = {unit.uid: users_of(known[unit.uid], unit.files) for unit in units if unit.files is not None}
        if edge := self._lifecycle.graph.edge_into(retried, {uid: None for each in users.values() for uid in each}):
            raise IncorrectState(
                f"This retry would write files that unfinished units use, and {label(edge[0])} was to come after "
                f"{label(edge[1])}. Wait for that unit or cancel it first."
            )
        return users

    def _keep_stopped(self, retried: list[Unit]) -> None:
        """A stopped actor that is retried along with calls serves only those, since nobody would stop it again."""
        called = {part.uid for unit in retried if (part := unit.needs.actor) is not None and part.method}
        for unit in retried if called else ():
            if (part := unit.needs.actor) and part.uid in called and self._working_set.units[unit.uid].stopped_at:
                unit.stopped_at = self._working_set.session.serial

    def _weigh_files(
        self, unit: Unit, files: Files, earlier: Unit | None, original: Unit | None, spawner: Unit | None, refresh: bool
    ) -> tuple[Unit | None, bool]:
        """Order a new unit by its paths, and see which outcomes its files allow it to take.

        `original` is the latest unit with its key. Return that if it may still stand in for the unit, and whether the
        outcome of `earlier`, the record with its uid, is out of date.
        """
        units, file_order = self._working_set.units, self._lifecycle.file_order
        added, deliverers = file_order.edges(unit, files, earlier, spawner), file_order.deliverers(files)
        unit.parents, files = (*unit.parents, *added), replace(files, added=added)
        if not all(each is None or each is earlier or reuse.is_settled(each, files) for each in deliverers):
            # Another unit replaces the staged outputs that the client has seen.
            unit.outcome, unit.cached, unit.sandbox, files = None, False, None, replace(files, candidates=())
            unit.joins = None
        if any(each is not original for each in deliverers):
            original = None
        unit.files = files
        if files.traced:
            reuse.take_at_once(unit, files, file_order.writers((*files.reads, *files.writes)), units)
            if original is not None and original.state in FINAL:
                if not refresh and reusable(original):
                    reuse.add_candidate(unit, original.outcome, self._working_set.sandbox(original))
                original = None
            refresh = earlier is not None and (not unit.cached or earlier.outcome != unit.outcome)
        elif not unit.cached and any(each is not earlier for each in deliverers):
            refresh = refresh or earlier is not None
        if unit.cached:
            unit.files = replace(files, reused_at_once=True)
        file_order.record_writes(unit, files)
        return original, refresh

    def _order_retry(self, unit: Unit, files: Files, earlier: Unit, retried: set[str], users: list[str]) -> None:
        """A retried unit depends on the earlier writers of its inputs, and waits for the `users` of its outputs."""
        file_order, before = self._lifecycle.file_order, earlier.files or Files()
        uids = [uid for uid, need in before.added if need is Need.DONE and uid in retried]
        for writer in file_order.writers(files.reads):
            came_first = writer.order < earlier.order or (writer.uid, Need.DONE) in before.added
            unfinished = writer.state is not State.DONE or writer.uid in retried
            if came_first and unfinished and not (writer.files and (unit.uid, Need.DONE) in writer.files.added):
                uids.append(writer.uid)
        along = (self._working_set.units[uid] for uid, _ in before.added if uid in retried)
        needs = dict.fromkeys([*users, *(each.uid for each in along if each.order < earlier.order)], Need.FINAL)
        added = tuple(edge for edge in (needs | dict.fromkeys(uids, Need.DONE)).items() if edge not in unit.parents)
        unit.parents, unit.files = (*unit.parents, *added), replace(files, added=added)
        file_order.record_writes(unit, Files(writes=tuple({*files.writes} - {*before.writes}), delivers=files.delivers))

    def _is_relied_on(self, unit: Unit) -> bool:
        """Whether unfinished children have been released by this unit's outcome, which reopening it would remove."""
        return unit.state is State.DONE and unit.uid in self._lifecycle.graph.dependents

    def _keeps_existing(self, earlier: Unit, refresh: bool, spawner: Unit | None) -> bool:
        """Whether a unit that is submitted again stays as it is."""
        if earlier.state not in FINAL:
            former = earlier.spawners
            self._lifecycle.nesting.join(earlier, spawner)
            self._lifecycle.resume_spawners(former)
        elif earlier.cache_key is None:
            # A name from a TaskSpace gets another chance with the next try of the unit that spawns it.
            respawned = earlier.state is not State.DONE and earlier.spawners and spawner is not None
            if respawned or earlier.cause == ORPHANED:
                return False
        else:
            if (refresh and not self._is_relied_on(earlier)) or not reusable(earlier):
                return False
            earlier.cached = True
        self._working_set.touch_unit(earlier)
        return True

    def _open(self, unit: Unit, earlier: Unit | None, spawner: Unit | None = None) -> None:
        working_set = self._working_set
        if earlier is not None:
            unit.order, unit.history = earlier.order, earlier.history
            if earlier.state is not State.DONE and earlier.work == unit.work:
                unit.resumes = earlier.resumes
            unit.attempt, unit.tries, unit.attempts = earlier.attempt, earlier.tries, earlier.attempts
        if len(self._shared) > 10_000:
            self._shared.clear()
        unit.manager = working_set.managers[unit.manager].uid
        unit.profile = self._shared.setdefault(unit.profile, unit.profile)
        unit.name = self._shared.setdefault(unit.name, unit.name)
        unit.rank = unit.order
        if spawner is not None and not unit.priority:  # Otherwise units like its spawner would all start first.
            unit.priority = max(0, spawner.priority)
        if unit.parents or spawner is not None:
            for parent in (spawner, *(working_set.units.get(uid) for uid, _ in unit.parents)):
                if parent is not None and parent.state not in FINAL:
                    unit.rank, unit.depth = min(unit.rank, parent.rank), max(unit.depth, parent.depth + 1)
        working_set.enter(unit, earlier)
        self._lifecycle.register(unit)
        if (named := self._by_name.get(unit.name)) is not None:
            named.pop(unit.uid, None)  # A reopened unit moves to the end.
            named[unit.uid] = unit

    def _predecessors(self, name: str | None) -> list[str]:
        """The unfinished units of this name, back to the latest singleton, which itself waits for all earlier ones."""
        if (named := self._by_name.get(name)) is None:
            named = self._by_name[name] = {
                uid: unit for uid, unit in self._working_set.units.items() if unit.name == name
            }
        found: dict[str, Unit] = {}
        while named:
            uid, unit = named.popitem()
            if unit.state not in FINAL:
                found[uid] = unit
                if any(need is Need.SAME_NAME for _, need in unit.parents):
                    break
        named.update(reversed(found.items()))
        return list(found)

    def unfit(self, units: list[Unit]) -> dict[str, str]:
        """The reason, by uid, for each unit that fits no pilot and whose manager has `raise_insufficient`."""
        pilots = [pilot for pilot in self._working_set.pilots.values() if pilot.live]
        managers = {uid: self._working_set.manager(uid) for uid in {unit.manager: None for unit in units}}
        timed = any(pilot.spec.seconds for pilot in pilots) or any(each.rules for each in managers.values())
        kinds = {(unit.manager, unit.profile, timed and unit.estimate): unit for unit in units}
        reasons, fitting = {}, set()
        # The largest come first: once a unit fits, the rest of its family do.
        for kind, unit in sorted(kinds.items(), key=lambda item: -item[1].needs.memory):
            manager, family = managers[unit.manager], (unit.manager, family_of(unit.profile), kind[2])
            if manager.raise_insufficient and not unit.needs.is_actor_call and family not in fitting:
                if found := misfits(unit, manager, pilots, None):
                    reasons[kind] = listed(found)
                else:
                    fitting.add(family)
        unfit = ((unit, reasons.get((unit.manager, unit.profile, timed and unit.estimate))) for unit in units)
        return {unit.uid: reason for unit, reason in unfit if reason} if reasons else {}

    def _check_name(self, part: ActorPart, manager: Manager) -> None:
        if any(name == part.name and not uid.startswith(f"{part.uid}.") for uid, name in manager.replicas.items()):
            raise BadParameter(
                f"An actor named {part.name!r} runs already. Use manager.get_actor({part.name!r}), stop that actor "
                "first, or choose another name with with_options(name=...)."
            )

    def _check(self, units: list[Unit], unfit: dict[str, str]) -> None:
        together = {unit.uid for unit in units} if any(unit.parents for unit in units) else set()
        for position, unit in enumerate(units):
            which = f"Unit {position + 1} of {len(units)}" + (f" ({unit.name})" if unit.name else "")
            if unit.uid in unfit:
                raise BadParameter(f"{which} fits no pilot: {unfit[unit.uid]}. Nothing was submitted. {ASK_FOR_LESS}")
            if (part := unit.needs.actor) is not None and part.name and not unit.stopped_at:
                self._check_name(part, self._working_set.managers[unit.manager])
            for uid, _ in unit.parents:
                if uid not in self._working_set.units and uid not in together:
                    raise DoesNotExist(f"{which} depends on {uid!r}, which is no unit of this Session.")
