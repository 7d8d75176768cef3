import pytest

from pilot.model import messages as m
from pilot.model.reasons import why_stalled, why_waiting
from pilot.model.records import Need, PilotSpec, ScalingRule
from pilot.service.rules.events import JobSeen, LaunchFailed
from tests.simulation.machine import new_unit

from .desk import MANAGER, Desk


@pytest.fixture
def desk():
    return Desk(raise_insufficient=False)


def waiting(desk, uid):
    return why_waiting(desk[uid], desk.manager, desk.ledger.pilots, desk.ledger.units.get, desk.ledger.now)


def stalled(desk, *uids):
    ledger = desk.ledger
    return why_stalled([desk[uid] for uid in uids], ledger.managers, ledger.pilots, ledger.units.get, ledger.now)


def spawn(desk, parents):
    units = [new_unit(uid, MANAGER, parents=((parent, Need.DONE),)) for uid, parent in parents.items()]
    desk.request(m.SubmitUnits(units, background=True))


def test_each_wait_on_the_way_to_a_slot(desk):
    desk.submit("a", "b", "c")
    assert "has no live pilot" in waiting(desk, "a") and waiting(desk, "a") in stalled(desk, "a")
    desk.add_pilot("p", active=False)
    desk.hear(JobSeen("p", False, "Resources"))
    assert (waiting(desk, "a"), stalled(desk, "a")) == ("waits for a pilot to become Active (p: Resources)", None)
    desk.activate("p")
    desk.start("a")
    desk.submit("child", parents=(("a", Need.FAILED),))
    assert [waiting(desk, uid) for uid in ("a", "b", "c", "child")] == [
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
def test_a_unit_that_fits_no_pilot_says_why_and_stalls_its_children(desk, needs, words):
    desk.add_pilot("p", cores=4, nodes=2, memory=8 << 30, gpus=2, seconds=60)
    desk.submit("u", **needs)
    desk.submit("child", parents=(("u", Need.FINAL),))
    desk.submit("fine")
    assert words in waiting(desk, "u")
    assert stalled(desk, "child") == f"u cannot run: {waiting(desk, 'u')}"
    assert stalled(desk, "u", "fine") is None


def test_a_cycle_is_named(desk):
    desk.add_pilot("p")
    spawn(desk, {"outside": "a", "a": "b", "b": "a", "itself": "itself"})
    assert stalled(desk, "outside") == "these units wait for each other: a -> b -> a"
    assert stalled(desk, "itself") == "these units wait for each other: itself -> itself"


def test_a_missing_name_stalls_only_once_no_unit_could_still_submit_it(desk):
    desk.add_pilot("p", active=False)
    desk.submit("spawner")
    spawn(desk, {"u": "T[0]"})
    assert (waiting(desk, "u"), stalled(desk, "u")) == ("waits for T[0], which has not been submitted", None)
    desk.activate("p")
    assert stalled(desk, "u") is None
    desk.end("spawner")
    assert stalled(desk, "u") == "u waits for T[0], which was never submitted"


def test_the_root_of_a_long_chain_is_found(desk):
    desk.add_pilot("p")
    spawn(desk, {f"u{at + 1}": f"u{at}" for at in range(10_000)})
    assert stalled(desk, *reversed(desk.ledger.units)) == "u1 waits for u0, which was never submitted"


def test_an_autoscaler_counts_as_a_coming_pilot_until_it_stops(desk):
    desk.request(m.Autoscale(MANAGER, ScalingRule("rule", PilotSpec(), 1)))
    desk.submit("u")
    for number in (1, 2, 3):
        assert stalled(desk, "u") is None
        desk.hear(LaunchFailed(f"rule.{number}", "invalid account"))
    assert "autoscaling stopped" in stalled(desk, "u") and "invalid account" in stalled(desk, "u")
