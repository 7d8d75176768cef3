"""Holds what a run has left against the right values, and the store against the units' own log."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from pilot import CANCELED, DONE, FAILED
from tests.chaos.plan import LOSSES, PRINTED_TAG, Tag
from tests.chaos.work import blocked, commands, graphs, nested, staging


@dataclass
class Evidence:
    units: list
    pilots: dict
    struck: set | None  # On a cluster, the pilots that have met a fault which may end them or one of their nodes
    log: list
    acknowledged: list
    opened: dict  # When each unit's pipe was opened
    received: dict  # What came out of each unit's pipe
    still_read: list  # The pipes that have a reader after the last unit has ended


@dataclass
class Try:
    """One try as the log shows it. `last` is the last line from any of its processes."""

    tag: str
    first: int
    last: int
    events: set


class Audit:
    def __init__(self, plan, evidence):
        self.plan, self.evidence = plan, evidence
        self.by_uid = {unit.uid: unit for unit in evidence.units}
        self.by_name = {unit.name: unit for unit in evidence.units if is_planned(unit)}
        tries, self.last_start = defaultdict(dict), {}
        for line, (event, uid, tag) in enumerate(evidence.log):
            logged = tries[uid].setdefault(tag, Try(tag, line, line, set()))
            logged.last = line
            logged.events.add(event)
            if event == "start":
                self.last_start[Tag.of(tag).agent] = line
        self.tries = defaultdict(list, {uid: list(each.values()) for uid, each in tries.items()})

    def problems(self):
        """Each way in which the run has broken a guarantee."""
        expected = {}
        for wave, kind in itertools.product(self.plan.waves, (commands, graphs, nested, staging, blocked)):
            expected |= kind.expected(self.plan, wave)
        for uid in {*self.evidence.acknowledged, *self.tries} - set(self.by_uid):
            yield f"{uid} was acknowledged or has run, and is lost"
        names = Counter(unit.name for unit in self.evidence.units if is_planned(unit))
        if wrong := [name for name in names | expected if names[name] != (name in expected)]:
            yield from (f"the store holds {name} {names[name]} times" for name in wrong)
            return
        children = nested.expected_children(self.plan)
        for unit in self.evidence.units:
            right = (children if unit.spawner else expected)[unit.name]
            yield from self.hit(unit, right) if is_hit(unit) else self.outcome(unit, right)
            yield from self.repeats(unit)
            yield from self.order(unit, right)
            yield from self.lifetime(unit)
        yield from self.files()
        yield from self.pipes()
        yield from self.losses()

    def outcome(self, unit, right):
        allowed = [[right.state]]
        if unit.spawner and not self.succeeded(*unit.spawner):
            allowed.append([CANCELED])
        if right.state == CANCELED and self.has_lost_too_many(unit):
            allowed.append([FAILED])
        # A cached child that was cancelled with its parent's try is opened again by the next.
        finals = unit.finals
        if is_shared(unit):
            finals = list(itertools.dropwhile(lambda state: state == CANCELED, finals))
        if finals not in allowed or (finals == [DONE] and unit.reasons.count(None) != 1):
            yield f"{unit} has not one outcome, {right.state}: {unit.finals}, {unit.log}"
        elif finals == [DONE]:
            tries, prefix = self.tries[unit.uid], f"{unit.pilot}/{len(unit.reasons)}/"
            if not (tries and tries[-1].tag == unit.tag and "end" in tries[-1].events and unit.tag.startswith(prefix)):
                yield f"{unit} is recorded as {unit.tag!r} on {unit.pilot}, but logged {[each.tag for each in tries]}"
            if unit.result != (value := f"{unit.tag}\n" if right.result is PRINTED_TAG else right.result):
                yield f"{unit} has the wrong result: {unit.result!r:.60} for {value!r:.60}"

    def hit(self, unit, right):
        if unit.finals != [DONE] or unit.result != right.result or self.tries[unit.uid]:
            yield f"{unit} is a cache hit, but has run or has the wrong result: {unit.finals}, {unit.result!r:.60}"

    def repeats(self, unit):
        for old, new in itertools.pairwise(self.tries[unit.uid]):
            if old.last > new.first:
                yield f"{unit} ran twice at once: {old.tag} and {new.tag}"
            excused = "crash" in old.events or (is_shared(unit) and self.was_orphaned(unit))
            if not self.is_lost(Tag.of(old.tag).pilot) and not excused:
                yield f"{unit} ran again, though the pilot of {old.tag} was not lost"
            elif self.last_start[Tag.of(old.tag).agent] >= new.first and not excused:
                yield f"{unit} ran again, though the agent of {old.tag} went on"

    def order(self, unit, right):
        for own, name in itertools.product(self.tries[unit.uid][:1], right.parents):
            tries = self.tries[self.by_name[name].uid]
            if not tries or "end" not in tries[-1].events or tries[-1].last > own.first:
                yield f"{unit} started before all processes of its parent {name} had ended"

    def lifetime(self, unit):
        """A nested unit must have stopped before the try that follows any try above it."""
        last, below = max((each.last for each in self.tries[unit.uid]), default=-1), unit
        while below.spawner and (above := self.by_uid.get(below.spawner[0])):
            later = itertools.dropwhile(lambda each, tag=below.spawner[1]: each.tag != tag, self.tries[above.uid])
            for following in list(later)[1:2]:
                if last > following.first:
                    yield f"{unit} outlived the try {below.spawner[1]} of {above}"
            below = above

    def files(self):
        for wave in self.plan.waves:
            for name, content in staging.expected_files(self.plan, wave).items():
                if not (path := self.plan.folder / name).is_file():
                    yield f"the file {name} is missing"
                elif path.read_bytes() != content:
                    yield f"the file {name} has the wrong contents"

    def pipes(self):
        for wave in self.plan.waves:
            writer, abandoned = self.by_name[f"writer/{wave}"], self.by_name[f"abandoned/{wave}"]
            received, whole = self.evidence.received.get(writer.name, b""), f"{writer.tag} {'0' * blocked.ZEROS}\n"
            if not received.endswith(whole.encode()) or received.count(f"{writer.tag} ".encode()) != 1:
                yield f"the output of {writer} did not come through its pipe once and whole"
            if self.tries[abandoned.uid]:
                yield f"{abandoned} ran, though its pipe was never opened"
        for name in self.evidence.still_read:
            yield f"the pipe {name} still has a reader"
        if not all(self.blocked_counts()):
            yield "no unit waited for a pipe until it was opened, or none until it was cancelled"

    def blocked_counts(self):
        """How many units had started before their pipe was opened, and how many before they were cancelled."""
        started, opened = [unit for unit in self.evidence.units if unit.started], self.evidence.opened
        return (
            sum(unit.started < opened.get(unit.name, 0) for unit in started),
            sum(unit.name.startswith("abandoned/") for unit in started),
        )

    def losses(self):
        """A suspension, a refusal, a brief cut or the loss of the store or the service must cost no pilot or node."""
        for uid, pilot in self.evidence.pilots.items() if self.evidence.struck is not None else ():
            if uid not in self.evidence.struck and (pilot.state == FAILED or pilot.lost_nodes):
                yield f"{uid} was given up for no fault of its own: {pilot.reason}, {pilot.lost_nodes}"

    def has_lost_too_many(self, unit):
        """A unit that logs no start cannot be spared. A loss also counts if its agent had not yet reported the try."""
        lost = set(filter(self.is_lost, self.evidence.pilots))
        return len(lost) >= LOSSES and lost >= {*unit.pilots, unit.pilot} and f"{LOSSES} pilots lost" in str(unit.log)

    def is_lost(self, uid):
        pilot, struck = self.evidence.pilots[uid], self.evidence.struck
        return (
            pilot.state == FAILED if struck is None else uid in struck or "end of its wall time" in (pilot.reason or "")
        )

    def succeeded(self, uid, tag):
        return (unit := self.by_uid.get(uid)) is not None and unit.finals == [DONE] and unit.tag == tag

    def was_orphaned(self, unit):
        """Whether a call above this one in its recursion has run more than once."""
        prefix, _, level = unit.name.rpartition("/")
        above = (self.by_name[f"{prefix}/{n}"] for n in range(int(level) + 1, nested.FIBONACCI + 1))
        return any(len(self.tries[each.uid]) > 1 for each in above)


def is_planned(unit):
    """Whether the store must hold just one such unit of this name."""
    return not unit.spawner and not is_hit(unit)


def is_hit(unit):
    """Whether the unit repeats a call that the run makes more than once, and took its outcome without a try."""
    return unit.cached and not unit.reasons and (unit.name.startswith("cached/") or is_shared(unit))


def is_shared(unit):
    return unit.name.startswith("fibonacci/")
