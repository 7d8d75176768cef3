"""The agent's loop. It gives events to the core, and performs the actions that the core returns."""

import contextlib
import logging
import os
import random
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from pilot.launchers.base import AgentTicket
from pilot.model.errors import StagingError
from pilot.model.records import Candidate, Outcome, Trace
from pilot.store.session_store import SessionStore
from pilot.system import linux, spool_folder
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.supervisor import ask_for_time

from .commands.handler import CommandHandler
from .context import AgentContext
from .core import actions as a
from .core import events as e
from .core.agent import NEIGHBOURS_INTERVAL, TICK_INTERVAL, AgentCore
from .core.execution import STOP_GRACE, Execution, Result
from .functions.actors import MethodHandler, ReplicaHandler
from .functions.handler import CallHandler
from .functions.pool import WorkerPool
from .handler import Handler
from .link.link import Link
from .machine_bookings import MachineBookings
from .node.allocation import Allocation
from .node.machine import Machine
from .reactor import Reactor
from .sandbox import remove_sandbox
from .staging import UnitFiles

log = logging.getLogger(__name__)
_FLUSH_AFTER = 0.03
_MAX_FLUSH_DELAYS = 2
_SESSION_CHECK_INTERVAL = 5.0
_STAGING_CHECK_INTERVAL = 2.0  # Slow staging says this often which path it has come to.
_CLEANUP_TIMEOUT = 5.0  # A leaving agent waits this long for any one folder to be removed.
_REPORT_TIMEOUT = 3600.0  # A leaving agent waits this long for an absent store, if it cannot spool its reports.


