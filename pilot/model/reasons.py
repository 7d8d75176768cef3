"""Works out from the records why a unit waits. Storing the reason would mean rewriting every waiting unit."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial

from .booking import unit_limit
from .fit import expected_nodes, fits_beside, misfit, nodes_of, time_needed, working_time
from .history import since_reopening
from .phrases import ADD_PILOT, Phrase, Phrased, Topic, Wording, reword
from .records import ActorPart, Manager, Need, Pilot, PilotSpec, ScalingRule, Unit
from .states import FINAL, State

Lookup = Callable[[str], Unit | None]
PAUSED = "waits to be resumed, as its manager is paused"
_AWAITED = {
    Need.FINAL: "end",
    Need.FAILED: "fail",
    Need.STARTED: "start",
    Need.SAME_WORK: "end, as it does the same work",
    Need.SAME_NAME: "end, as it has the same name",
}


class DependencyStatus(Enum):
    """Whether a dependency holds, may still come to hold, or never can."""

    MET = 0
    WAIT = 1
    NEVER = 2


def dependency_status(need: Need, parent: Unit | None) -> DependencyStatus:
    """Whether a dependency holds, may yet, or never can. A parent that is None may still be submitted."""
    if parent is None:
        return DependencyStatus.WAIT
    if need is Need.STARTED and (parent.state is State.DONE or _has_started(parent)):
        return DependencyStatus.MET
    if parent.state not in FINAL:
        return DependencyStatus.WAIT
    if need in (Need.FINAL, Need.SAME_WORK, Need.SAME_NAME) or parent.state is (
        State.FAILED if need is Need.FAILED else State.DONE
    ):
        return DependencyStatus.MET
    return DependencyStatus.NEVER


def _has_started(unit: Unit) -> bool:
    return unit.tries > 0 and State.EXECUTING in since_reopening(unit.history)


def label(unit: Unit) -> str:
    """The unit's uid and name, as messages give them."""
    return f"{unit.uid} ({unit.name})" if unit.name else unit.uid


def _too_short(unit: Unit, spec: PilotSpec, left: float | None) -> str | None:
    working_seconds = working_time(spec.seconds) if spec.seconds else left
    if working_seconds is None:
        return None
    needed, left = time_needed(unit, working_seconds), working_seconds if left is None else left
    if needed <= left:
        return None
    field = "estimate" if unit.needs.checkpoint_signal is None else "checkpoint_before"
    return f"has {max(0.0, left):.0f} s for units, and the unit's {field} asks for {needed:.0f} s"


def rule_misfit(unit: Unit, rule: ScalingRule) -> str | None:
    """Why the pilots of a scaling rule could not run the unit; None if they could."""
    nodes = rule.nodes or expected_nodes(rule.spec)
    return misfit(unit.needs, None, rule.spec, nodes) or _too_short(unit, rule.spec, None)


def misfits(unit: Unit, manager: Manager, pilots: Iterable[Pilot], now: float | None) -> list[str] | None:
    """Why each of the manager's live pilots and scaling rules cannot run the unit; None if one of them can.

    Without `now`, each pilot is judged as if it had all of its time left.
    """
    found = []
    for pilot in pilots:
        if pilot.live and manager.uid in pilot.serves:
            left = None if now is None or pilot.ends_at is None else pilot.ends_at - now
            why = misfit(unit.needs, pilot.uid, pilot.spec, nodes_of(pilot)) or _too_short(unit, pilot.spec, left)
            if why is None:
                return None
            found.append(f"{pilot.uid} {why}")
    for rule in manager.rules:
        if rule.can_launch:
            if (why := rule_misfit(unit, rule)) is None:
                return None
            found.append(f"an autoscaled {rule.spec.resource} pilot {why}")
    return found


def listed(reasons: list[str]) -> str:
    """The first few reasons as one phrase."""
    return "; ".join(reasons[:3]) + (f"; and so on for {len(reasons) - 3} more" if len(reasons) > 3 else "")


def gpu_holders(pilot: Pilot) -> str | None:
    """Which of the pilot's GPUs its units wait for because other pilots hold them, and who those are."""
    held = [f"GPU {node.gpus[each.device]} is held by {each.holders}" for node in pilot.nodes for each in node.taken]
    return "; ".join(held) or None


