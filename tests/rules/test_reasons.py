import pytest

from pilot.model import messages as m
from pilot.model.reasons import why_stalled, why_waiting
from pilot.model.records import Need, PilotSpec, ScalingRule
from pilot.service.rules.events import JobSeen, LaunchFailed
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness


@pytest.fixture
def harness():
    return Harness(raise_insufficient=False)


def waiting(harness, uid):
    return why_waiting(
        harness[uid],
        harness.manager,
        harness.working_set.pilots,
        harness.working_set.units.get,
        harness.working_set.now,
    )


def stalled(harness, *uids):
    working_set = harness.working_set
    return why_stalled(
        [harness[uid] for uid in uids], working_set.managers, working_set.pilots, working_set.units.get, working_set.now
    )


def spawn(harness, parents):
    units = [new_unit(uid, MANAGER, parents=((parent, Need.DONE),)) for uid, parent in parents.items()]
    harness.request(m.SubmitUnits(units, background=True))


def test_each_wait_on_the_way_to_a_slot(harness):
    harness.submit("a", "b", "c")
    assert "has no live pilot" in waiting(harness, "a") and waiting(harness, "a") in stalled(harness, "a")
    harness.add_pilot("p", active=False)
    harness.handle_event(JobSeen("p", False, "Resources"))
    assert (waiting(harness, "a"), stalled(harness, "a")) == ("waits for a pilot to become Active (p: Resources)", None)
    harness.activate("p")
    harness.start("a")
    harness.submit("child", parents=(("a", Need.FAILED),))
    assert [waiting(harness, uid) for uid in ("a", "b", "c", "child")] == [
        None,
        "waits for free slots; a place is held for it on p",
        "waits for free slots",
        "waits for a to fail",
    ]


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"cores": 3}, "has cores=2 on one node, and the unit needs cores=3"),
        ({"cores": 5, "mpi": True}, "has cores=4, and the unit needs cores=5"),
        ({"memory": 5 << 30}, "has memory=4G on one node, and the unit needs memory=5G"),
        ({"gpus": 2}, "has gpus=1 on one node, and the unit needs gpus=2"),
        ({"gpu_memory": 9 << 30}, "gpu_memory=8G"),
        ({"gpu_slots": 2}, "has slots_per_gpu=1"),
        ({"kernel": "blast"}, "has no kernel 'blast'"),
        ({"pilot": "q"}, "is not the pilot 'q'"),
        ({"estimate": 100}, "has 60 s for units, and the unit's estimate asks for 100 s"),
    ],
)
def test_a_unit_that_fits_no_pilot_says_why_and_stalls_its_children(harness, needs, words):
    harness.add_pilot("p", cores=4, nodes=2, memory=8 << 30, gpus=2, seconds=60)
    harness.submit("u", **needs)
    harness.submit("child", parents=(("u", Need.FINAL),))
    harness.submit("fine")
    assert words in waiting(harness, "u")
    assert stalled(harness, "child") == f"u cannot run: {waiting(harness, 'u')}"
    assert stalled(harness, "u", "fine") is None


def test_a_cycle_is_named(harness):
    harness.add_pilot("p")
    spawn(harness, {"outside": "a", "a": "b", "b": "a", "itself": "itself"})
    assert stalled(harness, "outside") == "these units wait for each other: a -> b -> a"
    assert stalled(harness, "itself") == "these units wait for each other: itself -> itself"


def test_a_missing_name_stalls_only_once_no_unit_could_still_submit_it(harness):
    harness.add_pilot("p", active=False)
    harness.submit("spawner")
    spawn(harness, {"u": "T[0]"})
    assert (waiting(harness, "u"), stalled(harness, "u")) == ("waits for T[0], which has not been submitted", None)
    harness.activate("p")
    assert stalled(harness, "u") is None
    harness.end("spawner")
    assert stalled(harness, "u") == "u waits for T[0], which was never submitted"


def test_the_root_of_a_long_chain_is_found(harness):
    harness.add_pilot("p")
    spawn(harness, {f"u{at + 1}": f"u{at}" for at in range(10_000)})
    assert stalled(harness, *reversed(harness.working_set.units)) == "u1 waits for u0, which was never submitted"


def test_an_autoscaler_counts_as_a_coming_pilot_until_it_stops(harness):
    harness.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(), 1)))
    harness.submit("u")
    for number in (1, 2, 3):
        assert stalled(harness, "u") is None
        harness.handle_event(LaunchFailed(f"rule.{number}", "invalid account"))
    assert "autoscaling stopped" in stalled(harness, "u") and "invalid account" in stalled(harness, "u")
