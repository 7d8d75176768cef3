"""The agent itself: takes orders, starts jobs as slots come free, and reports."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pilot.launchers.base import AgentTicket
from pilot.model import messages as m
from pilot.model.booking import demand_of
from pilot.model.fit import working_time
from pilot.model.records import Outcome
from pilot.model.states import Action
from pilot.model.work import TAIL_BYTES, Directive
from pilot.store.session_store import SessionStore
from pilot.system import linux

from . import staging
from .commands.job import CommandJob
from .commands.sandbox import sweep
from .core.order_queue import Key, OrderQueue
from .core.slots import Booking, Slots
from .functions.batching import Convoy
from .functions.pool import WorkerPool
from .job import Host, Job, Placeholder
from .link.link import Delivery, Link, Payload
from .node.allocation import Allocation
from .node.limits import Limits
from .node.machine import Machine
from .processes import GRACE, Processes
from .reactor import Reactor

log = logging.getLogger(__name__)
_FLUSH_AFTER = 0.03
_MOST_FLUSH_DELAYS = 2
_WATCH_EVERY = 0.1
_HAND_BACK_AFTER = 1.0  # another pilot may be idle, or the service may want the place for a wider unit
_REPORT_TIMEOUT = 3600.0  # how long a leaving agent keeps its reports for an absent store
_ORPHAN_TIMEOUT = 120.0  # beyond `idle_timeout`, for an idle agent that no service looks after


class Runner:
    def __init__(
        self, ticket: AgentTicket, ticket_path: Path, allocation: Allocation, machine: Machine, store: SessionStore
    ) -> None:
        self._ticket, self._allocation, self._node = ticket, allocation, machine.node
        self._reactor = reactor = Reactor()
        self._link = Link(store, ticket.pilot, machine.node.memory, lambda new: reactor.post(partial(self._take, new)))
        processes = Processes(reactor)
        services = self._finished, self._began, self._ended, self._lend, self._reclaim
        self._host = Host(ticket, str(ticket_path), machine, reactor, processes, self._link, *services)
        self._slots, self._queue = Slots(machine.node, machine.cores, ticket.spec.slots_per_gpu), OrderQueue()
        self._workers = WorkerPool(self._host)
        self._jobs: dict[Key, Job] = {}
        self._staging: set[Job] = set()
        self._reclaiming: dict[Job, Callable[[], None]] = {}
        self._busy_at = now = linux.steady_time()
        self._ends = None if allocation.ends is None else now + working_time(allocation.ends - now)
        self._limits = Limits(processes, now, self._ends)
        self._leaving: str | None = None
        self._done_sandboxes: list[tuple[str, bool]] = []
        self._folders: set[int] = set()
        self._watching = self._flushing = self._urgent = False

    def run(self, keeper_gone: int) -> int:
        reactor, now = self._reactor, linux.steady_time()
        for number in linux.STOP_SIGNALS:
            reactor.on_signal(number, partial(self._leave, f"its agent got {signal.Signals(number).name}"))
        reactor.watch(keeper_gone, partial(self._keeper_died, keeper_gone))
        if self._ends is not None:
            reactor.later(self._ends - now, partial(self._leave, "it reached the end of its wall time"))
        reactor.later(5, self._check_abandoned)
        node = self._node
        log.info("Agent on %s: %d cores, %d MiB, GPUs %s", node.host, node.cores, node.memory >> 20, list(node.gpus))
        self._link.report(m.Hello(self._ticket.pilot, node, self._allocation.nodes, now, self._ends))
        self._link.flush()
        self._link.start()
        while self._leaving is None or self._jobs or self._host.processes:
            reactor.turn()
            self._start_queued()
            self._host.spares.wanted = bool(self._queue)
            if self._urgent and not self._queue:  # nothing else to do: the service should know at once
                self._urgent = False
                self._host.spares.clear()
                self._link.flush()
        self._link.flush()
        self._tidy()
        for done in self._done_sandboxes:
            sweep(*done)
        deadline = time.monotonic() + _REPORT_TIMEOUT
        while not (self._link.settled or self._link.dismissed or self._forsaken()) and time.monotonic() < deadline:
            time.sleep(0.002)
        return 0

    def _take(self, deliveries: list[Delivery]) -> None:
        now = linux.steady_time()
        if any(isinstance(order, m.Cancel | m.Recall) for order, _ in deliveries):
            self._halt()
        for order, payload in deliveries:
            if isinstance(order, m.Run):
                key = order.uid, order.attempt
                if self._leaving is not None:
                    self._report(m.Returned(*key))
                elif order.places:  # every node has booked its part
                    if (holder := self._jobs.get(key)) is not None:
                        self._start(order, holder.booking, payload)
                else:
                    self._queue.add(order, payload, now)
            elif isinstance(order, m.Cancel | m.Recall):
                key = order.uid, order.attempt
                if not self._hand_back(key) and isinstance(order, m.Cancel) and key in self._jobs:
                    self._stop(self._jobs[key], m.Cause.CANCELED, "it was cancelled")
            elif isinstance(order, m.Grant):
                self._host.hosts = order.hosts
            else:
                self._leave(order.reason)
        if not self._watching:
            self._watching = True
            self._reactor.later(_WATCH_EVERY, self._watch)

    def _halt(self) -> None:
        for job in list(self._jobs.values()):
            job.halt()

    def _hand_back(self, key: Key) -> bool:
        if found := self._queue.remove(key):
            self._report(m.Returned(*key))
        return found

    def _start_queued(self) -> None:
        while self._reclaiming:  # a unit that is half done goes before all that have not begun
            job = next(iter(self._reclaiming))
            cores = demand_of(job.profile, self._ticket.spec.slots_per_gpu).cores
            if (booking := self._slots.rebook(job.booking, cores)) is None:
                return
            job.booking = booking
            self._report(m.Lending(*job.key, False))
            self._reclaiming.pop(job)()
        if self._queue:
            for startable in self._queue.startable(self._slots):
                self._start(*startable)

    def _start(self, order: m.Run, booking: Booking, payload: Payload | str | None) -> None:
        job: Job
        if not isinstance(payload, Payload):
            job = Placeholder(self._host, order, booking, None)
        elif payload.function is not None:
            job = Convoy(self._host, order, booking, payload, self._workers, self._queue)
        else:
            job = CommandJob(self._host, order, booking, payload)
            if booking.place.devices:
                self._workers.vacate(booking.place.devices)
        self._began(job)
        if isinstance(payload, str):
            job.stop(m.Cause.FAILED, payload)
        elif job.profile.stages_in and not order.resumed and _on_this_side(job.settings.input_staging):
            copy = partial(staging.stage_in, job.settings, job.sandbox_path, self._ticket.root, order.sources)
            self._stage(job, copy, partial(self._begin, job))
        else:
            self._begin(job)

    def _began(self, job: Job) -> None:
        self._jobs[job.key] = job
        self._report(m.Started(*job.key, job.started, job.booking.place), job.key, urgent=job.payload is None)

    def _stage(self, job: Job, copy: Callable[[], str | None], then: Callable[[str | None], None]) -> None:
        """Move a job's files on a thread, and go on in the loop with the error, if any."""

        def work() -> None:
            try:
                error = copy()
            except Exception as failure:
                error = f"its staging failed: {failure!r}"
            self._reactor.post(partial(done, error))

        def done(error: str | None) -> None:
            self._staging.remove(job)
            then(error)

        self._staging.add(job)
        job.left_sandbox = True
        threading.Thread(target=work, daemon=True).start()

    def _stop(self, job: Job, cause: m.Cause, reason: str, grace: float = GRACE) -> None:
        if job in self._staging:
            job.verdict = job.verdict or (cause, reason)
        else:
            job.stop(cause, reason, grace)

    def _begin(self, job: Job, error: str | None = None) -> None:
        if error is not None or job.verdict is not None:
            job.finish(Outcome(), error)
            return
        try:
            job.start()
        except (OSError, ValueError) as failure:
            job.finish(Outcome(), f"it cannot be started: {failure}")

    def _finished(self, job: Job, cause: m.Cause, outcome: Outcome, reason: str | None, settled: bool = False) -> None:
        if job.verdict is None and outcome.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            # A batch system signals all of a job's processes, and may reach the unit before the agent.
            if self._leaving is not None:
                cause, reason = m.Cause.INTERRUPTED, self._interruption()
            elif not settled and not self._ticket.spec.local:
                self._reactor.later(1, partial(self._finished, job, cause, outcome, reason, True))
                return
        if cause is m.Cause.SUCCEEDED and job.profile.stages_out and _on_this_side(job.settings.output_staging):
            copy = partial(staging.stage_out, job.settings, job.sandbox_path, self._ticket.root)
            self._stage(job, copy, lambda error: self._release(job, m.Cause.FAILED if error else cause, outcome, error))
        else:
            self._release(job, cause, outcome, reason)

    def _release(self, job: Job, cause: m.Cause, outcome: Outcome, reason: str | None) -> None:
        self._reclaiming.pop(job, None)
        self._slots.release(job.booking)
        self._busy_at = linux.steady_time()
        self._ended(job, cause, outcome, reason, self._busy_at)

    def _ended(self, job: Job, cause: m.Cause, outcome: Outcome, reason: str | None, now: float) -> None:
        self._jobs.pop(job.key, None)
        self._folders.add(job.order.order // 1000)
        if cause is m.Cause.SUCCEEDED and job.left_sandbox and not job.profile.stages_out:
            long_result = isinstance(job, CommandJob) and outcome.stdout_size > TAIL_BYTES
            if job.settings.cleanup:
                sweep(job.sandbox_path, long_result)
            elif self._ticket.spec.cleanup:
                self._done_sandboxes.append((job.sandbox_path, long_result))
        reason = reason and reason.encode(errors="backslashreplace").decode()
        report = m.Ended(*job.key, job.started, now, job.booking.place, cause, outcome, reason)
        self._report(report, job.key, job)

    def _lend(self, job: Job) -> None:
        job.booking = self._slots.rebook(job.booking, 0) or job.booking
        self._report(m.Lending(*job.key, True))

    def _reclaim(self, job: Job, then: Callable[[], None]) -> None:
        self._reclaiming[job] = then

    def _report(self, report: m.Report, key: Key | None = None, job: Job | None = None, urgent: bool = True) -> None:
        self._link.report(report, key, job.blobs if job is not None else None)
        self._urgent |= urgent
        if not self._flushing:
            self._flushing = True
            self._reactor.later(_FLUSH_AFTER, self._flush)

    def _flush(self, delays: int = _MOST_FLUSH_DELAYS) -> None:
        if delays and len(self._queue) > 2 * self._link.unsent:  # no hurry, and a batch costs every process a turn
            self._reactor.later(_FLUSH_AFTER, partial(self._flush, delays - 1))
            return
        self._flushing = False
        self._link.flush()

    def _watch(self) -> None:
        now = linux.steady_time()
        self._limits.enforce([job for job in self._jobs.values() if job not in self._staging and not job.moving], now)
        # While the store is away nobody could take the units over, so they stay.
        if self._link.reachable and (overdue := self._queue.older_than(now - _HAND_BACK_AFTER)):
            self._halt()
            for key in overdue:
                self._hand_back(key)
        self._watching = bool(self._jobs or self._queue)
        if self._watching:
            self._reactor.later(_WATCH_EVERY, self._watch)
        else:
            self._tidy()

    def _tidy(self) -> None:
        """Remove the folders of sandboxes that have been left empty."""
        self._host.spares.clear()
        while self._folders:
            with contextlib.suppress(OSError):
                os.rmdir(f"{self._ticket.root}/{self._folders.pop():04d}")

    def _forsaken(self) -> bool:
        return self._ticket.spec.local and not os.path.exists(self._host.ticket_path)

    def _check_abandoned(self) -> None:
        timeout = self._ticket.spec.idle_timeout + _ORPHAN_TIMEOUT
        idle = not self._jobs and linux.steady_time() - self._busy_at > timeout
        if self._forsaken():
            self._leave("its Session's folder was removed")
        elif idle and time.monotonic() - self._link.service_seen > timeout:
            self._leave("it had no work, and its Session's service was away")
        self._reactor.later(5, self._check_abandoned)

    def _keeper_died(self, descriptor: int) -> None:
        self._reactor.unwatch(descriptor)
        self._leave("its agent's keeper process was killed", failed=True)

    def _interruption(self) -> str:
        return f"it was stopped as its pilot ended ({self._leaving})"

    def _leave(self, reason: str, failed: bool = False) -> None:
        if self._leaving is not None:
            return
        log.info("Stopping: %s", reason)
        self._leaving = reason
        self._report(m.Leaving(reason, failed))
        self._halt()
        for key in self._queue.older_than(math.inf):
            self._hand_back(key)
        grace = GRACE
        if self._allocation.ends is not None:
            grace = max(0.1, min(GRACE, (self._allocation.ends - linux.steady_time()) / 2))
        for job in list(self._jobs.values()):
            self._stop(job, m.Cause.INTERRUPTED, self._interruption(), grace)
        self._workers.close()


def _on_this_side(directives: tuple[Directive, ...]) -> bool:
    return any(directive.action is not Action.TRANSFER for directive in directives)
