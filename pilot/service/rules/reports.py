"""Decides what becomes of a unit when its agent reports, its transfer ends or its pilot is lost."""

from msgspec.structs import replace

from pilot.model.fit import working_time
from pilot.model.messages import Cancel, Cause, Ended, Lending, Recall, Returned, Started
from pilot.model.reasons import rule_misfit
from pilot.model.records import Assignment, Attempt, Ending, Node, Place, Unit, family_of
from pilot.model.states import FINAL, State

from .bad_nodes import BadNodes
from .dispatch import STAGING_IN, Dispatch
from .early_orders import had_right_inputs
from .events import Transferred
from .failed_tries import MAX_LOSSES, FailedTries, has_retries, lost_too_often
from .lifecycle import Lifecycle
from .pilot_load import PilotLoad
from .scheduling import Scheduling
from .working_set import WorkingSet

_ATTEMPTS_KEPT = 100
_LONGER_FACTOR = 1.1  # A pilot counts as longer than another if it has this many times its working time.
_STARTING = (State.ALLOCATING, State.EXECUTING)
_EVICTED = "its pilot was removed with drain=False"


class Reports:
    def __init__(
        self, working_set: WorkingSet, dispatch: Dispatch, lifecycle: Lifecycle, scheduling: Scheduling
    ) -> None:
        self._working_set, self._dispatch = working_set, dispatch
        self._lifecycle, self._scheduling = lifecycle, scheduling
        self._failed_tries = FailedTries(dispatch, lifecycle)
        self.bad_nodes = BadNodes(working_set, dispatch, self._failed_tries)

    def apply(self, report: Started | Lending | Ended | Returned) -> None:
        unit = self._working_set.units.get(report.uid)
        if unit is None or not self._is_current(unit, report.attempt):
            return
        if unit.assignment is None:
            if isinstance(report, Ended):
                self._failed_tries.node_answered(unit, report.place.node)
            return
        pilot_load = self._dispatch.pilot_loads[unit.pilot or ""]
        if unit.assignment.awaits and not self._confirm_early(unit, unit.assignment, pilot_load, report):
            return
        if isinstance(report, Ended):
            self._ended(unit, unit.assignment, pilot_load, report)
        elif isinstance(report, Started):
            self._started(unit, unit.assignment, pilot_load, report)
            if report.ready and unit.assignment is not None:
                unit.assignment.ready = True
                self._working_set.touch_unit(unit)
            if report.waits != unit.reason and unit.state is State.EXECUTING:
                unit.reason = report.waits
                self._working_set.touch_unit(unit)
        elif isinstance(report, Lending):
            self._lending(unit, unit.assignment, pilot_load, report.lending)
        elif unit.assignment.started is None:
            self._returned(unit, unit.assignment, pilot_load)

    def _confirm_early(
        self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad, report: Started | Lending | Ended | Returned
    ) -> bool:
        """Return whether an early order has started on the right inputs. Any other run of it is discarded."""
        if isinstance(report, Started | Ended) and had_right_inputs(assignment, self._working_set.units):
            assignment.awaits = ()
            time = report.time if isinstance(report, Started) else report.started
            self._working_set.move(
                unit, State.PENDING_EXECUTION, pilot_load.pilot.nodes[report.place.node].epoch + time
            )
            return True
        if isinstance(report, Started | Lending):
            self._dispatch.send_order(unit, Cancel(unit.uid, unit.attempt))
        elif assignment.cancel is not None:
            self._lifecycle.finish(unit, State.CANCELED, assignment.cancel)
        else:
            self._lifecycle.run_again(unit)
        return False

    def _is_current(self, unit: Unit, attempt: int) -> bool:
        """Whether a report is about the unit's latest order. Reports about earlier orders must change nothing."""
        return unit.attempt == attempt

    def _started(self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad, report: Started) -> None:
        if assignment.started is not None:
            return
        node, now, spans = report.place.node, self._working_set.now, len(assignment.places) > 1
        self._working_set.touch_unit(unit)
        if spans:
            pilot_load.confirm(unit, assignment, report.place, now)
        if not assignment.unbooked:
            pilot_load.unbook(unit, assignment)
            if spans:
                self._dispatch.send_order(unit, self._dispatch.run_order(unit, pilot_load, assignment.places))
            elif assignment.places[0].node == node:
                assignment.places = (report.place,)
            assignment.started = self._start_try(unit, pilot_load, pilot_load.pilot.nodes[node].epoch + report.time)
            pilot_load.book(unit, assignment, now)
        if assignment.evicted:
            self._lifecycle.cancel(unit, _EVICTED)

    def _start_try(self, unit: Unit, pilot_load: PilotLoad, time: float) -> float:
        unit.tries += 1
        unit.reason = None
        for state in _STARTING:
            self._working_set.move(unit, state, time)
        if not pilot_load.pilot.useful:
            pilot_load.pilot.useful = True
            self._working_set.touch(pilot_load.pilot)
        self._lifecycle.wake_children(unit)
        return time

    def _lending(self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad, lending: bool) -> None:
        if assignment.started is not None and assignment.lending != lending:
            pilot_load.unbook(unit, assignment)
            assignment.lending = lending
            pilot_load.book(unit, assignment, self._working_set.now)
            self._working_set.touch(self._working_set.count_lending(unit, 1 if lending else -1))
            self._working_set.touch_unit(unit)

    def _ended(self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad, report: Ended) -> None:
        if assignment.unbooked:
            self._returned(unit, assignment, pilot_load)
            return
        node_load = pilot_load.node_loads[report.place.node]
        if report.place.node != assignment.places[0].node:
            return  # This node only held slots. The node that runs the command will report the end.
        if report.reused is not None:
            unit.tries -= assignment.started is not None  # Looking at its files was no try.
            unit.outcome, unit.cached, unit.sandbox = report.outcome, True, report.reused or None
            self._lifecycle.finish(unit, State.DONE)
            return
        started, stopped = node_load.node.epoch + report.started, node_load.node.epoch + report.stopped
        if assignment.started is None:
            self._start_try(unit, pilot_load, started)
        if assignment.replica is None:
            node_load.observe(family_of(unit.profile), stopped - started, self._working_set.now)
            if report.outcome.result_file is not None:
                node_load.observe_large_result(unit.profile, stopped - started, self._working_set.now)
            if assignment.recalled and unit.needs.is_replica:
                report = _recalled_replica(unit, report, self._dispatch.actors.of(unit).has_calls)
        else:
            self._call_ended(unit, assignment.replica[0], report)
        places = assignment.places if len(assignment.places) > 1 else (report.place,)
        self._record_try(
            unit,
            pilot_load,
            assignment.started or started,
            stopped,
            places,
            report.outcome.exit_code,
            report.reason,
            report.out_of_memory,
        )
        if succeeded := report.cause is Cause.SUCCEEDED:
            self.bad_nodes.succeeded(unit, pilot_load.pilot, node_load.node.host)
        if succeeded and not unit.needs.stages_out:  # The work is done, even if a cancel is on its way.
            unit.outcome = report.outcome
            self._lifecycle.finish(unit, State.DONE, None, stopped)
        elif succeeded and assignment.cancel is None:
            unit.outcome = report.outcome
            self._dispatch.withdraw(unit)
            self._dispatch.stage_out(unit)
        elif assignment.cancel is None and (lost := self._node_lost_under(pilot_load, places, report.cause)):
            assert lost.ending is not None
            unit.losses += not lost.ending.orderly
            self._failed_tries.after_loss(unit, _node_lost(lost))
        elif assignment.cancel is None and report.cause is Cause.FAILED:
            unit.failures += 1
            unit.outcome, unit.reason = report.outcome, report.reason
            self._dispatch.withdraw(unit)
            if len(places) > 1:
                self._failed_tries.await_nodes(unit, {place.node for place in places[1:]})
            elif unit.needs.actor is not None:  # An actor's calls have no other node to go to.
                self._failed_tries.settle(unit)
            else:
                self.bad_nodes.failed(unit, node_load.node)
        elif (final := self._final_state(unit, assignment, pilot_load, report)) is not None:
            unit.outcome = report.outcome
            self._lifecycle.finish(unit, *final, stopped)
        elif report.cause is Cause.CHECKPOINTED:  # It resumes, so the units that it has submitted go on.
            self._dispatch.unbind(unit)
        else:
            self._lifecycle.run_again(unit)

    def _call_ended(self, call: Unit, replica_uid: str, report: Ended) -> None:
        actor = self._dispatch.actors.of(call)
        actor.observe(report.stopped - report.started)
        # Only losses in a row count against a replica, since it may live for weeks.
        if (replica := actor.replicas.get(replica_uid)) and replica.losses and report.cause is Cause.SUCCEEDED:
            replica.losses = 0
            self._working_set.touch_unit(replica)

    def _node_lost_under(self, pilot_load: PilotLoad, places: tuple[Place, ...], cause: Cause) -> Node | None:
        """The node whose end has made a try across nodes fail, or has had it stopped."""
        nodes = [pilot_load.pilot.nodes[place.node] for place in places[1:] if cause in (Cause.FAILED, Cause.CANCELED)]
        return next((node for node in nodes if node.ending is not None), None)

    def _final_state(
        self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad, report: Ended
    ) -> tuple[State, str | None] | None:
        """The final state and reason of a unit whose try did not complete it, or None to run the unit again."""
        if assignment.cancel is not None:
            return State.CANCELED, assignment.cancel
        if report.cause is Cause.CANCELED:
            return None  # It was submitted again while it was being stopped as an orphan.
        if report.cause is Cause.CHECKPOINTED:
            unit.resumes = pilot_load.pilot.uid
            return None
        if not unit.needs.restartable:
            return State.FAILED, f"{report.reason}, and it is not restartable"
        if report.crashed:
            unit.losses += 1
            return None if unit.losses <= MAX_LOSSES else (State.FAILED, f"{report.reason}, {unit.losses} times")
        if unit.needs.is_replica and (assignment.ready or assignment.recalled):  # It is not meant to end by itself.
            return None
        if len(assignment.places) > 1:
            pilot_load.interrupted.append(unit)
        seconds = report.stopped - report.started
        if unit.needs.checkpoint_signal is None and (
            working_seconds := self._working_time_used_up(pilot_load, seconds)
        ):
            if not self._has_longer(unit, pilot_load, _LONGER_FACTOR * working_seconds):
                return State.FAILED, (
                    f"it ran for {seconds:.0f} s, the whole life of {pilot_load.pilot.uid}, without "
                    "ending. Give the pilot a longer runtime, or the unit a checkpoint_signal"
                )
            # The raised estimate keeps the unit off pilots that are as short as this one.
            unit.estimate = max(unit.estimate or 0, _LONGER_FACTOR * working_seconds)
        return None

    def _working_time_used_up(self, pilot_load: PilotLoad, seconds: float) -> float | None:
        """The pilot's working time, if a try of this length has just taken all of it."""
        pilot = pilot_load.pilot
        if pilot.ends_at is None or not pilot.spec.seconds or self._working_set.now < pilot.ends_at - 1:
            return None
        if pilot.active_at is None or seconds < 0.9 * (pilot.ends_at - pilot.active_at):
            return None
        return working_time(pilot.spec.seconds)

    def _has_longer(self, unit: Unit, pilot_load: PilotLoad, least: float) -> bool:
        """Whether another live pilot, or one that an autoscaler can launch, could run the unit for `least` seconds."""
        now = self._working_set.now
        others = [each for each in self._dispatch.pilot_loads.values() if each is not pilot_load and each.pilot.live]
        times_left = [each.time_left(now) for each in others if unit.manager in each.pilot.serves and each.suits(unit)]
        rules = [each for each in self._working_set.managers[unit.manager].rules if each.can_launch]
        rules = [rule for rule in rules if rule_misfit(unit, rule) is None]
        times_left += [rule.spec.seconds and working_time(rule.spec.seconds) for rule in rules]
        return any(working_seconds is None or working_seconds >= least for working_seconds in times_left)

    def _returned(self, unit: Unit, assignment: Assignment, pilot_load: PilotLoad) -> None:
        node_load = pilot_load.node_loads[assignment.places[0].node]
        node_load.observe(family_of(unit.profile), float("inf"), self._working_set.now)
        scheduler = self._scheduling.scheduler_of(self._working_set.managers[unit.manager])
        if assignment.cancel is not None:
            self._lifecycle.finish(unit, State.CANCELED, assignment.cancel)
        elif assignment.recalled or not pilot_load.pilot.live:
            self._dispatch.unbind(unit)
        elif assignment.replica or (scheduler is not None and scheduler.late_binding and not unit.needs.stages_in):
            self._dispatch.unbind(unit, keep_state=True)
        else:
            self._dispatch.revoke(unit, pilot_load)
            pilot_load.queue.add(unit)

    def recall(self, unit: Unit, evict: bool) -> None:
        """Move a bound unit to another pilot if it has not started. If it has, `evict` cancels it."""
        assignment = unit.assignment
        if assignment is None or assignment.unbooked:
            self._dispatch.unbind(unit)
            return
        is_replica = unit.needs.is_replica  # It moves after its present call, and its other calls come back then.
        assignment.recalled, assignment.evicted = True, evict and not is_replica
        self._working_set.touch_unit(unit)
        if is_replica or (assignment.started is None and assignment.replica is None):
            self._dispatch.send_order(unit, Recall(unit.uid, unit.attempt))
        elif evict and assignment.started is not None:
            self._lifecycle.cancel(unit, _EVICTED)

    def _lose(self, unit: Unit, pilot_load: PilotLoad, why: str, orderly: bool) -> None:
        """Requeue or end a unit whose pilot or node has gone without reporting on it."""
        assignment = unit.assignment
        if assignment is None or assignment.unbooked:
            self._dispatch.unbind(unit)
            return
        if assignment.started is not None:
            self._record_try(unit, pilot_load, assignment.started, self._working_set.now, assignment.places, None, why)
        if assignment.queued and assignment.started is None:
            # The unit probably never ran. From now on it gets only free slots, so that its next loss is counted.
            unit.suspect = True
        elif not orderly:
            unit.losses += 1
        if assignment.cancel is not None:
            self._lifecycle.finish(unit, State.CANCELED, assignment.cancel)
        else:
            self._failed_tries.after_loss(unit, why)

    def lose_pilot(self, pilot_load: PilotLoad, ending: Ending) -> None:
        why = f"its pilot {pilot_load.pilot.uid} was lost ({ending.reason})"
        for unit in list(pilot_load.bound.values()):
            self._lose(unit, pilot_load, why, ending.orderly)
        self._failed_tries.nodes_gone(pilot_load.pilot.uid, None, why, ending.orderly)
        if not ending.orderly:
            self._count_loss_for_interrupted(pilot_load, why)

    def lose_node(self, pilot_load: PilotLoad, node: Node) -> None:
        """A unit that only has ranks on the node stays, until the agent that runs its command has stopped it."""
        assert node.ending is not None
        for unit in pilot_load.units_on(node):
            if unit.assignment is not None and unit.assignment.places[0].node == node.index:
                self._lose(unit, pilot_load, _node_lost(node), node.ending.orderly)
        self._failed_tries.nodes_gone(pilot_load.pilot.uid, node.index, _node_lost(node), node.ending.orderly)

    def _count_loss_for_interrupted(self, pilot_load: PilotLoad, why: str) -> None:
        """Count a loss for each multi-node unit that was stopped when a node died, since it may be the cause."""
        for unit in pilot_load.interrupted:
            if unit.state not in FINAL:
                unit.losses += 1
                self._working_set.touch_unit(unit)
                if unit.losses > MAX_LOSSES and unit.assignment is None:
                    self._lifecycle.finish(unit, State.FAILED, lost_too_often(unit, why))

    def transferred(self, event: Transferred) -> None:
        # A transfer that began before the rules were last loaded is unknown here, and has been queued again.
        pool = self._dispatch.transferring.pop((event.uid, event.attempt), None)
        unit = self._working_set.units.get(event.uid)
        if pool is None or unit is None or unit.attempt != event.attempt:
            return
        if event.error is None and not event.as_keyed:
            self._lifecycle.withdraw_key(unit)
        if event.error is not None:
            unit.failures += 1
            if not has_retries(unit):
                self._lifecycle.finish(unit, State.FAILED, event.error)
            else:
                unit.outcome = None
                self._lifecycle.run_again(unit)
        elif unit.state in STAGING_IN:
            self._working_set.move(unit, State.PENDING_EXECUTION)
            self._dispatch.pilot_loads[unit.pilot or ""].queue.add(unit)
        else:
            self._lifecycle.finish(unit, State.DONE)

    def _record_try(
        self,
        unit: Unit,
        pilot_load: PilotLoad,
        started: float,
        stopped: float,
        places: tuple[Place, ...],
        exit_code: int | None,
        reason: str | None,
        out_of_memory: bool = False,
    ) -> None:
        needs = unit.needs
        attempt = Attempt(
            pilot_load.pilot.uid,
            started,
            stopped if stopped > started else started,
            places,
            exit_code,
            reason,
            needs.memory,
            needs.memory_limit,
            out_of_memory,
        )
        unit.attempts = (*unit.attempts[1 - _ATTEMPTS_KEPT :], attempt)


def _recalled_replica(replica: Unit, report: Ended, has_calls: bool) -> Ended:
    """A replica that has ended in good order is Done only if its actor was stopped. Otherwise it was told to move."""
    if report.cause is not Cause.SUCCEEDED or (replica.stopped_at and not has_calls):
        return report
    return replace(report, cause=Cause.INTERRUPTED, reason="it was recalled from its pilot")


def _node_lost(node: Node) -> str:
    assert node.ending is not None
    return f"its node {node.host} was lost ({node.ending.reason})"
