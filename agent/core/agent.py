"""The agent's state machine. It takes events and the time on the agent's steady clock, and returns actions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from pilot.model import messages as m
from pilot.model import states
from pilot.model.booking import demand_of
from pilot.model.fit import working_time
from pilot.model.records import Candidate, Node, Outcome, PilotSpec, Trace
from pilot.model.work import Directive

from . import actions as a
from . import events as e
from . import reports
from .batching import Batches
from .cleanup import Cleanup
from .early_orders import EarlyOrders
from .execution import NO_RESULT, STOP_GRACE, Delivery, Execution, Fetched, Key, Payload, Phase, Result
from .limits import Limits, over_memory_limit, over_timeout
from .neighbours import Neighbours
from .order_queue import OrderQueue
from .replicas import CANCEL_WAIT, Replica, Replicas, lost_call
from .slots import Booking, Slots

TICK_INTERVAL = 0.1
NEIGHBOURS_INTERVAL = 0.25
HAND_BACK_AFTER = 1.0  # Another pilot may be idle, or the service may want the slots for a wider unit.
_NO_SERVICE_TIMEOUT = 120.0  # An idle agent whose service is away stays this much longer than `idle_timeout`.
_SIGTERM_EXIT_CODES = (-15, 128 + 15)
_SIGTERM_WAIT = 1.0
_CANCELLED = m.Cause.CANCELED, "it was cancelled"
_LAST_STAGING = 6.0  # A leaving agent waits this long for outputs, which is less than its supervisor waits for it.
_LAST_REPORTS = 5.0  # A long grace ends this many seconds before the wall time does.


class AgentCore:
    """Decides what one node runs, and what it reports.

    Call `handle` for each event, and then `start_next` until it returns nothing. An action may take any time to
    perform, and other events may be handled before the one that answers it.
    """

    def __init__(
        self,
        spec: PilotSpec,
        node: Node,
        neighbours: Neighbours,
        root: str,
        now: float,
        wall_time_end: float | None = None,
    ) -> None:
        """`root` is the folder of the sandboxes."""
        self.executions: dict[Key, Execution] = {}
        self.queue = OrderQueue()
        self.leaving: str | None = None  # The reason, once the agent is leaving.
        self._spec, self._node, self._cleanup = spec, node, Cleanup(spec, root)
        self._slots = Slots(node, neighbours, spec.slots_per_gpu)
        self._most_units = node.most_units or math.inf
        self._now = self._last_busy = now
        self._wall_time_end = wall_time_end
        self._work_ends = None if wall_time_end is None else now + working_time(wall_time_end - now)
        self._limits = Limits(now, self._work_ends)
        self._reclaiming: dict[Execution, None] = {}  # This is an ordered set.
        self._batches = Batches(lambda action: self._actions.append(action))
        self._replicas = Replicas()
        self._early = EarlyOrders(lambda order, payload: self.queue.add(order, payload, self._now))
        self._has_released = False  # The unit that ended last had a child waiting here.
        self._fetching: set[Key] = set()
        self._actions: list[a.Action] = []
        self._on: dict[type[e.Event], Callable[[Any], None]] = {
            e.OrdersArrived: self._on_orders,
            e.FetchBegan: lambda event: self._batches.in_turn(partial(self._on_fetch_began, event.order)),
            e.FetchEnded: lambda event: self._batches.in_turn(partial(self._on_fetch_ended, event)),
            e.Tick: self._on_tick,
            e.NeighboursDue: self._on_neighbours_due,
            e.SessionChecked: self._on_session_checked,
            e.LeaveRequested: lambda event: self._leave(event.reason, event.failed),
            e.Staged: self._on_staged,
            e.StagingOverdue: self._on_staging_overdue,
            e.Blocked: self._on_blocked,
            e.Spawned: lambda event: self._set_running(event.execution),
            e.WorkerReady: self._on_worker_ready,
            e.MainProcessExited: self._on_main_process_exited,
            e.Finished: self._on_finished,
            e.SigtermWaitOver: lambda event: self._conclude(event.execution, event.result),
            e.OutputFailed: self._on_output_failed,
            e.MemorySampled: self._on_memory_sampled,
            e.CoresLent: self._on_cores_lent,
            e.CoresReclaimed: lambda event: self._reclaiming.setdefault(event.execution),
            e.Constructed: self._on_constructed,
            e.CancelWaitOver: lambda event: self._batches.after(partial(self._cancel_now, event.key)),
            e.BatchAdvanced: self._on_batch_advanced,
            e.BatchWindowOver: self._batches.on_window_over,
            e.BatchEnded: lambda event: self._batches.close(event.execution),
        }

    @property
    def busy(self) -> bool:
        """Whether it holds any order, and so needs ticks."""
        return bool(self.executions or self.queue or self._early)

    @property
    def done(self) -> bool:
        return self.leaving is not None and not self.executions

    @property
    def backlog(self) -> int:
        """How many orders are about to start. While there are many, reports need not be sent at once."""
        early = len(self._early) if self._has_released else 0
        return len(self.queue) + early + (self._replicas.brief_calls(self._now) if self._replicas else 0)

    def open(self, pilot: str, nodes: int) -> list[a.Action]:
        """The first actions of an agent that is one of the `nodes` of `pilot`."""
        self._hello = m.Hello(pilot, self._node, nodes, self._now, self._work_ends)
        actions: list[a.Action] = [a.SendReport(self._hello)]
        if self._work_ends is not None:
            leave = e.LeaveRequested("it reached the end of its wall time")
            actions.append(a.SetTimer(self._work_ends - self._now, leave))
        return actions

    def close(self) -> list[a.Action]:
        """The last actions, once it is `done`."""
        return self._cleanup.at_end()

    def handle(self, event: e.Event, now: float) -> list[a.Action]:
        self._now, self._actions = now, []
        self._on[type(event)](event)
        return self._actions

    def start_next(self, now: float) -> list[a.Action]:
        """Give free slots to one waiting call or order. Return nothing if none can have them."""
        self._now, self._actions = now, []
        if self._reclaiming:  # A unit that is half done goes before all that have not begun.
            self._resume(next(iter(self._reclaiming)))
        elif (
            self._batches.postponed
            or (self._replicas and any(map(self._serve, self._replicas.values())))
            or len(self.executions) >= self._most_units
        ):
            pass
        elif (startable := self.queue.pop_startable(self._slots)) is not None:
            self._admit(*startable)
        return self._actions

    # Orders

    def _on_orders(self, event: e.OrdersArrived) -> None:
        if self._batches.postponed or any(not isinstance(order, (m.Run, m.Grant)) for order, _ in event.deliveries):
            self._batches.after(partial(self._obey, event.deliveries))
        else:
            self._obey(event.deliveries)

    def _obey(self, deliveries: list[Delivery]) -> None:
        for order, payload in deliveries:
            if isinstance(order, m.Run):
                if self.leaving is not None:
                    self._report_returned((order.uid, order.attempt))
                elif order.replica is not None:
                    if not self._replicas.accept(order, payload, self._now):
                        self._report(m.Returned(order.uid, order.attempt))
                elif order.awaits:
                    if not (
                        isinstance(payload, Payload) and self._early.accept(order, payload, self._now, self._holds)
                    ):
                        self._report_returned((order.uid, order.attempt))
                elif not order.places:
                    self.queue.add(order, payload, self._now)
                elif (holder := self.executions.get((order.uid, order.attempt))) is not None:
                    self._admit(order, holder.booking, payload)  # The unit spans nodes, and each has booked its part.
            elif isinstance(order, m.Cancel | m.Recall):
                key = order.uid, order.attempt
                if not self._hand_back(key) and key in self.executions:
                    self._call_off(self.executions[key], order)
            elif isinstance(order, m.Grant):
                self._actions.append(a.SetHosts(order.hosts))
            else:
                self._leave(order.reason)

    def _call_off(self, execution: Execution, order: m.Cancel | m.Recall) -> None:
        if isinstance(order, m.Recall):
            if (replica := self._replicas.get(execution.key)) is not None:
                replica.recalled = True
                self._serve(replica)  # A Stop may follow at once, and would interrupt it.
        elif execution.replica is not None and execution.phase is Phase.RUNNING:
            self._actions.append(a.SetTimer(CANCEL_WAIT, e.CancelWaitOver(execution.key)))
        else:
            self._stop(execution, *_CANCELLED)

    def _cancel_now(self, key: Key) -> None:
        if key in self.executions:
            self._stop(self.executions[key], *_CANCELLED)

    def _on_fetch_began(self, order: m.Run) -> None:
        if order.replica is not None:  # An actor's call keeps its place meanwhile.
            self._obey([(order, None)])
            return
        self._fetching.add(key := (order.uid, order.attempt))
        if self.leaving is not None:
            self._hand_back(key)

    def _on_fetch_ended(self, event: e.FetchEnded) -> None:
        if (order := event.order).replica is not None:
            self._replicas.fetched(order, event.payload)
        elif (key := (order.uid, order.attempt)) in self._fetching:
            self._fetching.remove(key)
            self._obey([(order, event.payload)])

    def _holds(self, key: Key) -> bool:
        return key in self.executions or key in self.queue or key in self._fetching

    def _hand_back(self, key: Key) -> bool:
        """Return an order to the service, if it is still queued or being fetched."""
        queued = self.queue.remove(key) or self._early.remove(key)
        if queued := queued or key in self._fetching or self._replicas.remove_call(key):
            self._fetching.discard(key)
            self._report_returned(key)
        return queued

    def _report_returned(self, key: Key) -> None:
        for each in (key, *self._early.remove_descendants(key)):
            self._report(m.Returned(*each))

    def _hand_back_all(self, keys: list[Key]) -> None:
        for key in keys:
            self._hand_back(key)

    def _report(self, report: m.Report) -> None:
        self._actions.append(a.SendReport(report))

    # Starting

    def _admit(self, order: m.Run, booking: Booking, payload: Fetched, replica: Replica | None = None) -> None:
        execution = Execution(order, booking, payload if isinstance(payload, Payload) else None, self._now)
        if replica is not None:
            execution.replica, replica.current = replica.execution, execution
        elif execution.profile.actor is not None:
            self._replicas[execution.key] = Replica(execution)
        if booking.place.devices and execution.is_command:
            self._actions.append(a.FreeGpus(booking.place.devices))
        self._report_start(execution)
        if payload is None:
            return
        if isinstance(payload, str):
            self._stop(execution, m.Cause.FAILED, payload)
        elif (
            order.files is not None
            or execution.settings.scratch
            or (
                execution.profile.stages_in
                and not order.resumed
                and self._checks_staging(execution.settings.input_staging)
            )
        ):
            execution.phase = Phase.STAGING_IN
            self._actions.append(a.StageIn(execution))
        else:
            self._start(execution)

    def _checks_staging(self, directives: tuple[Directive, ...]) -> bool:
        """The agent performs all but TRANSFER directives. On another host it checks that those have arrived."""
        return not self._spec.local or any(each.action is not states.Action.TRANSFER for each in directives)

    def _report_start(self, execution: Execution) -> None:
        self.executions[execution.key] = execution
        started = m.Started(*execution.key, execution.started, execution.booking.place)
        self._actions.append(a.SendReport(started, execution.payload is None))

    def _start(self, execution: Execution) -> None:
        execution.phase = Phase.STARTING
        self._actions.append(a.StartCommand(execution) if execution.is_command else a.StartCall(execution))

    def _set_running(self, execution: Execution) -> None:
        execution.phase = Phase.RUNNING
        if execution.stopped_for is not None:  # It was stopped before it had a process.
            self._actions.append(a.Terminate(execution, execution.grace))

    def _on_staged(self, event: e.Staged) -> None:
        execution, error, found = event.execution, event.error, event.found
        if execution.phase is Phase.ENDED:  # The staging was overdue.
            return
        if execution.blocked_by is not None:
            self._on_blocked(e.Blocked(execution, None))
        if execution.phase is Phase.STAGING_OUT:
            if isinstance(found, Trace):
                execution.result = replace(execution.result, outcome=replace(execution.result.outcome, trace=found))
            self._end(execution, m.Cause.FAILED if error else m.Cause.SUCCEEDED, error, execution.result)
        elif error is not None or execution.stopped_for is not None:
            self._conclude(execution, Result(Outcome(), error))
        elif isinstance(found, Candidate):
            self._end(execution, m.Cause.SUCCEEDED, None, Result(found.outcome, reused=found.sandbox))
        else:
            self._start(execution)

    def _on_staging_overdue(self, event: e.StagingOverdue) -> None:
        if (execution := event.execution).phase is not Phase.ENDED:
            self._end(execution, *execution.stopped_for or _CANCELLED, execution.result)

    def _on_blocked(self, event: e.Blocked) -> None:
        execution = event.execution
        if event.by != execution.blocked_by:
            execution.blocked_by = event.by
            ready = execution.key in self._replicas and self._replicas[execution.key].ready
            self._report(reports.started(execution, ready))
        # A unit that is checkpointing is not being ended yet, so its output is still waited for.
        stopped_for = execution.stopped_for
        if event.by and stopped_for and (stopped_for[0] is not m.Cause.CHECKPOINTED or self.leaving is not None):
            self._actions.append(a.GiveUp(execution))

    # Batches

    def _on_worker_ready(self, event: e.WorkerReady) -> None:
        execution = event.execution
        self._batches.close(execution)  # A batch is open only if an earlier worker was dead and could not take it.
        self._set_running(execution)
        if execution.stopped_for is not None:
            return
        if (replica := self._replicas.of_call(execution)) is not None:
            self._batches.send(execution, replica.calls, 0 if replica.recalled else event.batch_limit, self._now)
        else:
            limit = min(event.batch_limit, len(self.queue) // self._node.cores)
            self._batches.send(execution, self.queue, limit, self._now)

    def _on_batch_advanced(self, event: e.BatchAdvanced) -> None:
        execution = event.execution
        del self.executions[execution.key]
        for result, time in event.returned:
            cause, reason = execution.stopped_for or (m.Cause.SUCCEEDED, None)
            self._report_end(execution, cause, reason, result, time)
            if execution.stopped_for is not None:
                execution.stopped_for = m.Cause.INTERRUPTED, "its worker was stopped for another unit"
            self._batches.advance(execution, time)
        self._report_start(execution)
        if not execution.batch:
            self._batches.close(execution)

    # Actors

    def _on_constructed(self, event: e.Constructed) -> None:
        execution = event.execution
        self._replicas[execution.key].ready = True
        execution.settings = replace(execution.settings, timeout=None)  # From now on it limits each call.
        self._report(m.Started(*execution.key, execution.started, execution.booking.place, ready=True))

    def _serve(self, replica: Replica) -> bool:
        """Give a free replica its next call, or retire it. Return whether there was anything to do."""
        if replica.is_free and replica.recalled:
            replica.retired = True
            self._actions.append(a.Retire(replica.execution))
        elif replica.is_free and (call := replica.calls.pop_fetched()) is not None:
            self._admit(call[0], replica.call_booking, call[1], replica)
        else:
            return False
        return True

    def _actor_loss(self, execution: Execution, result: Result) -> tuple[str, Result] | None:
        if execution.replica is not None:
            return lost_call(execution, result)
        return self._replicas[execution.key].loss(result)

    def _leave_actor(self, execution: Execution) -> None:
        if (replica := self._replicas.of_call(execution)) is not None:
            replica.call_ended(self._now)
        elif execution.key in self._replicas:
            self._hand_back_all(self._replicas[execution.key].calls.older_than(math.inf))
            del self._replicas[execution.key]

    # Lending

    def _on_cores_lent(self, event: e.CoresLent) -> None:
        execution = event.execution
        if execution.phase is Phase.ENDED:  # Its staging was overdue.
            return
        if execution.replica is None or execution.phase is Phase.RUNNING:  # Only a call that runs will take them back.
            self._set_cores(execution, lending=True)

    def _resume(self, execution: Execution) -> None:
        if self._set_cores(execution, lending=False):
            del self._reclaiming[execution]
            self._actions.append(a.ResumeCall(execution))

    def _set_cores(self, execution: Execution, lending: bool) -> bool:
        """Lend a unit's cores or take them back, if they are free. An actor's call has those of its replica."""
        if (holder := execution.replica or execution).phase is Phase.ENDED:
            return True
        cores = 0 if lending else demand_of(holder.profile, self._spec.slots_per_gpu).cores
        if (booking := self._slots.rebook(holder.booking, cores)) is None:
            return False
        holder.booking = booking
        self._report(m.Lending(*holder.key, lending))
        if holder is not execution:
            execution.booking = replace(execution.booking, place=booking.place)
            self._report(m.Lending(*execution.key, lending))
        return True

    # Limits

    def _on_tick(self, event: e.Tick) -> None:
        now, limits = self._now, self._limits
        watched = [
            each for each in self.executions.values() if each.phase in (Phase.RUNNING, Phase.EXITED) and not each.batch
        ]
        waiting = [
            each
            for each in self.executions.values()
            if each.phase is Phase.STAGING_IN or (each.phase is Phase.STARTING and each.blocked_by)
        ]
        for execution in watched + waiting:
            signal = execution.profile.checkpoint_signal
            if (reason := over_timeout(execution, now)) is not None:
                self._stop(execution, m.Cause.FAILED, reason)
            elif signal and limits.checkpoint_due(execution, now):
                self._checkpoint(execution, signal)
        if sampled := limits.take_sample(watched, now):
            self._actions.append(a.SampleMemory(sampled))
        # While the store is away nobody could take the orders over, so they stay.
        overdue = [*self.queue.older_than(now - HAND_BACK_AFTER), *self._early.older_than(now - HAND_BACK_AFTER)]
        if event.store_reachable and overdue:
            self._batches.after(partial(self._hand_back_all, overdue))
        self._slots.release_idle_cores()
        if not self.busy:
            self._actions.append(self._cleanup.when_idle())

    def _on_neighbours_due(self, _: e.NeighboursDue) -> None:
        newly_taken, awaited = self._slots.review_neighbours()
        if newly_taken:
            self._actions.append(a.FreeGpus(newly_taken))
        if awaited != self._node.taken and self.leaving is None:
            self._node = replace(self._node, taken=awaited)
            self._report(replace(self._hello, node=self._node))

    def _checkpoint(self, execution: Execution, signal: int) -> None:
        """However the unit ends after its checkpoint signal, it will be run again."""
        if execution.stopped_for is None and execution.phase is Phase.RUNNING:
            execution.stopped_for = m.Cause.CHECKPOINTED, "it was told to checkpoint"
            self._actions.append(a.Checkpoint(execution, signal))

    def _on_memory_sampled(self, event: e.MemorySampled) -> None:
        execution = event.execution
        execution.peak_memory = max(execution.peak_memory, event.used)
        if (reason := over_memory_limit(execution, event.used)) is not None:
            self._stop(execution, m.Cause.FAILED, reason, most_grace=0)

    # Ending

    def _stop(self, execution: Execution, cause: m.Cause, reason: str, most_grace: float = math.inf) -> None:
        """The first cause counts. An execution that has ended by itself keeps its own, unless its files are blocked."""
        phase, blocked_by, first = execution.phase, execution.blocked_by, execution.stopped_for is None
        if phase is Phase.ENDED or (phase is Phase.EXITED and first and not blocked_by):
            return
        if execution.key in self._replicas and self._replicas[execution.key].retired and phase is Phase.RUNNING:
            return  # It has done its work, and ends within its grace.
        if first:
            execution.stopped_for = cause, f"{reason}, while it waited for {blocked_by}" if blocked_by else reason
        execution.grace = min(execution.grace, most_grace)
        if phase is Phase.HOLDING:
            self._conclude(execution, NO_RESULT)
        elif phase is Phase.STAGING_OUT:  # If the staging ends in time, its own outcome counts.
            seconds = STOP_GRACE if cause is m.Cause.CANCELED else min(_LAST_STAGING, most_grace)
            self._actions.append(a.SetTimer(seconds, e.StagingOverdue(execution)))
        elif phase is Phase.STAGING_IN and first:
            self._actions.append(a.SetTimer(min(STOP_GRACE, most_grace), e.StagingOverdue(execution)))
        elif phase in (Phase.RUNNING, Phase.EXITED):
            self._actions.append(a.Terminate(execution, execution.grace))
        if blocked_by:
            self._actions.append(a.GiveUp(execution))

    def _on_output_failed(self, event: e.OutputFailed) -> None:
        self._stop(event.execution, m.Cause.FAILED, f"its output cannot be written: {event.error}")

    def _on_main_process_exited(self, event: e.MainProcessExited) -> None:
        event.execution.phase = Phase.EXITED

    def _on_finished(self, event: e.Finished) -> None:
        execution, result = event.execution, event.result
        execution.phase = Phase.EXITED
        self._batches.close(execution)
        if _got_outside_sigterm(execution, result) and self.leaving is None and not self._spec.local:
            # A batch system signals all of a job's processes, and may reach the unit before the agent.
            self._actions.append(a.SetTimer(_SIGTERM_WAIT, e.SigtermWaitOver(execution, result)))
        else:
            self._conclude(execution, result)

    def _conclude(self, execution: Execution, result: Result) -> None:
        """Decide the cause of the ending, and stage the output of a success."""
        if execution.profile.actor is not None and (loss := self._actor_loss(execution, result)) is not None:
            self._end(execution, m.Cause.INTERRUPTED, *loss)
        elif execution.stopped_for is not None:
            self._end(execution, *execution.stopped_for, replace(result, crashed=False))
        elif self.leaving is not None and _got_outside_sigterm(execution, result):
            self._end(execution, m.Cause.INTERRUPTED, self._interruption(), result)
        elif result.failure is not None:
            self._end(execution, m.Cause.FAILED, result.failure, result)
        elif execution.profile.stages_out or execution.order.files is not None:
            execution.phase, execution.result = Phase.STAGING_OUT, result
            self._actions.append(a.StageOut(execution))
        else:
            self._end(execution, m.Cause.SUCCEEDED, None, result)

    def _end(self, execution: Execution, cause: m.Cause, reason: str | None, result: Result) -> None:
        execution.phase, self._last_busy = Phase.ENDED, self._now
        self.executions.pop(execution.key, None)
        self._reclaiming.pop(execution, None)
        if execution.replica is None:
            self._slots.release(execution.booking)
        if execution.settings.scratch:
            self._actions.append(a.RemoveScratch(execution))
        self._report_end(execution, cause, reason, result, self._now)
        if self._replicas:
            self._leave_actor(execution)

    def _report_end(
        self, execution: Execution, cause: m.Cause, reason: str | None, result: Result, time: float
    ) -> None:
        order = execution.order
        if (removal := self._cleanup.after_try(execution, result, cause is m.Cause.SUCCEEDED)) is not None:
            self._actions.append(removal)
        self._actions.append(a.SendReport(reports.ended(execution, cause, reason, result, time), True, result.blobs))
        # A report that waits for a folder's removal could be overtaken by that of a child.
        is_next = not (execution.settings.scratch or (result.has_sandbox and execution.settings.cleanup))
        if cause is m.Cause.SUCCEEDED and is_next and (value := result.value) is not None:
            self._has_released = self._early.succeeded((order.uid, order.attempt), value)
        else:
            self._has_released = False
            for key in self._early.remove_descendants((order.uid, order.attempt)):
                self._report(m.Returned(*key))

    # Leaving

    def _on_session_checked(self, event: e.SessionChecked) -> None:
        timeout = self._spec.idle_timeout + _NO_SERVICE_TIMEOUT
        if event.folder_removed:
            self._leave("its Session's folder was removed")
        elif not self.executions and min(self._now - self._last_busy, event.service_silent_for) > timeout:
            self._leave("it had no work, and its Session's service was away")

    def _leave(self, reason: str, failed: bool = False) -> None:
        if self.leaving is None:
            self.leaving = reason
            self._report(m.Leaving(reason, failed))
            self._batches.after(partial(self._give_up_all, reason))

    def _give_up_all(self, reason: str) -> None:
        queues: list[OrderQueue | EarlyOrders] = [self.queue, self._early]
        queues += (replica.calls for replica in self._replicas.values())
        self._hand_back_all([*(key for queue in queues for key in queue.older_than(math.inf)), *sorted(self._fetching)])
        left = math.inf if self._wall_time_end is None else self._wall_time_end - self._now
        for execution in list(self.executions.values()):
            self._stop(execution, m.Cause.INTERRUPTED, self._interruption(), max(0.1, left / 2, left - _LAST_REPORTS))
        self._actions.append(a.ShutDown(reason, max((each.grace for each in self.executions.values()), default=0)))

    def _interruption(self) -> str:
        return f"it was stopped as its pilot ended ({self.leaving})"


def _got_outside_sigterm(execution: Execution, result: Result) -> bool:
    return execution.stopped_for is None and result.outcome.exit_code in _SIGTERM_EXIT_CODES
