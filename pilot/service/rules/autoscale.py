"""Launches pilots under a manager's scaling rules while units that fit them wait, and cancels jobs that none need."""

import math
from collections.abc import Iterable

from pilot.model.booking import DEVICE, PARTS, demand_of
from pilot.model.fit import expected_nodes
from pilot.model.messages import Autoscale
from pilot.model.reasons import rule_misfit
from pilot.model.records import Ending, Manager, Pilot, ScalingRule, Unit
from pilot.model.states import State

from .dispatch import Dispatch
from .graph import Graph
from .pilot_load import PilotLoad
from .pilots import Pilots
from .scheduling import Scheduling
from .working_set import WorkingSet

MAX_FAILURES = 3
SURPLUS_GRACE = 10.0  # A queued job keeps its place this long after the last unit that needed it, or its idle_timeout.
# Counting the pilots that are needed takes time for each kind of unit, so with many kinds it is done less often.
_MANY_KINDS, _SECONDS_PER_KIND = 64, 0.0005

_Kinds = Iterable[tuple[int, Iterable[Unit]]]  # how many units there are of each kind, with samples


class Autoscaler:
    def __init__(
        self, working_set: WorkingSet, dispatch: Dispatch, pilots: Pilots, scheduling: Scheduling, graph: Graph
    ) -> None:
        self._working_set, self._dispatch, self._pilots = working_set, dispatch, pilots
        self._scheduling, self._graph = scheduling, graph
        self._surplus_since: dict[str, float] = {}  # by rule
        self._scaled = {uid: manager for uid, manager in working_set.managers.items() if manager.rules}
        self._due_at: dict[str, float] = {}  # by manager

    def configure(self, request: Autoscale) -> None:
        """Set the rule for one kind of pilot, replacing an earlier one for that kind. No rule drops them all."""
        manager, new = self._working_set.manager(request.manager), request.rule
        rules = []
        for rule in manager.rules if new is not None else ():
            assert new is not None
            if rule.spec.description == new.spec.description:
                new.uid, new.nodes, new.earlier = rule.uid, rule.nodes, rule.earlier + rule.launched
            else:
                rules.append(rule)
        manager.rules = (*rules, new) if new is not None else ()
        self._scaled[manager.uid], self._due_at[manager.uid] = manager, 0.0
        self._working_set.touch(manager)

    def stop(self, reason: str, only_local: bool = False) -> None:
        for manager in self._working_set.managers.values():
            for rule in manager.rules:
                if rule.spec.local or not only_local:
                    rule.stopped = reason
                    self._working_set.touch(manager)

    def share_with_new_pilots(self) -> None:
        """Offer the units in pilots' own queues again, since an autoscaled pilot has become Active for them."""
        activated, self._pilots.activated = self._pilots.activated, []
        for uid in {uid: None for pilot in activated if pilot.rule is not None for uid in pilot.serves}:
            for pilot_load in self._early_bound(self._working_set.managers[uid]):
                for unit in list(pilot_load.bound.values()):
                    if unit.manager == uid and unit.assignment is None:
                        self._dispatch.unbind(unit)

    def run(self) -> None:
        ended, self._pilots.ended = self._pilots.ended, []
        now = self._working_set.now
        for uid, manager in self._scaled.items():
            if manager.rules and (ended or now >= self._due_at.get(uid, 0.0)):
                self._run(manager, ended)

    def _run(self, manager: Manager, ended: list[Pilot]) -> None:
        loads: dict[str | None, list[PilotLoad]] = {rule.uid: [] for rule in manager.rules}
        for pilot_load in self._dispatch.pilot_loads.values():
            if pilot_load.pilot.rule in loads:
                loads[pilot_load.pilot.rule].append(pilot_load)
        for rule in manager.rules:
            self._learn_size(manager, rule, loads[rule.uid])
        if not ended and all(_is_settled(rule, loads[rule.uid]) for rule in manager.rules):
            for rule in manager.rules:
                self._surplus_since.pop(rule.uid, None)
            return
        queues = (self._dispatch.ready[manager.uid], *(each.queue for each in self._dispatch.pilot_loads.values()))
        if (kinds := sum(queue.kind_count for queue in queues)) > _MANY_KINDS:
            self._due_at[manager.uid] = self._working_set.now + kinds * _SECONDS_PER_KIND
        needed = _pilots_needed(manager, loads, self._waiting(manager))
        for rule in manager.rules:
            for pilot in ended:
                if pilot.rule == rule.uid:
                    self._count_ended(manager, rule, pilot, needed[rule.uid] > 0)
        if ended:  # A rule may have stopped, or a failure may have changed which units `_waiting` counts.
            needed = _pilots_needed(manager, loads, self._waiting(manager))
        for rule in manager.rules:
            # While the scheduler places nothing, new pilots would only idle, end and be replaced.
            self._grow(manager, rule, loads[rule.uid], 0 if manager.problem else needed[rule.uid])
            self._shrink(manager, rule, loads, needed[rule.uid])

    def _learn_size(self, manager: Manager, rule: ScalingRule, loads: list[PilotLoad]) -> None:
        for pilot in (each.pilot for each in loads if not rule.nodes):
            if pilot.live and pilot.state is State.ACTIVE and all(node.usable for node in pilot.nodes):
                rule.nodes = pilot.nodes
                self._working_set.touch(manager)

    def _early_bound(self, manager: Manager) -> list[PilotLoad]:
        """The pilots in whose own queues the manager's scheduler has left units."""
        loads = [
            each for each in self._dispatch.pilot_loads.values() if each.queue and manager.uid in each.pilot.serves
        ]
        scheduler = self._scheduling.scheduler_of(manager) if loads else None
        return loads if scheduler is not None and not scheduler.late_binding else []

    def _waiting(self, manager: Manager) -> _Kinds:
        for count, samples in self._dispatch.ready[manager.uid].kinds():
            yield count, (unit for unit in samples if not self._dispatch.actors.restarts_unasked(unit))
        # A scheduler may keep its units from a new pilot. Once one has gone unused, only those of queued jobs count.
        unused = any(rule.failures for rule in manager.rules)
        for pilot_load in self._early_bound(manager):
            if not (unused and pilot_load.node_loads):
                for count, samples in pilot_load.queue.kinds():
                    yield count, (unit for unit in samples if unit.manager == manager.uid)

    def _count_ended(self, manager: Manager, rule: ScalingRule, pilot: Pilot, needed: bool) -> None:
        """Stop the rule once several of its pilots in a row have ended without running a unit."""
        if pilot.useful:
            rule.failures = 0
        elif (pilot.state is State.FAILED and not self._met_known_fault(pilot)) or (
            pilot.state is State.DONE and needed
        ):
            rule.failures += 1
            if rule.failures >= MAX_FAILURES:
                rule.stopped = f"{rule.failures} pilots in a row ended without running a unit; the last: {pilot.reason}"
        self._working_set.touch(manager)

    def _met_known_fault(self, pilot: Pilot) -> bool:
        """Whether the pilot failed on a host that was found at fault only after its job had been submitted."""
        known = {node.host for node in pilot.nodes if node.set_aside is not None}
        for other in self._working_set.pilots.values() if pilot.failed_on else ():
            if other.rule == pilot.rule and (other.entry, other.order) < (pilot.entry, pilot.order):
                known.update(set(other.failed_on).intersection(pilot.failed_on))
        return pilot.batch and bool(known.difference(pilot.avoid))

    def _grow(self, manager: Manager, rule: ScalingRule, loads: list[PilotLoad], needed: int) -> None:
        live = [each for each in loads if each.pilot.live]
        if any(each.refused for each in live):
            return  # That pilot keeps trying, and another would be refused too.
        room = rule.max_pilots - len(loads)
        scheduler = self._scheduling.scheduler_of(manager)
        if scheduler is not None and scheduler.max_pilots is not None:
            serving = (each.pilot for each in self._dispatch.pilot_loads.values() if manager.uid in each.pilot.serves)
            room = min(room, scheduler.max_pilots - sum(pilot.live for pilot in serving))
        for _ in range(min(room, max(rule.min_pilots - len(live), needed - (len(live) - _count_active(live))))):
            if rule.can_launch:
                rule.launched += 1
                uid = f"{rule.uid}.{rule.earlier + rule.launched}"
                self._pilots.launch(Pilot(uid, None, rule.spec, serves=(manager.uid,), rule=rule.uid))
                self._working_set.touch(manager)

    def _shrink(
        self, manager: Manager, rule: ScalingRule, loads: dict[str | None, list[PilotLoad]], needed: int
    ) -> None:
        """Cancel the newest of the queued jobs that no unit needs, now or once its parents have ended."""
        live = [each for each in loads[rule.uid] if each.pilot.live]
        queued = [each.pilot for each in live if each.is_queued]
        starting = len(live) - _count_active(live) - len(queued)
        successor = bool(rule.spec.seconds) and any(each.bound for each in live if each.node_loads)
        kept = max(needed - starting, rule.min_pilots - (len(live) - len(queued)), int(successor), 0)
        if len(queued) > kept:
            blocked = [units for (uid, _), units in self._graph.blocked.items() if uid == manager.uid]
            kinds = [(len(units), [next(reversed(units.values()))]) for units in blocked]
            kept += _pilots_needed(manager, loads, kinds)[rule.uid]
        now = self._working_set.now
        if len(queued) <= kept or manager.paused:
            self._surplus_since.pop(rule.uid, None)
        elif now - self._surplus_since.setdefault(rule.uid, now) >= min(SURPLUS_GRACE, rule.spec.idle_timeout):
            del self._surplus_since[rule.uid]
            for pilot in sorted(queued, key=lambda pilot: pilot.order)[kept:]:
                self._pilots.end(pilot, Ending(State.CANCELED, "no unit needed it any more while it was queued"))


