"""Finds hosts on which units fail that succeed elsewhere, and sets their nodes aside.

Failures in a row on one host are a *streak*, which any success there ends. A streak that chance does not explain makes
the host *suspect*: it gets no new units, and some that failed there run elsewhere even if they have no retries left.
Enough successes of those set the host aside. A unit that fails elsewhere too counts against no host.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pilot.model.history import last_time
from pilot.model.records import Node, Pilot, SetAside, Unit
from pilot.model.states import FINAL, State

from .dispatch import Dispatch
from .failed_tries import FailedTries, has_retries, is_undecided
from .working_set import WorkingSet

EVIDENCE = 3  # So many units must succeed elsewhere, and a shorter streak is never suspect.
MAX_EXTRA_TRIES = 2  # what a unit gets beyond its retries while no host has been found at fault
PAUSE = 60.0  # A suspect host goes without new units for at most this long after its latest failure.
REMEMBERED_FOR = 3600.0  # New pilots keep off a host for this long after it was set aside.
_NEXT_OUTCOME = 5.0  # The host's next outcome is awaited this long, plus twice the length of the failed try.
_RECENT = 30  # The rate at which units fail by themselves is taken from about this many tries.


@dataclass(eq=False)
class _Streak:
    """A host has one streak for units with GPUs and one for the rest, since its GPUs alone may be broken."""

    host: str
    successes_before: int  # first tries that had succeeded anywhere when it began
    length: int = 0
    awaited: int = 0  # units that failed here, and may yet succeed elsewhere
    confirmed: int = 0  # those that have
    on_trial: set[str] = field(default_factory=set)  # the awaited units that have been given an extra try
    failed_at: float = 0.0
    quiet_at: float = 0.0  # when the host's next outcome is overdue
    reason: str = ""
    unrepeatable: Unit | None = None  # It may not run again, so the success of a later one like it stands in for it.
    over: bool = False


class BadNodes:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, failed_tries: FailedTries) -> None:
        self._working_set, self._dispatch, self._failed_tries = working_set, dispatch, failed_tries
        self._streaks: dict[tuple[str, bool], _Streak] = {}
        self.followed: dict[str, tuple[Unit, list[_Streak]]] = {}  # unfinished units, with the streaks they are in
        self.suspects: set[str] = set()  # the hosts that get no new units for now
        self._working: set[tuple[str | None, str]] = set()  # each host on which a unit succeeded, with its pilot's rule
        self._successes = 0  # of first tries
        self._recent_successes = self._recent_failures = 0.0

    def restore(self, unit: Unit) -> None:
        """Take up a unit that an earlier service left undecided or kept off a host."""
        self.followed[unit.uid] = unit, []
        if unit.attempts and len((last := unit.attempts[-1]).places) == 1:
            self._extend(unit, self._working_set.pilots[last.pilot].nodes[last.places[0].node].host)

    def succeeded(self, unit: Unit, pilot: Pilot, host: str) -> None:
        if unit.tries == 1:
            self._successes += 1
            self._recent_successes += 1
        self._working.add((pilot.rule, host))
        if not self._streaks:
            return
        for key in {(host, False), (host, unit.needs.uses_gpus)} & self._streaks.keys():
            streak = self._streaks.pop(key)
            streak.over = True
            self._recent_failures += streak.length
        if unit.uid in self.followed:
            for streak in self._leave_streaks(unit):
                streak.confirmed += 1
        for streak in self._streaks.values() if not unit.needs.restartable else ():
            if (like := streak.unrepeatable) is not None and like.profile == unit.profile and like.order < unit.order:
                streak.confirmed, streak.unrepeatable = streak.confirmed + 1, None

    def failed(self, unit: Unit, node: Node) -> None:
        """Take an undecided unit whose try on `node` has just failed."""
        earlier = [each for each in self.followed.get(unit.uid, (unit, []))[1] if not each.over]
        hosts = {node.host, *(streak.host for streak in earlier)}
        if node.set_aside is not None and unit.needs.restartable:
            unit.failures -= 1
        elif len(hosts) > 1 and not self._may_be_bad_too(unit, node.host, hosts):
            for streak in self._leave_streaks(unit):
                streak.length -= 1
            self._recent_failures += 1
        elif not unit.attempts[-1].out_of_memory and (self._fits_now(unit, hosts) or self._fits_later(unit, hosts)):
            self._extend(unit, node.host)
            if unit.needs.restartable and not has_retries(unit):
                return  # `review` decides.
        self._failed_tries.settle(unit)

    def review(self) -> None:
        """Decide what the latest outcomes and the passing of time allow. Call this before units are placed."""
        if not (self._streaks or self.followed or self.suspects):
            return
        now, telling = self._working_set.now, self._telling_length()
        for key, streak in list(self._streaks.items()):
            # Unless first tries succeed elsewhere, the units may be of a kind that always needs a second.
            if streak.confirmed >= EVIDENCE and streak.length >= telling and self._successes > streak.successes_before:
                self._set_aside(self._streaks.pop(key))
        for unit, streaks in list(self.followed.values()):
            self._follow(unit, [streak for streak in streaks if not streak.over], telling)
        long = [each for each in self._streaks.values() if each.length >= telling and now < each.failed_at + PAUSE]
        suspects = {streak.host for streak in long if self._awaits_evidence(streak)}
        if suspects or self.suspects:
            self.suspects = suspects
            for pilot_load in self._dispatch.pilot_loads.values():
                for node_load in pilot_load.node_loads:
                    node_load.suspect = node_load.node.host in suspects

    def remembered(self, resource: str) -> dict[str, SetAside]:
        """The hosts of a resource that have lately been set aside."""
        since = self._working_set.now - REMEMBERED_FOR
        return {
            node.host: node.set_aside
            for pilot in self._working_set.pilots.values()
            for node in (pilot.nodes if pilot.spec.resource == resource else ())
            if node.set_aside is not None and node.set_aside.time > since
        }

    def hosts_to_avoid(self, resource: str) -> tuple[str, ...]:
        pilots = [pilot for pilot in self._working_set.pilots.values() if pilot.spec.resource == resource]
        suspects = self.suspects.intersection(node.host for pilot in pilots for node in pilot.nodes)
        since = self._working_set.now - REMEMBERED_FOR
        failed = [pilot for pilot in pilots if pilot.failed_on and (last_time(pilot.history) or 0) > since]
        return tuple(sorted(suspects.union(self.remembered(resource), *(pilot.failed_on for pilot in failed))))

    def needs_other_hosts(self, pilot: Pilot) -> bool:
        """Whether units wait for another host than this pilot's, which only a new job of its rule can bring."""
        if not self.suspects or not all(node.host in self.suspects for node in pilot.nodes if node.usable):
            return False
        waiting = (unit for unit, _ in self.followed.values() if unit.pilot is None and unit.manager in pilot.serves)
        return self._may_be_replaced(pilot, self.suspects) and any(
            unit.needs.avoid and not self._fits_now(unit, unit.needs.avoid) and not self._is_pilot_coming(unit)
            for unit in waiting
        )

    # Streaks

    def _extend(self, unit: Unit, host: str) -> None:
        now, last = self._working_set.now, unit.attempts[-1]
        streak = self._streaks.setdefault((host, unit.needs.uses_gpus), _Streak(host, self._successes))
        streak.failed_at, streak.reason = now, (last.reason or "").partition("\n")[0][:200]
        streak.quiet_at = now + min(PAUSE, _NEXT_OUTCOME + 2 * (last.stopped - last.started))
        if not unit.needs.restartable and not has_retries(unit):
            streak.length, streak.unrepeatable = streak.length + 1, unit
        elif streak not in (streaks := self.followed.setdefault(unit.uid, (unit, []))[1]):
            streaks.append(streak)
            streak.length, streak.awaited = streak.length + 1, streak.awaited + 1

    def _leave_streaks(self, unit: Unit) -> list[_Streak]:
        streaks, self.followed[unit.uid] = self.followed[unit.uid][1], (unit, [])
        for streak in streaks:
            streak.awaited -= 1
            streak.on_trial.discard(unit.uid)
        return streaks

    def _telling_length(self) -> float:
        """The length from which chance would give a streak less than once in a thousand Sessions of this size."""
        if (tries := self._recent_successes + self._recent_failures) > _RECENT:
            self._recent_successes *= _RECENT / tries
            self._recent_failures *= _RECENT / tries
        rate = (self._recent_failures + 0.1) / (min(tries, _RECENT) + 1.1)
        return max(EVIDENCE, math.log(1000 * (self._successes + 1)) / -math.log(rate)) if rate < 0.5 else math.inf

    def _may_be_bad_too(self, unit: Unit, host: str, tried: Collection[str]) -> bool:
        """Whether a unit that has now failed on several hosts should be tried on yet another."""
        within_bounds = len(tried) <= MAX_EXTRA_TRIES
        return within_bounds and (host, unit.needs.uses_gpus) in self._streaks and self._fits_now(unit, tried)

    def _awaits_evidence(self, streak: _Streak) -> bool:
        if streak.confirmed + streak.awaited >= EVIDENCE:
            return True
        like = streak.unrepeatable
        return like is not None and self._fits_now(like, {host for host, _ in self._streaks})

    def _set_aside(self, streak: _Streak) -> None:
        reason = f"{streak.length} units in a row failed there, while such units succeeded elsewhere: {streak.reason}"
        streak.over, finding = True, SetAside(self._working_set.now, reason)
        pilots = [each for each in self._working_set.pilots.values() if any(n.host == streak.host for n in each.nodes)]
        for pilot in [pilot for pilot in pilots if pilot.state not in FINAL] or pilots[-1:]:
            for node in pilot.nodes:
                node.set_aside = finding if node.host == streak.host else node.set_aside
            self._working_set.touch(pilot)
            if pilot.uid in self._dispatch.pilot_loads:
                self._dispatch.drop_nodes(self._dispatch.pilot_loads[pilot.uid])
        for unit, streaks in self.followed.values():
            if streak in streaks and unit.state not in FINAL and unit.needs.restartable:
                unit.failures = max(0, unit.failures - 1)
                self._working_set.touch_unit(unit)

    # Units

    def _follow(self, unit: Unit, streaks: list[_Streak], telling: float) -> None:
        now = self._working_set.now
        suspected = [streak for streak in streaks if streak.length >= telling]
        if is_undecided(unit):
            self._decide(unit, streaks, suspected)
        if unit.state in FINAL or not (streaks or unit.needs.avoid):
            self._leave_streaks(unit)
            del self.followed[unit.uid]
        elif unit.assignment is None and (unit.pilot is None or unit.state is State.PENDING_EXECUTION):
            hosts = sorted({each.host for each in streaks if each in suspected or now < each.quiet_at})
            movable = hosts and (self._fits_now(unit, hosts) or (suspected and self._is_worth_waiting(unit, hosts)))
            self._dispatch.keep_off(unit, tuple(hosts) if movable else ())

    def _decide(self, unit: Unit, streaks: list[_Streak], suspected: list[_Streak]) -> None:
        now, hosts = self._working_set.now, {streak.host for streak in streaks}
        if has_retries(unit) or unit.failures > unit.needs.retries + MAX_EXTRA_TRIES or not streaks:
            self._failed_tries.settle(unit)
        elif not suspected:
            if now >= streaks[-1].quiet_at or not self._more_will_end(unit):
                self._failed_tries.settle(unit)
        elif self._fits_now(unit, hosts) or self._is_worth_waiting(unit, hosts):
            # A few units are enough to tell. The rest wait, so that they do not all run twice for nothing.
            streak, chosen = suspected[-1], any(unit.uid in each.on_trial for each in streaks)
            if chosen or len(streak.on_trial) < EVIDENCE or now >= streak.failed_at + PAUSE:
                streak.on_trial.add(unit.uid)
                self._failed_tries.run_again(unit)
        elif now >= suspected[-1].failed_at + PAUSE or not self._is_pilot_coming(unit):
            self._recent_failures += 1  # Nothing has succeeded anywhere, so the likeliest fault is the units' own.
            self._failed_tries.settle(unit)

    def _more_will_end(self, unit: Unit) -> bool:
        """Whether the node on which an undecided unit failed has other units, or is about to."""
        if (pilot_load := self._dispatch.pilot_loads.get(unit.pilot or "")) is None:
            return False
        node_load = pilot_load.node_loads[unit.attempts[-1].places[0].node]
        return bool(node_load.bookings or node_load.queued or pilot_load.queue or self._dispatch.ready[unit.manager])

    # Other hosts

    def _pilots_of(self, unit: Unit) -> Iterator[Pilot]:
        pilots = (pilot_load.pilot for pilot_load in self._dispatch.pilot_loads.values())
        return (pilot for pilot in pilots if pilot.live and unit.manager in pilot.serves)

    def _fits_now(self, unit: Unit, hosts: Collection[str]) -> bool:
        """Whether an Active pilot could run the unit on none of these hosts."""
        pilot_loads, now = self._dispatch.pilot_loads, self._working_set.now
        return any(
            pilot.state is State.ACTIVE and pilot_loads[pilot.uid].fits_without(unit, hosts, now)
            for pilot in self._pilots_of(unit)
        )

    def _is_pilot_coming(self, unit: Unit) -> bool:
        return any(
            pilot.state is not State.ACTIVE
            and not pilot.spec.local
            and self._dispatch.pilot_loads[pilot.uid].suits(unit)
            for pilot in self._pilots_of(unit)
        )

    def _may_be_replaced(self, pilot: Pilot, hosts: Collection[str]) -> bool:
        """Whether the pilot's rule can launch another job, and has had a host beside these on which units succeeded."""
        rules = (rule for uid in pilot.serves for rule in self._working_set.managers[uid].rules)
        return (
            pilot.batch
            and any(rule.uid == pilot.rule and rule.can_launch for rule in rules)
            and any(rule == pilot.rule and host not in hosts for rule, host in self._working)
        )

    def _fits_later(self, unit: Unit, hosts: Collection[str]) -> bool:
        last = self._working_set.pilots[unit.attempts[-1].pilot]
        return self._is_pilot_coming(unit) or self._may_be_replaced(last, hosts)

    def _is_worth_waiting(self, unit: Unit, hosts: Collection[str]) -> bool:
        """A job may be queued for hours, so a unit waits for one only if units are known to succeed somewhere."""
        return any(host not in hosts for _, host in self._working) and self._fits_later(unit, hosts)
