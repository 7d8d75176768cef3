"""Hosts on which units fail that succeed elsewhere."""

from collections import Counter
from random import Random

import pytest

from pilot.model import messages as m
from pilot.model.reasons import why_stalled
from pilot.model.records import Need, PilotSpec, ScalingRule
from pilot.service.rules.bad_nodes import MAX_EXTRA_TRIES, PAUSE, REMEMBERED_FOR
from pilot.service.rules.events import JobGone, Launched
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness


def on_bad_hosts(unit, host):
    return host.startswith("bad")


class Site(Harness):
    """A try for which `fails(unit, host)` holds takes a tenth of a second, and any other takes one."""

    def __init__(self, *pilots, fails=on_bad_hosts, cores=2, scheduler="backfilling", **spec):
        super().__init__(scheduler)
        self.fails, self.tries, self._running = fails, Counter(), {}
        for number, hosts in enumerate(pilots):
            self.add_pilot(f"p{number}", cores * len(hosts), hosts=hosts, **spec)

    def many(self, count, prefix="u", **fields):
        self.submit(*(f"{prefix}{number}" for number in range(count)), **fields)

    def host_of(self, unit):
        return self[unit.pilot].nodes[unit.assignment.places[0].node].host

    def run(self, seconds=200, each_step=lambda: None):
        """Return how many units are in each state."""
        for _ in range(int(seconds * 10)):
            for unit in [unit for unit in self.working_set.units.values() if unit.assignment is not None]:
                if (key := (unit.uid, unit.attempt)) not in self._running:
                    failing = self.fails(unit, host := self.host_of(unit))
                    self._running[key] = failing, self.working_set.now + (0 if failing else 0.95)
                    self.tries[host] += 1
                elif self._running[key][1] <= self.working_set.now:
                    cause = m.Cause.FAILED if self._running[key][0] else m.Cause.SUCCEEDED
                    self.apply("agent", [self.ending(unit.uid, cause, 0.2)])
            self.wait(0.1)
            each_step()
            if not self.manager.unfinished:
                break
        return dict(self.manager.counts)

    @property
    def set_aside(self):
        return {node.host for pilot in self.working_set.pilots.values() for node in pilot.nodes if node.set_aside}


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("pilots", [[["good", "bad"]], [["bad"], ["good"]], [["bad1", "bad2", "good"]]], ids=str)
def test_a_bad_node_is_set_aside_and_costs_no_unit(pilots, retries, scheduler):
    site = Site(*pilots, scheduler=scheduler)
    site.many(100, retries=retries)
    assert site.run() == {"Done": 100}
    bad = {host for hosts in pilots for host in hosts} - {"good"}
    assert site.set_aside == bad and site.tries["good"] == 100 and all(site.tries[host] < 15 for host in bad)


def test_failures_on_a_bad_node_spend_no_retry():
    def fails(unit, host):
        return host == "bad" or (site.set_aside and unit.tries == 1 and site[unit.attempts[0].pilot].uid == "wide")

    site = Site(["good"], fails=fails)
    site.add_pilot("wide", 16, hosts=["bad"])
    site.many(30, retries=1)
    assert (site.run(), site.set_aside) == ({"Done": 30}, {"bad"})
    assert max(unit.tries for unit in site.working_set.units.values()) == 3


@pytest.mark.parametrize("restarts", [False, True])
def test_a_node_that_goes_bad_later_is_found_too(restarts):
    site = Site(["good", "worn"], fails=lambda unit, host: host == "worn" and site.working_set.now > 10)
    site.many(100)
    assert site.run(10.45) and not site.set_aside
    if restarts:
        site.restart()
    assert (site.run(), site.set_aside) == ({"Done": 100}, {"worn"})


def test_broken_gpus_are_found_although_other_units_succeed_there():
    site = Site(["good", "worn"], fails=lambda unit, host: host == "worn" and unit.needs.gpus, cores=3, gpus=2)
    site.many(30, "gpu", gpus=1)
    site.many(60, "cpu")
    assert (site.run(), site.set_aside) == ({"Done": 90}, {"worn"})


@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("hosts", [["a"], ["a", "b"], ["a", "b", "c", "d"]], ids=len)
def test_no_node_is_blamed_for_units_that_fail_everywhere(hosts, retries):
    site = Site(hosts, fails=lambda unit, host: True)
    site.many(100, retries=retries)
    assert (site.run(60), site.set_aside) == ({"Failed": 100}, set())
    assert site.tries.total() <= 100 * (retries + 1) + 8 * (len(hosts) - 1) * MAX_EXTRA_TRIES
    assert max(unit.tries for unit in site.working_set.units.values()) <= retries + 1 + MAX_EXTRA_TRIES


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["bad inputs", "a block of bad inputs", "flaky", "always needs a second try"])
def test_no_node_is_blamed_for_some_units_failures(kind, seed):
    random = Random(seed)
    doomed = set(random.sample(range(150), 40) if kind == "bad inputs" else range(20 * seed, 20 * seed + 40))
    fails = {
        "flaky": lambda unit, host: random.random() < 0.3,
        "always needs a second try": lambda unit, host: unit.tries == 0,
    }.get(kind, lambda unit, host: int(unit.uid[1:]) in doomed)
    site = Site(["a", "b"], ["c"], fails=fails, cores=1 + seed)
    site.many(150, retries=0 if "inputs" in kind else 9)
    assert site.run() == ({"Done": 110, "Failed": 40} if "inputs" in kind else {"Done": 150})
    assert not site.set_aside and ("inputs" not in kind or site.tries.total() < 150 + 40)


def test_a_lone_failure_is_final_at_once_and_runs_once():
    site = Site(["a", "b"])
    site.submit("u")
    site.end("u", m.Cause.FAILED, exit_code=3)
    assert (site["u"].state, site["u"].reason, site["u"].outcome.exit_code) == ("Failed", "failed", 3)


