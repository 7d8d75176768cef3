import cProfile
import sys
from random import Random

import pytest

from pilot.model import messages as m
from pilot.model.records import Manager, Need, Pilot, PilotSpec
from pilot.model.scheduler import Scheduler
from tests.simulation.machine import new_unit

from .harness import MANAGER, Cluster, Harness, ran


def pilots_of(harness, uids):
    return "".join(harness[uid].pilot or "-" for uid in uids)


def test_round_robin_binds_at_once_in_turn_among_the_pilots_that_fit():
    harness = Harness("round_robin")
    harness.add_pilot("p")
    harness.add_pilot("q", cores=2, active=False)
    assert ran(harness.submit(*"abcd")) == ["a"]
    harness.submit(*"ef", cores=2)
    assert pilots_of(harness, "abcdef") == "pqpqqq" and harness.manager.waiting == 0
    assert ran(harness.activate("q")) == ["b", "d"]
    harness.lose("q")
    assert pilots_of(harness, "abcdef") == "pppp--"


def test_direct_submission_serves_one_live_pilot():
    harness = Harness("direct_submission")
    harness.add_pilot("p")
    harness.request(m.SubmitPilots([Pilot("q", None, PilotSpec())]))
    harness.try_request(m.AddPilots(MANAGER, ["q"]))
    assert "serves 1 pilot" in harness.refusal.message
    harness.submit(*"ab")
    assert pilots_of(harness, "ab") == "pp"
    harness.lose("p")
    harness.request(m.AddPilots(MANAGER, ["q"]))
    assert pilots_of(harness, "ab") == "qq"


def test_backfilling_binds_late_by_priority_then_age():
    harness = Harness()
    harness.add_pilot("p", active=False)
    harness.submit("old", "young")
    harness.submit("urgent", priority=1)
    assert harness.manager.waiting == 3
    assert [ran(harness.activate("p")), ran(harness.end("urgent")), ran(harness.end("old"))] == [
        ["urgent"],
        ["old"],
        ["young"],
    ]


def test_backfilling_lets_pass_only_what_cannot_delay_the_first_blocked_unit():
    harness = Harness()
    harness.add_pilot("p", cores=5)
    harness.submit("running", cores=2, estimate=10)
    assert harness.submit("wide", cores=4) == [] and harness.manager.holds == {"wide": "p"}
    assert ran(harness.submit("beside", "long", estimate=20)) == ["beside"]
    assert harness.submit("unknown") == []
    assert ran(harness.submit("short", estimate=9)) == ["short"]
    harness.end("short")
    assert ran(harness.end("running")) == ["wide"]


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_no_place_is_held_behind_a_reservation_or_a_unit_that_waits_for_others(scheduler):
    harness = Harness(scheduler)
    harness.add_pilot("p", cores=2, gpus=1)
    harness.submit("reserved", held_by="script")
    harness.submit("outer", gpus=1)
    harness.start("outer")
    harness.report(m.Lending("outer", 1, True))
    assert harness.submit("wide", cores=2) == harness.submit("rival", gpus=1) == []
    assert ran(harness.submit("inner")) == ["inner"]


def test_no_place_is_held_that_would_come_free_too_late():
    harness = Harness()
    harness.add_pilot("p", cores=2, seconds=60)
    harness.submit("running", estimate=40)
    harness.submit("wide", cores=2, estimate=30)
    assert ran(harness.submit("narrow", estimate=50)) == ["narrow"]


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_a_step_costs_the_same_however_many_different_units_wait(scheduler):
    def calls(kinds):
        harness = Harness(scheduler)
        harness.add_pilot("p")
        harness.request(m.SubmitUnits([new_unit(f"u{at}", MANAGER, memory=at) for at in range(kinds)]))
        harness.apply("p/0", [harness.ending("u0")])
        with cProfile.Profile() as profile:
            assert ran(harness.rules.decide().orders["p/0"]) == ["u1"]
        return sum(each.callcount for each in profile.getstats())

    assert calls(3000) < 1.1 * calls(100)


