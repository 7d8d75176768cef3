"""Launches pilots under a manager's scaling rules while units that fit them are waiting."""

import math

from pilot.model.booking import DEVICE, PARTS, demand_of
from pilot.model.fit import expected_nodes
from pilot.model.messages import Autoscale
from pilot.model.reasons import rule_misfit
from pilot.model.records import Manager, Pilot, ScalingRule, Unit
from pilot.model.states import State

from .dispatch import Dispatch
from .pilots import Pilots
from .working_set import WorkingSet

MAX_FAILURES = 3


class Autoscaler:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, pilots: Pilots) -> None:
        self._working_set, self._dispatch, self._pilots = working_set, dispatch, pilots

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
        self._working_set.touch(manager)

    def stop(self, reason: str, only_local: bool = False) -> None:
        for manager in self._working_set.managers.values():
            for rule in manager.rules:
                if rule.spec.local or not only_local:
                    rule.stopped = reason
                    self._working_set.touch(manager)

    def run(self) -> None:
        ended, self._pilots.ended = self._pilots.ended, []
        for manager in self._working_set.managers.values():
            for rule in manager.rules:
                for pilot in ended:
                    if pilot.rule == rule.uid:
                        self._count_ended(manager, rule, pilot)
                if rule.can_launch:
                    self._scale(manager, rule)

    def _count_ended(self, manager: Manager, rule: ScalingRule, pilot: Pilot) -> None:
        """Stop the rule once several of its pilots in a row have ended without running a unit."""
        if pilot.useful:
            rule.failures = 0
        elif pilot.state is State.FAILED or (pilot.state is State.DONE and self._pilots_needed(manager, rule)):
            rule.failures += 1
            if rule.failures >= MAX_FAILURES:
                rule.stopped = f"{rule.failures} pilots in a row ended without running a unit; the last: {pilot.reason}"
        self._working_set.touch(manager)

    def _scale(self, manager: Manager, rule: ScalingRule) -> None:
        pilots = [
            pilot_load.pilot for pilot_load in self._dispatch.pilot_loads.values() if pilot_load.pilot.rule == rule.uid
        ]
        live = [pilot for pilot in pilots if pilot.live]
        active = [pilot for pilot in live if pilot.state is State.ACTIVE]
        if active and not rule.nodes:
            rule.nodes = active[0].nodes
            self._working_set.touch(manager)
        if len(pilots) >= rule.max_pilots:
            return
        # While the scheduler places nothing, new pilots would only idle, end and be replaced.
        demand = 0 if manager.problem else self._pilots_needed(manager, rule)
        wanted = max(rule.min_pilots - len(live), demand - (len(live) - len(active)))
        for _ in range(min(wanted, rule.max_pilots - len(pilots))):
            if rule.can_launch:
                rule.launched += 1
                uid = f"{rule.uid}.{rule.earlier + rule.launched}"
                self._pilots.launch(Pilot(uid, None, rule.spec, serves=(manager.uid,), rule=rule.uid))
                self._working_set.touch(manager)

    def _pilots_needed(self, manager: Manager, rule: ScalingRule) -> int:
        """How many of the rule's pilots the waiting units would fill. The count stops once it reaches `max_pilots`."""
        pilots = 0.0
        for count, sample in self._dispatch.ready[manager.uid].kinds():
            wanted = (unit for unit in sample if not self._dispatch.actors.restarts_unasked(unit))
            if unit := next((unit for unit in wanted if rule_misfit(unit, rule) is None), None):
                pilots += count * _share(unit, rule)
                if pilots >= rule.max_pilots:
                    break
        return math.ceil(round(pilots, 9))


def _share(unit: Unit, rule: ScalingRule) -> float:
    """The fraction of a pilot that the unit takes, by its scarcest resource. It is tiny while the size is unknown."""
    nodes, demand = rule.nodes or expected_nodes(rule.spec), demand_of(unit.needs, rule.spec.slots_per_gpu)
    return max(
        1e-8,
        demand.cores / PARTS / sum(node.cores for node in nodes),
        demand.memory / max(1, sum(node.memory for node in nodes)),
        demand.devices * demand.share / DEVICE / max(1, sum(len(node.gpus) for node in nodes)),
    )
