"""Units stay off pilots whose agents lack a feature that they require."""

from pilot.model import messages as m
from pilot.model.features import SUPPORTED
from pilot.model.reasons import why_waiting
from pilot.model.records import Node, PilotSpec, ScalingRule
from pilot.model.states import State
from pilot.service.rules.events import Launched
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran


def report_in(harness, pilot, *features_by_node):
    harness.handle_event(Launched(pilot, "job", "/sandboxes"))
    orders = []
    for index, features in enumerate(features_by_node):
        node = Node(index, f"node{index}", 1, 1, 1 << 30, features=features)
        orders += harness.report(m.Hello(pilot, node, len(features_by_node), 0, None), f"{pilot}/{index}")
    return orders


def test_a_unit_leaves_a_pilot_that_turns_out_to_lack_a_feature_and_runs_on_one_that_has_it():
    harness = Harness("round_robin")
    harness.add_pilot("old", cores=2, nodes=2, active=False)
    harness.submit("u", requires=SUPPORTED)
    assert harness["u"].pilot == "old"
    assert ran(report_in(harness, "old", SUPPORTED, ())) == []
    why = why_waiting(harness["u"], harness.manager, harness.working_set.pilots, harness.working_set.units.get, 0)
    assert f"old runs an earlier version of Pilot, which lacks {', '.join(sorted(SUPPORTED))}" in why
    assert "start a new pilot, with a current Pilot installed on node1" in why
    assert ran(harness.submit("plain")) == ["plain"]
    harness.add_pilot("new", active=False)
    assert ran(report_in(harness, "new", (*SUPPORTED, "of_a_later_version"))) == ["u"]
    assert harness["u"].pilot == "new"


def test_a_unit_is_refused_if_every_pilot_lacks_its_feature():
    harness = Harness()
    harness.add_pilot("p", active=False)
    report_in(harness, "p", SUPPORTED)
    harness.try_request(m.SubmitUnits([new_unit("u", MANAGER, requires=("of_a_later_version",))]))
    assert "p runs an earlier version of Pilot, which lacks of_a_later_version" in harness.refusal.message


def test_an_autoscaler_launches_a_new_pilot_although_its_last_one_lacked_the_feature():
    harness = Harness()
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(cores=1), max_pilots=2, min_pilots=1)))
    report_in(harness, "rule.1", ())
    assert ran(harness.submit("u", requires=SUPPORTED)) == []
    assert harness["rule.2"].state is State.LAUNCHING
    assert ran(report_in(harness, "rule.2", SUPPORTED)) == ["u"]
