"""Units stay off pilots whose agents lack a feature that they require."""

from pilot.model import messages as m
from pilot.model.features import SUPPORTED
from pilot.model.reasons import why_waiting
from pilot.model.records import Node, PilotSpec, ScalingRule
from pilot.model.states import State
from pilot.service.rules.events import Launched
from tests.simulation.machine import new_unit

from .desk import MANAGER, Desk, ran


def report_in(desk, pilot, *features_by_node):
    desk.hear(Launched(pilot, "job", "/sandboxes"))
    orders = []
    for index, features in enumerate(features_by_node):
        node = Node(index, f"node{index}", 1, 1, 1 << 30, features=features)
        orders += desk.report(m.Hello(pilot, node, len(features_by_node), 0, None), f"{pilot}/{index}")
    return orders


def test_a_unit_leaves_a_pilot_that_turns_out_to_lack_a_feature_and_runs_on_one_that_has_it():
    desk = Desk("round_robin")
    desk.add_pilot("old", cores=2, nodes=2, active=False)
    desk.submit("u", requires=SUPPORTED)
    assert desk["u"].pilot == "old"
    assert ran(report_in(desk, "old", SUPPORTED, ())) == []
    why = why_waiting(desk["u"], desk.manager, desk.ledger.pilots, desk.ledger.units.get, 0)
    assert "old runs an earlier version of Pilot, which lacks feature_checks" in why
    assert "start a new pilot, with a current Pilot installed on node1" in why
    assert ran(desk.submit("plain")) == ["plain"]
    desk.add_pilot("new", active=False)
    assert ran(report_in(desk, "new", (*SUPPORTED, "of_a_later_version"))) == ["u"]
    assert desk["u"].pilot == "new"


def test_a_unit_is_refused_if_every_pilot_lacks_its_feature():
    desk = Desk()
    desk.add_pilot("p", active=False)
    report_in(desk, "p", SUPPORTED)
    desk.try_request(m.SubmitUnits([new_unit("u", MANAGER, requires=("of_a_later_version",))]))
    assert "p runs an earlier version of Pilot, which lacks of_a_later_version" in desk.refusal.message


def test_an_autoscaler_launches_a_new_pilot_although_its_last_one_lacked_the_feature():
    desk = Desk()
    desk.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=1), max_pilots=2, min_pilots=1)))
    report_in(desk, "rule.1", ())
    assert ran(desk.submit("u", requires=SUPPORTED)) == []
    assert desk["rule.2"].state is State.LAUNCHING
    assert ran(report_in(desk, "rule.2", SUPPORTED)) == ["u"]