class Runner:
    def __init__(
        self, ticket: AgentTicket, ticket_path: str, allocation: Allocation, machine: Machine, store: SessionStore
    ) -> None:
        self._ticket, self._nodes = ticket, allocation.nodes
        node, now = machine.node, linux.steady_time()
        self._core = AgentCore(
            ticket.spec, node, MachineBookings(machine, ticket.session), ticket.root, now, allocation.ends
        )
        self._reactor = reactor = Reactor()
        spool = spool_folder.beside(ticket_path)
        self._link = Link(
            store, ticket.pilot, node.memory, lambda event: reactor.post(partial(self._on_link, event)), spool
        )
        self._context = AgentContext(ticket, ticket_path, machine, reactor, self._link, self._tell)
        self._workers = WorkerPool(self._context)
        self._handlers: dict[Execution, Handler] = {}
        self._files: WeakKeyDictionary[Execution, UnitFiles] = WeakKeyDictionary()
        self._pending: deque[a.Action] = deque()
        self._performing = self._ticking = self._flush_planned = self._urgent = False
        self._folder_removed = False
        self._removals, self._last_removal = 0, 0.0  # How many are under way, and when one last began or ended.
        self._done_at: float | None = None
        self._performers: dict[type[a.Action], Callable[[Any], object]] = {
            a.SendReport: self._send_report,
            a.SetTimer: lambda action: reactor.later(action.seconds, partial(self._tell, action.event)),
            a.SetHosts: self._set_hosts,
            a.StageIn: self._stage_in,
            a.StageOut: self._stage_out,
            a.StartCommand: lambda action: self._start(CommandHandler(self._context, action.execution)),
            a.StartCall: lambda action: self._start(self._call_handler(action.execution)),
            a.SendCall: self._by_handler(lambda handler, action: handler.send_call(action.batch, action.start_by)),
            a.EndBatch: self._by_handler(lambda handler, action: handler.end_batch()),
            a.ResumeCall: self._by_handler(lambda handler, action: handler.resume()),
            a.Retire: self._by_handler(lambda handler, action: handler.retire()),
            a.Terminate: self._by_handler(lambda handler, action: handler.terminate(action.grace)),
            a.GiveUp: self._by_handler(lambda handler, action: handler.give_up()),
            a.Checkpoint: self._by_handler(lambda handler, action: handler.checkpoint(action.signal)),
            a.SampleMemory: self._sample_memory,
            a.FreeGpus: lambda action: self._workers.free_gpus(action.devices),
            a.RemoveSandbox: self._remove_sandbox,
            a.RemoveScratch: self._remove_scratch,
            a.RemoveEmptyFolders: self._remove_empty_folders,
            a.ShutDown: self._shut_down,
        }

    def run(self, supervisor_gone: int) -> int:
        """Run until the agent has left. The descriptor `supervisor_gone` becomes readable if the supervisor dies."""
        reactor, core, link, context = self._reactor, self._core, self._link, self._context
        for number in linux.STOP_SIGNALS:
            leave = e.LeaveRequested(f"its agent got {signal.Signals(number).name}")
            reactor.on_signal(number, partial(self._tell, leave))
        reactor.watch(supervisor_gone, partial(self._on_supervisor_gone, supervisor_gone))
        reactor.later(_SESSION_CHECK_INTERVAL, self._check_session)
        node = context.machine.node
        log.info("Agent on %s: %d cores, %d MiB, GPUs %s", node.host, node.cores, node.memory >> 20, list(node.gpus))
        self._perform(core.open(self._ticket.pilot, self._nodes))
        link.reports.flush()
        link.start()
        self._pace_heartbeat()
        if node.gpus:
            self._look_at_neighbours()
        return context.operations.run_loop(self._loop)

    def _loop(self) -> None:
        """Another thread may take over during `run_waiting`, and then starts from the top."""
        core, context, reports = self._core, self._context, self._link.reports
        operations = context.operations
        while True:
            if operations.waiting:
                operations.run_waiting()
            while actions := core.start_next(linux.steady_time()):
                self._perform(actions)
                operations.run_waiting()
            context.sandboxes.wanted = bool(core.queue)
            if self._urgent and not core.backlog:  # The agent may run out of work, so the service should know at once.
                self._urgent = False
                if context.sandboxes:
                    self._remove(context.sandboxes.clear)
                    operations.run_waiting()
                reports.flush()
            if core.done and not context.processes and self._wind_up():
                return
            if not operations.waiting:
                self._reactor.turn()

    def _wind_up(self) -> bool:
        """Tidy up after the last unit. Return whether the agent may exit."""
        link, now = self._link, time.monotonic()
        if self._done_at is None:
            self._done_at = now
            self._perform(self._core.close())
        link.reports.flush()
        self._reactor.later(0.002 if now - self._done_at < 1 else 0.1, lambda: None)
        if self._removals and now - self._last_removal < _CLEANUP_TIMEOUT:
            return False
        reports_are_safe = link.reports.all_stored or link.reports.all_spooled
        return reports_are_safe or link.dismissed or self._folder_removed or now - self._done_at > _REPORT_TIMEOUT

    def _tell(self, event: e.Event) -> None:
        if type(event) is e.Finished:
            del self._handlers[event.execution]
        self._perform(self._core.handle(event, linux.steady_time()))

    def _perform(self, actions: list[a.Action]) -> None:
        """Performing an action may cause events. Their actions wait for the earlier ones, to keep the core's order."""
        pending, performers = self._pending, self._performers
        pending += actions
        if not self._performing:
            self._performing = True
            while pending:
                action = pending.popleft()
                performers[type(action)](action)
            self._performing = False

    # Sources of events

    def _on_link(self, event: e.Event) -> None:
        self._tell(event)
        if not self._ticking:
            self._ticking = True
            self._reactor.later(TICK_INTERVAL, self._tick)

    def _tick(self) -> None:
        self._ticking = self._core.busy  # The last tick must find the core idle, since it then tidies up.
        self._tell(e.Tick(self._link.reports.store_reachable))
        if self._ticking:
            self._reactor.later(TICK_INTERVAL, self._tick)

    def _pace_heartbeat(self) -> None:
        self._link.heartbeat_due.set()
        self._link.reports.spool_if_late()
        self._reactor.later(HEARTBEAT_INTERVAL, self._pace_heartbeat)

    def _look_at_neighbours(self) -> None:
        self._tell(e.NeighboursDue())
        # Two agents that withdrew their bookings from each other must not try again in step.
        self._reactor.later(NEIGHBOURS_INTERVAL * random.uniform(0.8, 1.2), self._look_at_neighbours)

    def _check_session(self) -> None:
        def look() -> None:
            self._folder_removed = self._ticket.spec.local and not os.path.exists(self._context.ticket_path)

        def tell(_: object) -> None:
            self._tell(e.SessionChecked(self._folder_removed, time.monotonic() - self._link.service_seen))
            self._reactor.later(_SESSION_CHECK_INTERVAL, self._check_session)

        self._context.operations.submit(look, tell)

    def _on_supervisor_gone(self, descriptor: int) -> None:
        self._reactor.unwatch(descriptor)
        self._tell(e.LeaveRequested("its agent's supervisor process was killed", failed=True))

    # Actions

    def _send_report(self, action: a.SendReport) -> None:
        self._link.reports.add(action.report, action.blobs)
        self._urgent |= action.urgent
        if not self._flush_planned:
            self._flush_planned = True
            self._reactor.later(_FLUSH_AFTER, self._flush)

    def _flush(self, delays: int = _MAX_FLUSH_DELAYS) -> None:
        # Each write wakes the service and the script, so reports wait a little longer while plenty of work is queued.
        if delays and self._core.backlog > 2 * self._link.reports.unsent:
            self._reactor.later(_FLUSH_AFTER, partial(self._flush, delays - 1))
        else:
            self._flush_planned = False
            self._link.reports.flush()

    def _set_hosts(self, action: a.SetHosts) -> None:
        self._context.hosts = action.hosts

    def _call_handler(self, execution: Execution) -> Handler:
        if execution.replica is not None:
            replica = cast(ReplicaHandler | None, self._handlers.get(execution.replica))
            return MethodHandler(self._context, execution, self._workers, replica)
        kind = CallHandler if execution.profile.actor is None else ReplicaHandler
        return kind(self._context, execution, self._workers)

    def _start(self, handler: Handler) -> None:
        self._handlers[handler.execution] = handler
        processes = self._context.processes
        processes.descriptor_limit.allow(max(len(processes) + 1, len(self._handlers)))
        try:
            handler.start()
        except (OSError, ValueError) as error:
            handler.finish(Result(Outcome(), f"it cannot be started: {error}"))

    def _by_handler(self, perform: Callable[[Any, Any], None]) -> Callable[[Any], None]:
        """Wrap `perform` so that it gets the handler of the action's execution, unless that has finished."""

        def performer(action: Any) -> None:
            if (handler := self._handlers.get(action.execution)) is not None:
                perform(handler, action)

        return performer

    def _stage_in(self, action: a.StageIn) -> None:
        self._stage(action.execution, UnitFiles.prepare)

    def _stage_out(self, action: a.StageOut) -> None:
        # Other units may have its cores while it waits for an output that is late.
        lend = cache(partial(self._reactor.post, partial(self._tell, e.CoresLent(action.execution))))
        self._stage(action.execution, lambda files: files.collect(lend))

    def _stage(self, execution: Execution, step: Callable[[UnitFiles], Candidate | Trace | None]) -> None:
        files = self._files.setdefault(
            execution, UnitFiles(execution.order, execution.settings, self._ticket, self._context.scratch)
        )
        phase = execution.phase

        def work() -> None:
            try:
                staged = e.Staged(execution, None, step(files))
            except StagingError as error:
                staged = e.Staged(execution, str(error))
            except Exception as failure:
                staged = e.Staged(execution, f"its staging failed: {failure!r}")
            self._reactor.post(partial(self._tell, staged))

        def on_stuck() -> None:
            if execution.phase is phase:
                self._tell(e.Blocked(execution, f"{files.in_use} (a large file, or a slow file system)"))
                self._reactor.later(_STAGING_CHECK_INTERVAL, on_stuck)

        self._context.operations.submit_slow(work, on_stuck)

    def _sample_memory(self, action: a.SampleMemory) -> None:
        handlers = filter(None, map(self._handlers.get, action.executions))
        trees = {handler.execution: handler.tree for handler in handlers if handler.tree is not None}
        try:
            found = self._context.processes.members(list(trees.values()))
        except OSError:
            return
        for execution, members in zip(trees, found, strict=True):
            used, limit = sum(member.memory for member in members), execution.settings.memory_limit
            if limit is not None and used > limit and len(members) > 1:  # Forked children share most of their pages.
                used = sum(map(linux.proportional_memory, members))
            self._tell(e.MemorySampled(execution, used))

    def _remove(self, work: Callable[[], None], then: Callable[[], None] = lambda: None) -> None:
        """Run an operation that removes files. `then` is called when it is done, and also earlier if it takes long."""

        def done(_: object) -> None:
            self._removals, self._last_removal = self._removals - 1, time.monotonic()
            then()

        self._removals, self._last_removal = self._removals + 1, time.monotonic()
        self._context.operations.submit(work, done, then)

    def _remove_sandbox(self, action: a.RemoveSandbox) -> None:
        self._remove_before_report(partial(remove_sandbox, action.path, action.keep_stdout))

    def _remove_scratch(self, action: a.RemoveScratch) -> None:
        self._remove_before_report(partial(self._context.scratch.remove, action.execution.order))

    def _remove_before_report(self, work: Callable[[], None]) -> None:
        held = [self._pending.popleft()] if self._pending and type(self._pending[0]) is a.SendReport else []

        def report() -> None:
            if held:
                self._perform([held.pop()])

        self._remove(work, report)

    def _remove_empty_folders(self, action: a.RemoveEmptyFolders) -> None:
        def remove() -> None:
            self._context.sandboxes.clear()
            for path in action.paths:
                with contextlib.suppress(OSError):
                    os.rmdir(path)

        if action.paths or self._context.sandboxes:
            self._remove(remove, self._restore_descriptor_limit)

    def _restore_descriptor_limit(self) -> None:
        if not self._handlers:
            self._context.processes.descriptor_limit.restore()

    def _shut_down(self, action: a.ShutDown) -> None:
        log.info("Stopping: %s", action.reason)
        self._workers.close()
        self._ask_for_time(action.grace - STOP_GRACE)

    def _ask_for_time(self, seconds: float) -> None:
        """The supervisor allows for the default grace. It waits longer only for an agent whose loop keeps asking."""
        if seconds > 0:
            ask_for_time()
            self._reactor.later(1, partial(self._ask_for_time, seconds - 1))