@pytest.mark.parametrize("then", ["success", "silence", "restart", "cancel"])
def test_a_failure_waits_only_briefly_for_the_nodes_next_outcome(then):
    site = Site(["a", "b"], cores=1)
    site.submit("u", "other", "next")
    site.end("u", m.Cause.FAILED, exit_code=3)
    assert (site["u"].state, site["u"].reason) == ("Executing", "failed")
    if then == "restart":
        site.restart()
    {"success": lambda: site.end("next"), "cancel": lambda: site.cancel("u")}.get(then, lambda: site.wait(8))()
    assert (site["u"].state, site["u"].tries) == ("Canceled" if then == "cancel" else "Failed", 1)


def test_units_that_must_not_run_twice_do_not_but_the_node_is_still_found():
    site = Site(["good", "bad"])
    site.many(100, restartable=False)
    assert site.run()["Failed"] < 15 and site.set_aside == {"bad"} and site.tries.total() == 100


def test_a_retry_prefers_another_node_but_does_not_wait_long_for_one():
    site = Site(["a", "b"], cores=1)
    site.submit("u", "long", retries=5)
    site.end("u", m.Cause.FAILED)
    assert site["u"].assignment is None and site["u"].needs.avoid == ("a",)
    site.end("long")
    assert site.host_of(site["u"]) == "b"
    site.submit("longer")
    site.end("u", m.Cause.FAILED)
    assert site.host_of(site["u"]) == "b"  # It has failed on both, so either will do.
    site.submit("v", retries=1)
    site.cancel("u")
    site.end("u", m.Cause.CANCELED)
    site.end("v", m.Cause.FAILED)
    assert site["v"].assignment is None
    site.wait(8)
    assert site.host_of(site["v"]) == "b"


def test_a_pilot_with_only_bad_nodes_ends_and_a_wait_that_needed_it_says_so():
    site = Site(["bad"], ["good"])
    site.many(20)
    site.run()
    site.wait(1)
    assert "its node bad was set aside" in site["p0"].ending.reason
    site = Site(["good", "bad"])
    site.many(20)
    site.run()
    site.request(m.PutManager(site.manager.__class__(MANAGER, "backfilling", raise_insufficient=False)))
    site.submit("wide", cores=4, mpi=True)
    state = site.working_set
    assert "has cores=2" in why_stalled([site["wide"]], state.managers, state.pilots, state.units.get, state.now)


class Queue:
    """Starts each job on the first free host, which is the bad one."""

    def __init__(self, site, max_pilots, hosts=("bad", "good1", "good2"), honours_avoid=True):
        self._site, self.hosts, self._honours, self._taken = site, hosts, honours_avoid, {}
        spec = PilotSpec("slurm", cores=2, local=False)
        site.request(m.Autoscale(MANAGER, ScalingRule("rule", spec, max_pilots)))

    def __call__(self):
        site = self._site
        for pilot in [each.pilot for each in site.rules.dispatch.pilot_loads.values()]:
            barred = {*self._taken.values(), *(pilot.avoid if self._honours else ())}
            if pilot.ending is not None:
                self._taken.pop(pilot.uid, None)
                site.handle_event(JobGone(pilot.uid, "it ended"))
            elif not pilot.nodes and (free := [host for host in self.hosts if host not in barred]):
                self._taken[pilot.uid] = free[0]
                site.activate(pilot.uid, free[:1])
            elif not pilot.job:
                site.handle_event(Launched(pilot.uid, "job", "/sandboxes", batch=True))


@pytest.mark.parametrize("max_pilots", [2, 8])
def test_the_autoscaler_keeps_later_jobs_off_a_bad_host(max_pilots):
    site = Site()
    queue = Queue(site, max_pilots)
    site.many(100)
    assert site.run(each_step=queue) == {"Done": 100}
    assert site.set_aside == {"bad"} and site.tries["bad"] < 15 and not site.manager.rules[0].stopped
    site.add_pilot("soon", active=False, hosts=["any"])
    site.wait(2 * REMEMBERED_FOR)
    site.add_pilot("later", active=False, hosts=["any"])
    assert (site["soon"].avoid, site["later"].avoid) == (("bad",), ())


def test_a_rules_only_pilot_gives_way_if_units_succeeded_on_an_earlier_one():
    site = Site()
    queue = Queue(site, 1, hosts=("good",))
    site.many(4, "early")
    site.run(each_step=queue)
    site.request(m.CancelPilots(["rule.1"]))
    queue.hosts = ("bad", "good")
    site.many(50)
    assert (site.run(each_step=queue), site.set_aside) == ({"Done": 54}, {"bad"})


def test_failures_are_not_kept_from_the_user_for_long_by_a_job_that_stays_queued():
    site = Site(fails=lambda unit, host: True)
    queue = Queue(site, 2, hosts=("only",))
    site.many(100)
    assert site.run(PAUSE + 30, queue) == {"Failed": 100} and site.tries.total() == 100


def test_a_unit_that_avoids_a_host_does_not_wait_again_for_a_parent_that_was_retried():
    site = Site(["a", "b"], cores=1)
    site.submit("parent")
    site.end("parent", m.Cause.FAILED)
    site.wait(PAUSE)
    site.submit("child", retries=1, parents=(("parent", Need.FINAL),))
    site.request(m.RetryUnits([new_unit("parent", MANAGER)]))
    site.end("child", m.Cause.FAILED)
    assert site["child"].needs.avoid
    site.restart()
    site.wait(PAUSE)
    site.end("parent")
    site.end("child")
    assert site.states("parent", "child") == ["Done", "Done"]