def test_units_that_fit_nowhere_hold_up_no_others():
    harness = Harness(raise_insufficient=False)
    harness.add_pilot("p")
    harness.request(m.SubmitUnits([new_unit(f"u{at}", MANAGER, cores=2 + at) for at in range(600)]))
    assert ran(harness.submit("fine")) == ["fine"]


def test_backfilling_sends_a_child_to_its_parents_pilot():
    harness = Harness()
    harness.add_pilot("p")
    harness.add_pilot("q")
    harness.submit("a", "b")
    harness.submit("child", parents=(("b", Need.RESULT),))
    harness.end("a")
    harness.end("b")
    assert harness["child"].pilot == harness["b"].pilot


def test_managers_that_share_a_pilot_are_served_by_age():
    harness = Harness()
    harness.add_pilot("p")
    harness.request(m.PutManager(Manager("other", "backfilling")))
    harness.request(m.AddPilots("other", ["p"]))
    harness.submit("first")
    harness.request(m.SubmitUnits([new_unit("second", "other")]))
    harness.submit("third")
    assert ran(harness.end("first")) == ["second"]


def test_a_users_scheduler_sees_its_pilots_come_and_go():
    events = []

    class ByMetadata(Scheduler):
        def schedule(self, units, pilots):
            return [(unit, pilot) for unit in units for pilot in pilots if unit.metadata["to"] == pilot.name]

        def pilot_added(self, pilot):
            events.append((pilot.uid, pilot.cores))

        def pilot_removed(self, pilot_id):
            events.append(pilot_id)

    harness = Harness(ByMetadata)
    harness.add_pilot("p", name="here")
    harness.add_pilot("q", cores=2, name="there")
    harness.submit("u", metadata=b'{"to": "there"}')
    harness.lose("p")
    assert harness["u"].pilot == "q" and events == [("p", 1), ("q", 2), "p"]


@pytest.mark.parametrize(
    ("propose", "complaint"),
    [
        (lambda unit, pilots: 1 / 0, "ZeroDivisionError"),
        (lambda unit, pilots: sys.exit(1), "SystemExit"),
        (lambda unit, pilots: [None], "must yield (unit, pilot) pairs"),
        (lambda unit, pilots: [(unit.uid, pilots[0].uid)], "must yield (unit, pilot) pairs"),
        (lambda unit, pilots: [(unit, pilots[0])], "where it does not fit"),
        (lambda unit, pilots: [(unit, pilots[1])] * 2, "which is not waiting"),
    ],
)
def test_a_failing_scheduler_stalls_only_its_own_manager_and_is_tried_again(propose, complaint):
    class Faulty(Scheduler):
        mended = False

        def schedule(self, units, pilots):
            return [(unit, pilots[1]) for unit in units] if self.mended else propose(next(iter(units)), pilots)

    harness = Harness(Faulty)
    harness.add_pilot("small")
    harness.add_pilot("large", cores=4)
    harness.submit("u", "v", cores=2)
    assert complaint in harness.manager.problem and harness["v"].pilot is None
    harness.request(m.PutManager(Manager("other", "round_robin")))
    harness.request(m.AddPilots("other", ["small"]))
    assert ran(harness.request(m.SubmitUnits([new_unit("w", "other")]))) == ["w"]
    Faulty.mended = True
    assert "v" in ran(harness.wait(2)) and harness.manager.problem is None


@pytest.mark.parametrize("attached", [False, True])
def test_a_scheduler_that_leaves_idle_pilots_idle_is_reported(attached):
    class Declining(Scheduler):
        def schedule(self, units, pilots):
            return None

    harness = Harness(Declining)
    harness.add_pilot("p")
    harness.submit("u")
    harness.wait(5, attached=attached)
    assert harness.manager.problem is None
    harness.wait(6, attached=attached)
    assert "places no unit although its pilots are idle" in harness.manager.problem


