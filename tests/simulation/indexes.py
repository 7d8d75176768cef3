"""Holds the service's indexes to what a look at every node, kind and manager would find."""

from pilot.model.booking import demand_of
from pilot.model.fit import misfit, nodes_of
from pilot.model.records import family_of
from pilot.model.states import FINAL
from pilot.service.rules.dispatch import Dispatch
from pilot.service.rules.node_index import free_cores

from .oracle import require


def check_indexes(rules, seen):
    working_set, dispatch = rules.working_set, rules.dispatch
    unfinished = [unit for unit in working_set.units.values() if unit.state not in FINAL]
    seen["a manager rested"] += len(dispatch.ready) < len(working_set.managers)
    for manager in working_set.managers.values():
        require(manager.uid in dispatch.ready or not (manager.holds or manager.problem), "a manager rests too soon")
    for pilot_load in dispatch.pilot_loads.values():
        cores = sum(max(0, each.free.cores) for each in pilot_load.usable)
        require(pilot_load.index.total(free_cores) == cores, "an index is out of date")
        for unit in {unit.profile: unit for unit in unfinished if unit.assignment is None}.values():
            _check_unit(pilot_load, unit, working_set.now, seen)


def check_runs_of_orders(monkeypatch, seen):
    """Each unit that follows another onto an agent's queue must pass the checks that it is spared."""
    queue_behind, order = Dispatch.queue_behind, Dispatch._order

    def checked_order(dispatch, unit, pilot_load, assignment):
        now, seen["ordered in a run"] = dispatch._working_set.now, seen["ordered in a run"] + 1
        allowed = pilot_load.fits(unit, now) and pilot_load.queue_place(unit, now) == assignment.places
        require(allowed and not pilot_load.free_places(unit, now), "a run of orders goes too far", unit)
        order(dispatch, unit, pilot_load, assignment)

    def checked_run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Dispatch, "_order", checked_order)
            queue_behind(*arguments)

    monkeypatch.setattr(Dispatch, "queue_behind", checked_run)


def _check_unit(pilot_load, unit, now, seen):
    pilot, needs, nodes, index = pilot_load.pilot, unit.needs, pilot_load.usable, pilot_load.index
    allowed = [node for node in nodes_of(pilot) if node.host not in needs.avoid]
    suits = misfit(needs, pilot.uid, pilot.spec, allowed) is None
    if any(each.needs.is_replica for each in pilot_load.bound.values()):  # They take their room for good.
        suits = suits and pilot_load.suits(unit)
    require(pilot_load.suits(unit) == suits, "a unit is judged unlike its family", unit)
    if not (suits and nodes):
        return
    demand, family = demand_of(needs, pilot.spec.slots_per_gpu), family_of(unit.profile)
    with_room = {each for each in nodes if each.free.find(demand) is not None}
    require(with_room <= set(index.with_room(demand)), "an index is out of date", unit)
    in_line = {each for each in nodes if each.places_in_line(family, now)}
    require(in_line == set(index.with_place_in_line(family, now)), "an index is out of date", unit)
    if needs.memory > pilot_load.memory_for(unit, now):
        seen["passed over for its memory"] += 1
        could_start = pilot_load.free_places(unit, now) or pilot_load.queue_place(unit, now)
        require(not could_start, "a unit that could start is passed over", unit)
    forecasts = {each: each.forecast(demand) for each in nodes if each.node.host not in needs.avoid}
    if times := [when for when, free in forecasts.values() if free.find(demand) is not None]:
        require(forecasts[index.soonest(demand, needs.avoid)][0] == min(times), "an index is out of date", unit)