def _waits_for_gpu(unit: Unit, pilots: Iterable[Pilot]) -> str | None:
    if unit.needs.gpu_optional or not unit.needs.uses_gpus:
        return None
    held = [found for pilot in pilots if unit.manager in pilot.serves and (found := gpu_holders(pilot))]
    return f"waits for a GPU: {listed(held)}" if held else None


def obstacle(unit: Unit, manager: Manager, pilots: Iterable[Pilot], now: float) -> str | None:
    """Why a unit whose dependencies are met cannot run unless the user acts."""
    found = misfits(unit, manager, pilots, now)
    if found is None:
        return manager.problem
    ended = [
        f"autoscaling stopped: {rule.stopped or 'max_total is reached'}"
        for rule in manager.rules
        if not rule.can_launch
    ]
    if not found:
        cause = Phrase(Topic.NO_LIVE_PILOT, f"{manager.uid} has no live pilot", manager.uid)
        return Phrased(cause, *(f"; {each}" for each in ended), ". ", ADD_PILOT)
    return f"no pilot fits it: {listed(found + ended)}. Add a pilot that does, or cancel the unit"


def crowded_out(unit: Unit, manager: Manager, pilots: Iterable[Pilot], blockers: Sequence[Unit]) -> str | None:
    """Why a unit that fits a pilot can never start, if running `blockers` hold what it needs until the wait ends."""
    pilots, blocker, full = list(pilots), None, None
    for rule in manager.rules:
        has_room = sum(pilot.live and pilot.rule == rule.uid for pilot in pilots) < rule.max_pilots
        if has_room and rule.can_launch and rule_misfit(unit, rule) is None:
            return None
    for pilot in pilots:
        if (
            pilot.live
            and manager.uid in pilot.serves
            and not misfit(unit.needs, pilot.uid, pilot.spec, nodes_of(pilot))
        ):
            here = [each for each in blockers if each.pilot == pilot.uid and each.assignment is not None]
            if len(here) >= sum(unit_limit(node, unit.depth) for node in pilot.nodes if node.usable) > 0:
                full = pilot.uid
                continue
            # The pilot's record may have been read before it became Active, and the blockers' afterwards.
            if not here or pilot.state is not State.ACTIVE or fits_beside(unit.needs, pilot, here):
                return None
            blocker = next((each for each in here if each.needs.is_replica), here[0])
    if blocker is None:
        return full and (
            f"waiting units take all the processes and file descriptors that {full} has. Nest less deeply, raise "
            "its limits (ulimit -n and -u), or add a pilot"
        )
    if blocker.needs.is_replica:
        return (
            f"the actor {label(blocker)} holds what it needs on {blocker.pilot}. Stop an actor, give actors less "
            "(cores may be a fraction), or add a pilot"
        )
    if blocker.needs.held_by is not None:
        return (
            f"a reserve() block around this wait holds what it needs on {blocker.pilot}. Reserve less, or wait after it"
        )
    return (
        f"{label(blocker)} holds what it needs on {blocker.pilot}, and is waiting too. A waiting function lends only "
        "its cores; give it less, or add a pilot"
    )


def _unmet(unit: Unit, lookup: Lookup) -> Iterator[tuple[str, Need, Unit | None]]:
    for uid, need in unit.parents:
        if dependency_status(need, parent := lookup(uid)) is DependencyStatus.WAIT:
            yield uid, need, parent


def may_overtake(call: Unit, blocked: Unit) -> bool:
    """Whether an actor's call may run before an earlier one that waits for its parents.

    It may if it comes from an older unit, since that unit could be one of those parents and wait for the call.
    """
    return bool(call.spawners) and call.spawners != blocked.spawners and call.rank < blocked.order


def _earlier_blocked_call(unit: Unit, manager: Manager, lookup: Lookup) -> Unit | None:
    """The call whose unmet parents hold up this later call of the same actor."""
    if (part := unit.needs.actor) is None or not part.method or part.uid not in manager.blocked_calls:
        return None
    first = lookup(manager.blocked_calls[part.uid])
    return first if first is not None and first.order < unit.order and not may_overtake(unit, first) else None