def test_backfilling_beats_round_robin_on_unequal_pilots():
    def makespan(scheduler):
        cluster, random = Cluster(scheduler), Random(1)
        cluster.add_pilot("small", cores=2)
        cluster.add_pilot("large", cores=8)
        cluster.request(m.SubmitUnits([new_unit(f"u{at}", MANAGER, random.uniform(1, 10)) for at in range(200)]))
        return cluster.run()

    assert makespan("backfilling") < 0.5 * makespan("round_robin")


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
@pytest.mark.parametrize(("seconds", "estimated"), [(0.01, False), (1, False), (1, True)])
def test_an_all_core_unit_starts_amid_a_stream_of_one_core_units(scheduler, seconds, estimated):
    cluster, random = Cluster(scheduler), Random(1)
    cluster.add_pilot("p", cores=4)
    for at in range(400):  # they come a little faster than they are done
        length = seconds * random.uniform(0.5, 1.5)
        unit = new_unit(f"u{at}", MANAGER, length, **({"estimate": length} if estimated else {}))
        cluster.later(at * seconds / 5, cluster.request, m.SubmitUnits([unit]))
    cluster.later(10 * seconds, cluster.request, m.SubmitUnits([new_unit("wide", MANAGER, cores=4)]))
    cluster.run()
    older_ones_ended = max(cluster.processes[f"u{at}"].stopped for at in range(51))
    assert cluster.processes["wide"].started < older_ones_ended + 0.1


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
@pytest.mark.parametrize("gpu_seconds", [0.1, 10])
def test_cpu_units_pass_a_gpu_backlog(scheduler, gpu_seconds):
    cluster = Cluster(scheduler)
    cluster.add_pilot("p", cores=4, gpus=1)
    cluster.submit(*(f"gpu{at}" for at in range(200)), seconds=gpu_seconds, gpus=1)
    cluster.later(5, lambda: cluster.submit(*"abc"))
    cluster.run()
    assert max(cluster.processes[uid].started for uid in "abc") < 5.05


@pytest.mark.parametrize("overrun", [0, 0.02])
def test_backfilling_keeps_cores_busy_and_its_promise_to_the_first_blocked_unit(overrun):
    cluster, random, promises = Cluster(latency=0.005), Random(1), {}
    for uid in "pqrs":
        cluster.add_pilot(uid, cores=16)
    work = [(random.uniform(0.2, 2), random.choice([1, 2, 4, 8])) for _ in range(1500)]
    units = [new_unit(f"u{at}", MANAGER, s + overrun, cores=cores, estimate=s) for at, (s, cores) in enumerate(work)]
    cluster.request(m.SubmitUnits(units))

    def note_promises():
        for uid, pilot in cluster.manager.holds.items():
            ((node_load, demand),) = cluster.rules.dispatch.pilot_loads[pilot].soonest(cluster[uid])
            promises.setdefault(uid, max(cluster.working_set.now, node_load.forecast(demand)[0]))

    for tenth in range(900):
        cluster.later(tenth / 10, note_promises)
    assert sum(seconds * cores for seconds, cores in work) / (64 * cluster.run()) >= 0.955
    assert len(promises) > 100
    assert max(cluster.processes[uid].started - due for uid, due in promises.items()) < overrun + 0.03


def test_a_unit_costs_the_same_however_many_pilots_have_room():
    def calls(pilots):
        harness = Harness()
        for at in range(pilots):
            harness.add_pilot(f"p{at}", cores=512 // pilots)
        harness.apply("client", [m.SubmitUnits([new_unit(f"u{at}", MANAGER) for at in range(512)])])
        with cProfile.Profile() as profile:
            assert len(harness.rules.decide().orders) == pilots
        return sum(each.callcount for each in profile.getstats())

    assert calls(128) < 1.5 * calls(4)


@pytest.mark.parametrize("brief", [300, 333, 1000])
def test_long_units_queued_behind_brief_ones_leave_no_core_idle_for_two_seconds(brief):
    cluster = Cluster()
    for pilot in "pq":
        cluster.add_pilot(pilot, cores=2)
    lengths = [0.002] * brief + [100, 0.002, 100, 0.002, 100, 0.002, 100]  # so that one pilot is dealt the long ones
    cluster.request(m.SubmitUnits([new_unit(f"u{at}", MANAGER, length) for at, length in enumerate(lengths)]))
    assert cluster.run() < brief * 0.002 / 4 + 2 + 100
