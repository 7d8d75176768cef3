"""Queues a unit once its dependencies are met, ends it, and releases or cancels its children."""

from collections.abc import Collection

from msgspec.structs import replace

from pilot.model.messages import Cancel, Recall
from pilot.model.reasons import DependencyStatus, label
from pilot.model.records import CLOSED, ORPHANED, ActorPart, Files, Need, Unit
from pilot.model.states import FINAL, State

from . import reuse
from .dispatch import Dispatch
from .events import TwinEnded
from .file_order import FileOrder
from .graph import Graph
from .nesting import Nesting
from .working_set import WorkingSet

CLOSE_REASON = "its Session was closed"


def reusable(unit: Unit) -> bool:
    return unit.state is State.DONE and unit.outcome is not None


class Lifecycle:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch) -> None:
        self._working_set, self._dispatch = working_set, dispatch
        self.graph = Graph(working_set.units)
        dispatch.link_again = self.queue
        self.nesting = Nesting(working_set, self.graph)
        self.file_order = FileOrder(working_set)
        self.by_cache_key: dict[str, Unit] = {}  # among the units in the working set
        self.joined: dict[str, Unit] = {}  # units that wait only for a twin in another Session
        self.reservations: dict[str, Unit] = {}

    def register(self, unit: Unit) -> None:
        """Index an unfinished unit that is in the working set."""
        if unit.parents:
            self.graph.retain(unit)
        if unit.spawners:
            self.nesting.add(unit)
        if unit.cache_key is not None:
            self.by_cache_key[unit.cache_key] = unit
        if unit.files is not None:
            self.file_order.register(unit, unit.files)
        needs = unit.needs
        if needs.held_by is not None:
            self.reservations[unit.uid] = unit
        if needs.actor is not None:
            self._join_actor(unit, needs.actor)

    def _join_actor(self, unit: Unit, part: ActorPart) -> None:
        actor, manager = self._dispatch.actors.of(unit), self._working_set.managers[unit.manager]
        if not part.method:
            actor.replicas[unit.uid], actor.stopped_at = unit, unit.stopped_at
            if unit.uid not in manager.replicas:
                manager.replicas[unit.uid] = "" if unit.stopped_at else part.name
                manager.waiting -= unit.pilot is None
        elif 0 < actor.stopped_at < unit.order:
            actor.too_late.append(unit)
        elif unit.pilot is None:
            actor.add_waiting(unit)

    def _leave_actor(self, replica: Unit) -> None:
        manager = self._working_set.managers[replica.manager]
        del manager.replicas[replica.uid], self._dispatch.actors.of(replica).replicas[replica.uid]
        manager.waiting += replica.pilot is None

    def queue(self, unit: Unit) -> None:
        """Have an unbound unit wait for its parents, or for a pilot."""
        if unit.parents and (parent := self.graph.link(unit)) is not None:
            self._cancel_for_parent(unit, parent)
            self.wake_children(unit)
        else:
            self.offer(unit)

    def run_again(self, unit: Unit) -> None:
        """Queue a unit whose try has failed or been lost. It starts once the units of that try have ended."""
        self._dispatch.unbind(unit)
        if unit.uid in self.nesting.spawned:
            self._end_orphans(unit, "must start again", runs_again=True)
            if self.nesting.has_orphans(unit):
                self._dispatch.withdraw(unit)

    def orphan(self, unit: Unit, reason: str) -> None:
        """Cancel a unit because the try that submitted it is over."""
        if unit.state in FINAL:
            return
        if (assignment := unit.assignment) is None or assignment.unbooked:
            self._close(unit, State.CANCELED, reason, orphaned=True)
            self.wake_children(unit)
        else:
            assignment.orphaned = True
            self._working_set.touch_unit(unit)
            self.cancel(unit, reason)

    def finish(self, unit: Unit, state: State, reason: str | None = None, time: float | None = None) -> None:
        has_run = unit.cache_key is not None and state is State.DONE and not unit.cached
        if has_run and not reuse.seal(unit, self._working_set.units):
            self.withdraw_key(unit)
        self._close(unit, state, reason, time)
        self.wake_children(unit)

    def fail(self, unit: Unit, reason: str) -> None:
        """Fail a unit that has not been ordered, unless it has ended already."""
        if unit.state not in FINAL:
            self.finish(unit, State.FAILED, reason)

    def is_blocked(self, unit: Unit) -> bool:
        """Whether an unbound unit waits for its parents, or for the units of its last try to end."""
        blocked = unit.parents and self.graph.is_blocked(unit)
        return bool(blocked or (self.nesting.spawned and self.nesting.has_orphans(unit)))

    def withdraw_key(self, unit: Unit) -> None:
        """Keep a unit's outcome out of the cache, because it ran on other inputs than its key was made from."""
        if (key := unit.cache_key) is not None:
            if self.by_cache_key.get(key) is unit:
                del self.by_cache_key[key]
            unit.cache_key = reuse.withdrawn_key(unit, key)
            self._working_set.touch_unit(unit)

    def withdraw_keys_above(self, reader: Unit | None, paths: Collection[str] | None = None) -> None:
        """Withdraw the keys of a running unit and of those that it comes from, unless they declare these `paths`."""
        for unit in map(self._working_set.units.__getitem__, self.file_order.ancestors(reader)):
            if unit.holds is not None and unit.state not in FINAL and not (paths and reuse.declares(unit, paths)):
                self.withdraw_key(unit)

    def cancel(self, unit: Unit, reason: str) -> None:
        """Cancel a unit at once, unless an agent may have started it. In that case the agent's report ends it."""
        if unit.state in FINAL:
            return
        assignment = unit.assignment
        if assignment is None or assignment.unbooked:
            self.finish(unit, State.CANCELED, reason)
        elif assignment.cancel is None:
            assignment.cancel = reason
            self._working_set.touch_unit(unit)
            # Stopping a call that runs would cost its actor's state, which is too much for another unit's failure.
            order = Recall if assignment.orphaned and assignment.replica is not None else Cancel
            self._dispatch.send_order(unit, order(unit.uid, unit.attempt))

    def reuse_outcome(self, unit: Unit, original: Unit) -> None:
        """End a unit with the outcome of one that did the same work. The caller must call `wake_children`."""
        self._close(unit, State.DONE)
        unit.outcome, unit.cached, unit.sandbox = original.outcome, True, self._working_set.sandbox(original) or None

    def wake_children(self, unit: Unit) -> None:
        """Release or cancel the children of a unit that has started or ended, and then their children in turn."""
        if unit.uid not in self.graph.dependents:
            return
        changed = [unit]
        while changed:
            parent = changed.pop()
            for child, need, found in self.graph.resolve(parent):
                if found is DependencyStatus.NEVER:
                    self._cancel_for_parent(child, parent)
                    changed.append(child)
                elif need is Need.SAME_WORK and reusable(parent) and parent.cache_key == child.cache_key:
                    if child.files is not None and child.files.traced:
                        reuse.add_candidate(child, parent.outcome, self._working_set.sandbox(parent))
                        self._working_set.touch_unit(child)
                        self.offer(child)
                    else:
                        self.reuse_outcome(child, parent)
                        changed.append(child)
                elif need is Need.SAME_NAME and self.graph.inherit_predecessors(child, parent):
                    self._working_set.touch_unit(child)
                else:
                    if child.files is not None:
                        self._await_earlier_users(child, child.files, parent)
                    self.offer(child)

    def _await_earlier_users(self, unit: Unit, files: Files, ended: Unit) -> None:
        if edges := self.file_order.edges_past(unit, files, ended):
            unit.files = replace(files, added=(*files.added, *edges))
            self.graph.add_parents(unit, edges)
            self._working_set.touch_unit(unit)

    def forget(self, mark: int) -> None:
        """Drop from memory the final units that are folded, up to the entry `mark`, and that no child needs."""
        self.file_order.forget(mark)
        units, finished = self._working_set.units, self._working_set.finished
        while finished and finished[0][0] <= mark:
            unit = units.get(uid := finished.popleft()[1])
            if unit is None or unit.state not in FINAL or uid in self.graph.dependents:
                continue
            if unit.entry > mark:
                finished.append((unit.entry, uid))
                continue
            del units[uid]
            if unit.cache_key is not None and self.by_cache_key.get(unit.cache_key) is unit:
                del self.by_cache_key[unit.cache_key]

    def offer(self, unit: Unit) -> None:
        """Pass an unbound unit on to its scheduler, unless it waits for its parents, its actor or a twin."""
        if not (self._dispatch.actors and unit.needs.is_actor_call) and not self.is_blocked(unit):
            if unit.joins is None:
                self._dispatch.offer(unit)
            elif unit.uid not in self.joined:
                self.joined[unit.uid] = unit
                self._count_joined(unit, 1)

    def twin_ended(self, event: TwinEnded) -> None:
        """End a joined unit with its twin's outcome, or queue it if there is none."""
        if (unit := self.joined.get(event.uid)) is None:
            return
        if event.outcome is None or (unit.files is not None and unit.files.traced):
            reuse.add_candidate(unit, event.outcome, event.sandbox or "")  # Its agent compares the files.
            self._leave_twin(unit)
            self.offer(unit)
        else:
            self._close(unit, State.DONE)
            unit.outcome, unit.cached, unit.sandbox = event.outcome, True, event.sandbox or None
            self.wake_children(unit)

    def _leave_twin(self, unit: Unit) -> None:
        unit.joins = None
        self._working_set.touch_unit(unit)
        if self.joined.pop(unit.uid, None) is not None:
            self._count_joined(unit, -1)

    def _count_joined(self, unit: Unit, change: int) -> None:
        manager = self._working_set.managers[unit.manager]
        manager.joined += change
        self._working_set.touch(manager)

    def resume_spawners(self, spawners: tuple[str, ...]) -> None:
        """Offer those of an orphan's spawners that were waiting only for it to end."""
        for spawner in filter(None, map(self._working_set.units.get, spawners)):
            waits = spawner.state not in FINAL and spawner.pilot is None
            if waits and spawner not in self._dispatch.ready[spawner.manager]:
                self.offer(spawner)

    def _end_orphans(self, spawner: Unit, how: str, runs_again: bool = False) -> None:
        for unit in self.nesting.orphans_of(spawner, runs_again):
            self.orphan(unit, f"{label(spawner)}, which submitted it, {how}")

    def _leave_nesting(self, unit: Unit, orphaned: bool) -> None:
        """Settle what becomes of the units that an ended unit has submitted, and of those that submitted it."""
        nesting = self.nesting
        if unit.state is State.DONE and not orphaned:
            for child in list(nesting.spawned.get(unit.uid, {}).values()):
                nesting.set_spawners(child, ())
        else:
            self._end_orphans(unit, f"ended {unit.state}")
            for child in list(nesting.spawned.get(unit.uid, {}).values()) if unit.spawners else ():
                nesting.set_spawners(child, (*child.spawners, *unit.spawners))  # They wait for it to stop, too.
        nesting.remove(unit)
        if orphaned:
            self.resume_spawners(unit.spawners)

    def _cancel_for_parent(self, unit: Unit, parent: Unit) -> None:
        if parent.cause is not None:  # The parent was itself cancelled by a cascade, and names its root.
            reason, cause = parent.reason, parent.cause
        else:
            how = f": {parent.reason.splitlines()[0][:200]}" if parent.reason else ""
            reason, cause = f"its dependency {label(parent)} ended {parent.state}{how}", parent.uid
        self._close(unit, State.CANCELED, reason)
        unit.cause = cause

    def _close(
        self, unit: Unit, state: State, reason: str | None = None, time: float | None = None, orphaned: bool = False
    ) -> None:
        orphaned = orphaned or (unit.assignment is not None and unit.assignment.orphaned)
        self._dispatch.withdraw(unit)
        if self._dispatch.actors and unit.needs.is_replica:
            self._leave_actor(unit)
        self._working_set.move(unit, state, time)
        unit.reason = reason
        if unit.needs.avoid:
            self._dispatch.keep_off(unit, ())
        if reason == CLOSE_REASON:
            unit.cause = CLOSED
        elif orphaned and state is State.CANCELED:
            unit.cause = ORPHANED
        if unit.spawners or unit.uid in self.nesting.spawned:
            self._leave_nesting(unit, orphaned)
        if unit.joins is not None:
            self._leave_twin(unit)
        self.reservations.pop(unit.uid, None)
        if unit.files is not None:
            self.file_order.unregister(unit, unit.files)
            unit.files = replace(unit.files, candidates=())
        for parent in self.graph.release(unit) if unit.parents else ():
            self._working_set.finished.append((self._working_set.number, parent.uid))
            if not parent.needs.keep_result and parent.cache_key is None:
                self._drop_result(parent)

    def _drop_result(self, unit: Unit) -> None:
        if unit.outcome is not None and unit.outcome.result is not None:
            self._working_set.discard(unit.outcome.result)
            if unit.outcome.result_file is not None:
                self._working_set.step.entry.dropped_files.append(unit.outcome.result_file.key)
            unit.outcome = replace(unit.outcome, result=None, result_file=None, dropped=True)
            self._working_set.touch_unit(unit)