def _unfinished_replicas(part: ActorPart, manager: Manager, lookup: Lookup) -> list[Unit]:
    return list(filter(None, (lookup(uid) for uid in part.replica_uids if uid in manager.replicas)))


def _staying_replicas(manager: Manager, lookup: Lookup) -> Iterator[Unit]:
    """The replicas that hold slots, and whose end is not in sight."""
    for replica in filter(None, map(lookup, manager.replicas)):
        part = replica.needs.actor
        if replica.assignment and part and (not replica.stopped_at or part.uid in manager.blocked_calls):
            yield replica


def _why_call_waits(
    call: Unit, part: ActorPart, manager: Manager, lookup: Lookup, why: Callable[[Unit], str | None]
) -> str:
    if (first := _earlier_blocked_call(call, manager, lookup)) is not None:
        return f"waits for {label(first)}, an earlier call of its actor, whose dependencies are not met"
    replicas = _unfinished_replicas(part, manager, lookup)
    if not replicas or any(each.assignment and each.assignment.ready for each in replicas):
        return "waits for earlier calls of its actor"
    if (constructing := next((each for each in replicas if each.state is State.EXECUTING), None)) is not None:
        return f"waits for the constructor of its actor {label(constructing)}"
    return f"waits for its actor {label(replicas[0])}: {why(replicas[0])}"


def why_waiting(
    unit: Unit, manager: Manager, pilots: Mapping[str, Pilot], lookup: Lookup, now: float, wording: Wording = str
) -> str | None:
    """What an unfinished unit is waiting for; None if it is running."""
    if unit.pilot is not None and not (unit.assignment and unit.assignment.awaits):
        pilot = pilots[unit.pilot]
        if unit.state in (State.PENDING_INPUT_STAGING, State.PENDING_OUTPUT_STAGING):
            return "waits for a transfer worker"
        if unit.state is not State.PENDING_EXECUTION:
            return unit.reason if unit.state is State.EXECUTING else None
        if pilot.state is not State.ACTIVE:
            return f"waits for {pilot.uid} to become Active" + (f" ({pilot.reason})" if pilot.reason else "")
        if unit.needs.is_actor_call:
            return "waits for earlier calls of its actor"
        return _waits_for_gpu(unit, [pilot]) or f"waits for free slots on {pilot.uid}"
    for uid, need, parent in _unmet(unit, lookup):
        if parent is None:
            return f"waits for {uid}, which has not been submitted"
        return f"waits for {label(parent)} to {_AWAITED.get(need, 'be Done')}"
    if unit.joins is not None:
        return f"waits for {unit.joins[1]} of the Session {unit.joins[0]!r} to end, as it does the same work"
    if manager.paused and not unit.spawners:
        return PAUSED
    if (part := unit.needs.actor) is not None and part.method:
        why = partial(why_waiting, manager=manager, pilots=pilots, lookup=lookup, now=now, wording=wording)
        return _why_call_waits(unit, part, manager, lookup, why)
    if found := obstacle(unit, manager, pilots.values(), now):
        return reword(found, wording)
    if unit.needs.avoid:
        return f"waits for another node than {', '.join(unit.needs.avoid)}, where it has failed"
    replicas = [each for each in _staying_replicas(manager, lookup) if each.uid != unit.uid]
    if replicas and (found := crowded_out(unit, manager, pilots.values(), replicas)):
        return found
    if unit.uid in manager.holds:
        return f"waits for free slots; a place is held for it on {manager.holds[unit.uid]}"
    active = [pilot for pilot in pilots.values() if pilot.state is State.ACTIVE]
    if misfits(unit, Manager(manager.uid), active, now) is None:
        return _waits_for_gpu(unit, active) or "waits for free slots"
    coming = [f"{each.uid}: {each.reason}" for each in pilots.values() if each.live and each.reason]
    return "waits for a pilot to become Active" + (f" ({listed(coming)})" if coming else "")