def _count_active(loads: list[PilotLoad]) -> int:
    return sum(each.pilot.live and each.pilot.state is State.ACTIVE for each in loads)


def _is_settled(rule: ScalingRule, loads: list[PilotLoad]) -> bool:
    """Whether the rule could neither launch a pilot nor cancel one, whatever waits."""
    return (len(loads) >= rule.max_pilots or not rule.can_launch) and not any(each.is_queued for each in loads)


def _pilots_needed(manager: Manager, loads: dict[str | None, list[PilotLoad]], kinds: _Kinds) -> dict[str, int]:
    """By rule, how many pilots beyond its Active ones these units would fill, as far as it can have them.

    Units go to the smallest rule that fits them. What is beyond its limit goes on to the next, unless that would leave
    GPUs unused.
    """
    room: dict[str, int] = {}
    for rule in manager.rules:
        live = [each for each in loads[rule.uid] if each.pilot.live]
        if rule.can_launch or live:
            room[rule.uid] = max(0, (rule.max_pilots if rule.can_launch else len(live)) - _count_active(live))
    rules = sorted((rule for rule in manager.rules if rule.uid in room), key=_size)
    needed = dict.fromkeys((rule.uid for rule in manager.rules), 0.0)
    # If every running unit waits for others, the pilots that they are on may never have room.
    stuck = 0 < manager.unfinished - manager.waiting <= manager.lending
    for count, samples in kinds:
        left, samples = float(count), list(samples)
        fitting = [(rule, unit) for rule in rules if (unit := _fitting(samples, rule))]
        if uses_gpus := bool(fitting) and fitting[0][1].needs.uses_gpus:
            fitting.sort(key=lambda each: not _size(each[0])[0])  # Those that are known to have GPUs come first.
        for rule, unit in fitting:
            if uses_gpus or stuck or _size(rule)[0] <= _size(fitting[0][0])[0]:
                share = _share(unit, rule)
                taken = min(left * share, room[rule.uid] - needed[rule.uid])
                needed[rule.uid] += taken
                if (left := left - taken / share) < 0.5:
                    break
        if all(needed[uid] >= most for uid, most in room.items()):
            break
    return {uid: math.ceil(round(pilots, 9)) for uid, pilots in needed.items()}


def _fitting(samples: list[Unit], rule: ScalingRule) -> Unit | None:
    return next((unit for unit in samples if rule_misfit(unit, rule) is None), None)


def _size(rule: ScalingRule) -> tuple[int, int, int]:
    """The GPUs, cores and memory of a rule's pilots. Until one has reported, only the GPUs that it asks for count."""
    nodes = rule.nodes or expected_nodes(rule.spec)
    gpus = sum(len(node.gpus) for node in nodes) if rule.nodes or rule.spec.gpus else 0
    return gpus, sum(node.cores for node in nodes), sum(node.memory for node in nodes)


def _share(unit: Unit, rule: ScalingRule) -> float:
    """The fraction of a pilot that the unit takes, by its scarcest resource. It is tiny while the size is unknown."""
    nodes, demand = rule.nodes or expected_nodes(rule.spec), demand_of(unit.needs, rule.spec.slots_per_gpu)
    return max(
        1e-8,
        demand.cores / PARTS / sum(node.cores for node in nodes),
        demand.memory / max(1, sum(node.memory for node in nodes)),
        demand.devices * demand.share / DEVICE / max(1, sum(len(node.gpus) for node in nodes)),
    )
