"""The agent's state machine. It takes events and the time on the agent's steady clock, and returns actions."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from pilot.model import messages as m
from pilot.model import states
from pilot.model.booking import demand_of
from pilot.model.fit import working_time
from pilot.model.records import Candidate, Node, Outcome, PilotSpec, Trace
from pilot.model.work import TAIL_BYTES, Directive, sandbox_path

from . import actions as a
from . import events as e
from .batching import BATCH_WINDOW, take_batch
from .execution import NO_RESULT, STOP_GRACE, Delivery, Execution, Fetched, Key, Payload, Phase, Result
from .limits import Limits, over_memory_limit, over_timeout, ran_out_of_memory
from .neighbours import Neighbours
from .order_queue import OrderQueue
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
        self._spec, self._node, self._root = spec, node, root
        self._slots = Slots(node, neighbours, spec.slots_per_gpu)
        self._most_units = node.most_units or math.inf
        self._now = self._last_busy = now
        self._wall_time_end = wall_time_end
        self._work_ends = None if wall_time_end is None else now + working_time(wall_time_end - now)
        self._limits = Limits(now, self._work_ends)
        self._reclaiming: dict[Execution, None] = {}  # This and the next are ordered sets.
        self._batching: dict[Execution, None] = {}
        self._postponed: deque[Callable[[], None]] = deque()  # These steps wait until no batch is open.
        self._fetching: set[Key] = set()
        self._used_folders: set[int] = set()
        self._final_cleanup: list[a.Action] = []
        self._actions: list[a.Action] = []
        self._on: dict[type[e.Event], Callable[[Any], None]] = {
            e.OrdersArrived: self._on_orders,
            e.FetchBegan: lambda event: self._in_turn(partial(self._on_fetch_began, event.order)),
            e.FetchEnded: lambda event: self._in_turn(partial(self._on_fetch_ended, event.order, event.payload)),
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
            e.BatchAdvanced: self._on_batch_advanced,
            e.BatchWindowOver: self._on_batch_window_over,
            e.BatchEnded: lambda event: self._close_batch(event.execution),
        }

    @property
    def busy(self) -> bool:
        """Whether it holds any order, and so needs ticks."""
        return bool(self.executions or self.queue)

    @property
    def done(self) -> bool:
        return self.leaving is not None and not self.executions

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
        return [self._folder_removal(), *self._final_cleanup]

    def handle(self, event: e.Event, now: float) -> list[a.Action]:
        self._now, self._actions = now, []
        self._on[type(event)](event)
        return self._actions

    def start_next(self, now: float) -> list[a.Action]:
        """Give free slots to one waiting call or order. Return nothing if none can have them."""
        self._now, self._actions = now, []
        if self._reclaiming:  # A unit that is half done goes before all that have not begun.
            self._resume(next(iter(self._reclaiming)))
        elif self._postponed or len(self.executions) >= self._most_units:
            pass
        elif (startable := self.queue.pop_startable(self._slots)) is not None:
            self._admit(*startable)
        return self._actions

    # Orders

    def _on_orders(self, event: e.OrdersArrived) -> None:
        if self._postponed or any(not isinstance(order, (m.Run, m.Grant)) for order, _ in event.deliveries):
            self._after_batches(partial(self._obey, event.deliveries))
        else:
            self._obey(event.deliveries)

    def _obey(self, deliveries: list[Delivery]) -> None:
        for order, payload in deliveries:
            if isinstance(order, m.Run):
                if self.leaving is not None:
                    self._report(m.Returned(order.uid, order.attempt))
                elif not order.places:
                    self.queue.add(order, payload, self._now)
                elif (holder := self.executions.get((order.uid, order.attempt))) is not None:
                    self._admit(order, holder.booking, payload)  # The unit spans nodes, and each has booked its part.
            elif isinstance(order, m.Cancel | m.Recall):
                key = order.uid, order.attempt
                if not self._hand_back(key) and isinstance(order, m.Cancel) and key in self.executions:
                    self._stop(self.executions[key], *_CANCELLED)
            elif isinstance(order, m.Grant):
                self._actions.append(a.SetHosts(order.hosts))
            else:
                self._leave(order.reason)

    def _in_turn(self, step: Callable[[], None]) -> None:
        """Take `step` after the orders that came before it."""
        if self._postponed:
            self._postponed.append(step)
        else:
            step()

    def _on_fetch_began(self, order: m.Run) -> None:
        self._fetching.add(key := (order.uid, order.attempt))
        if self.leaving is not None:
            self._hand_back(key)

    def _on_fetch_ended(self, order: m.Run, payload: Fetched) -> None:
        if (key := (order.uid, order.attempt)) in self._fetching:
            self._fetching.remove(key)
            self._obey([(order, payload)])

    def _hand_back(self, key: Key) -> bool:
        """Return an order to the service, if it is still queued or being fetched."""
        if queued := self.queue.remove(key) or key in self._fetching:
            self._fetching.discard(key)
            self._report(m.Returned(*key))
        return queued

    def _hand_back_all(self, keys: list[Key]) -> None:
        for key in keys:
            self._hand_back(key)

    def _report(self, report: m.Report) -> None:
        self._actions.append(a.SendReport(report))

    # Starting

    def _admit(self, order: m.Run, booking: Booking, payload: Fetched) -> None:
        execution = Execution(order, booking, payload if isinstance(payload, Payload) else None, self._now)
        if booking.place.devices and execution.is_command:
            self._actions.append(a.FreeGpus(booking.place.devices))
        self._report_start(execution)
        if payload is None:
            return
        if isinstance(payload, str):
            self._stop(execution, m.Cause.FAILED, payload)
        elif order.files is not None or (
            execution.profile.stages_in and not order.resumed and _staged_by_agent(execution.settings.input_staging)
        ):
            execution.phase = Phase.STAGING_IN
            self._actions.append(a.StageIn(execution))
        else:
            self._start(execution)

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
            waits = event.by and _printable(f"waits for {event.by}")
            self._report(m.Started(*execution.key, execution.started, execution.booking.place, waits))
        # A unit that is checkpointing is not being ended yet, so its output is still waited for.
        stopped_for = execution.stopped_for
        if event.by and stopped_for and (stopped_for[0] is not m.Cause.CHECKPOINTED or self.leaving is not None):
            self._actions.append(a.GiveUp(execution))

    # Batches

    def _on_worker_ready(self, event: e.WorkerReady) -> None:
        execution = event.execution
        self._close_batch(execution)  # A batch is open only if an earlier worker was dead and could not take it.
        self._set_running(execution)
        if execution.stopped_for is not None:
            return
        limit = 0 if self._postponed else min(event.batch_limit, len(self.queue) // self._node.cores)
        if not limit or not (batch := take_batch(execution, self.queue, limit)):
            self._actions.append(a.SendCall(execution))
            return
        execution.batch, self._batching[execution] = deque([order for order, _ in batch]), None
        calls = [(order.uid, payload.work.call) for order, payload in batch]
        self._actions.append(a.SendCall(execution, calls, self._now + BATCH_WINDOW))
        self._actions.append(a.SetTimer(BATCH_WINDOW, e.BatchWindowOver(execution)))

    def _on_batch_advanced(self, event: e.BatchAdvanced) -> None:
        execution, batch = event.execution, event.execution.batch
        assert batch
        del self.executions[execution.key]
        for result, time in event.returned:
            cause, reason = execution.stopped_for or (m.Cause.SUCCEEDED, None)
            self._report_end(execution, cause, reason, result, time)
            if execution.stopped_for is not None:
                execution.stopped_for = m.Cause.INTERRUPTED, "its worker was stopped for another unit"
            execution.order = order = batch.popleft()
            execution.key, execution.started = (order.uid, order.attempt), time
            self.queue.remove(execution.key)
        execution.calls_done += len(event.returned)
        self._report_start(execution)
        if not batch:
            self._close_batch(execution)

    def _on_batch_window_over(self, event: e.BatchWindowOver) -> None:
        if event.execution.batch:
            self._actions.append(a.EndBatch(event.execution))

    def _close_batch(self, execution: Execution) -> None:
        if execution in self._batching:
            del self._batching[execution]
            self.queue.put_back(execution.batch)
            execution.batch = ()
            while self._postponed and not self._batching:
                self._postponed.popleft()()

    def _after_batches(self, step: Callable[[], None]) -> None:
        """Take `step` once no batch is open. Until then, a worker may start an order that the core sees as queued."""
        if not self._batching:
            step()
            return
        if not self._postponed:
            self._actions.extend(map(a.EndBatch, self._batching))
        self._postponed.append(step)

    # Lending

    def _on_cores_lent(self, event: e.CoresLent) -> None:
        if (execution := event.execution).phase is Phase.ENDED:  # Its staging was overdue.
            return
        execution.booking = self._slots.rebook(execution.booking, 0) or execution.booking
        self._report(m.Lending(*execution.key, True))

    def _resume(self, execution: Execution) -> None:
        cores = demand_of(execution.profile, self._spec.slots_per_gpu).cores
        if (booking := self._slots.rebook(execution.booking, cores)) is not None:
            del self._reclaiming[execution]
            execution.booking = booking
            self._report(m.Lending(*execution.key, False))
            self._actions.append(a.ResumeCall(execution))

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
        if event.store_reachable and (overdue := self.queue.older_than(now - HAND_BACK_AFTER)):
            self._after_batches(partial(self._hand_back_all, overdue))
        self._slots.release_idle_cores()
        if not self.busy:
            self._actions.append(self._folder_removal())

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
        self._close_batch(execution)
        if _got_outside_sigterm(execution, result) and self.leaving is None and not self._spec.local:
            # A batch system signals all of a job's processes, and may reach the unit before the agent.
            self._actions.append(a.SetTimer(_SIGTERM_WAIT, e.SigtermWaitOver(execution, result)))
        else:
            self._conclude(execution, result)

    def _conclude(self, execution: Execution, result: Result) -> None:
        """Decide the cause of the ending, and stage the output of a success."""
        if execution.stopped_for is not None:
            self._end(execution, *execution.stopped_for, result)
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
        self._slots.release(execution.booking)
        self._report_end(execution, cause, reason, result, self._now)

    def _report_end(
        self, execution: Execution, cause: m.Cause, reason: str | None, result: Result, time: float
    ) -> None:
        order = execution.order
        self._used_folders.add(order.order // 1000)
        if result.has_sandbox and cause is m.Cause.SUCCEEDED and not execution.profile.stages_out:
            keep_stdout = execution.is_command and result.outcome.stdout_size > TAIL_BYTES
            removal = a.RemoveSandbox(sandbox_path(self._root, order.uid, order.order), keep_stdout)
            if execution.settings.cleanup:
                self._actions.append(removal)
            elif self._spec.cleanup:
                self._final_cleanup.append(removal)
        reason = reason and _printable(reason)
        place = execution.booking.place
        ended = m.Ended(order.uid, order.attempt, execution.started, time, place, cause, result.outcome, reason)
        if cause is m.Cause.FAILED:
            ended.out_of_memory = ran_out_of_memory(execution, reason, result.outcome.exit_code)
        ended.reused = result.reused
        self._actions.append(a.SendReport(ended, True, result.blobs))

    def _folder_removal(self) -> a.RemoveEmptyFolders:
        folders, self._used_folders = sorted(self._used_folders), set()
        return a.RemoveEmptyFolders([f"{self._root}/{folder:04d}" for folder in folders])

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
            self._after_batches(partial(self._give_up_all, reason))

    def _give_up_all(self, reason: str) -> None:
        self._hand_back_all([*self.queue.older_than(math.inf), *sorted(self._fetching)])
        left = math.inf if self._wall_time_end is None else self._wall_time_end - self._now
        for execution in list(self.executions.values()):
            self._stop(execution, m.Cause.INTERRUPTED, self._interruption(), max(0.1, left / 2, left - _LAST_REPORTS))
        self._actions.append(a.ShutDown(reason, max((each.grace for each in self.executions.values()), default=0)))

    def _interruption(self) -> str:
        return f"it was stopped as its pilot ended ({self.leaving})"


def _printable(text: str) -> str:
    """A file name in the text may not be UTF-8, which a report must be."""
    return text.encode(errors="backslashreplace").decode()


def _got_outside_sigterm(execution: Execution, result: Result) -> bool:
    return execution.stopped_for is None and result.outcome.exit_code in _SIGTERM_EXIT_CODES


def _staged_by_agent(directives: tuple[Directive, ...]) -> bool:
    """The service performs TRANSFER directives, and the agent all others."""
    return any(directive.action is not states.Action.TRANSFER for directive in directives)