def why_stalled(
    units: Iterable[Unit],
    managers: Mapping[str, Manager],
    pilots: Mapping[str, Pilot],
    lookup: Lookup,
    now: float,
    blockers: Sequence[Unit] = (),
) -> str | None:
    """Why none of these units can ever end; None if one of them can, or if none is unfinished.

    `blockers` are running units that cannot end before the wait does.
    """
    # A missing parent may still be submitted by a unit that is running, or that will run once its pilot is Active.
    busy = any(each.unfinished - each.waiting > each.lending for each in managers.values() if not each.hidden)
    busy = busy or any(each.live and each.serves and each.state is not State.ACTIVE for each in pilots.values())
    stuck: dict[str, str] = {}
    clear: set[str] = set()
    obstacles: dict[object, str | None] = {}
    # While another unit runs, it may yet stop an actor.
    if not any(each.unfinished - each.waiting for each in managers.values() if not each.hidden):
        replicas = {each.uid: each for manager in managers.values() for each in _staying_replicas(manager, lookup)}
        blockers = list(({each.uid: each for each in blockers} | replicas).values())
    occupied = {each.assignment.replica[0]: each for each in blockers if each.assignment and each.assignment.replica}

    def is_under_way(unit: Unit) -> bool:
        """Whether it is bound, and not queued behind a call that is one of the blockers."""
        if occupied and (assignment := unit.assignment) and assignment.replica and assignment.started is None:
            return occupied.get(assignment.replica[0], unit).uid == unit.uid
        return unit.pilot is not None

    def awaited(unit: Unit) -> Iterator[tuple[str, Need, Unit | None]]:
        yield from _unmet(unit, lookup)
        if unit.pilot is None and (first := _earlier_blocked_call(unit, managers[unit.manager], lookup)):
            yield first.uid, Need.FINAL, first

    def actor_obstacle(part: ActorPart, manager: Manager) -> str | None:
        """Why none of an actor's replicas will ever take another call."""
        why = None
        for replica in _unfinished_replicas(part, manager, lookup):
            if (call := occupied.get(replica.uid)) is not None:
                why = f"its actor runs one call at a time, and is in {label(call)}, which is waiting too"
            elif replica.pilot is not None or (why := stuck.get(replica.uid) or examine(replica)) is None:
                return None
        return why

    def own_obstacle(unit: Unit, manager: Manager) -> str | None:
        if (part := unit.needs.actor) is not None and part.method:
            return actor_obstacle(part, manager)
        found = obstacle(unit, manager, pilots.values(), now)
        return crowded_out(unit, manager, pilots.values(), blockers) if blockers and found is None else found

    def examine(start: Unit) -> str | None:
        """A depth-first walk up the dependencies, without recursion: chains can be very long."""
        path = {start.uid: (start, awaited(start))}
        while path:
            unit, parents = next(reversed(path.values()))
            found: str | None = None
            if (edge := next(parents, None)) is None:
                kind = (unit.manager, unit.profile, unit.estimate)
                if kind not in obstacles:
                    obstacles[kind] = None  # Examining an actor's replicas may lead back to its calls.
                    obstacles[kind] = own_obstacle(unit, managers[unit.manager])
                paused = managers[unit.manager].paused and not unit.spawners  # Another process may resume it.
                if (why := obstacles[kind]) is not None and unit.joins is None and not paused:
                    found = Phrased(f"{label(unit)} cannot run: ", why)
                else:
                    clear.add(path.popitem()[0])
            elif (parent := edge[2]) is None:
                found = None if busy else f"{label(unit)} waits for {edge[0]}, which was never submitted"
            elif parent.uid in path:
                cycle = [each for each, _ in list(path.values())[list(path).index(parent.uid) :]]
                found = "these units wait for each other: " + " -> ".join(map(label, [*cycle[:20], parent]))
            elif parent.uid in stuck:
                found = stuck[parent.uid]
            elif not is_under_way(parent) and parent.uid not in clear:
                path[parent.uid] = (parent, awaited(parent))
            if found:
                stuck.update(dict.fromkeys(path, found))
                return found
        return None

    first = None
    for unit in units:
        if unit.state not in FINAL:
            if is_under_way(unit) or (found := stuck.get(unit.uid) or examine(unit)) is None:
                return None
            first = first or found
    return first
