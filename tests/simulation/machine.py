"""A node on simulated time. The agent's real core decides, and this file plays its processes, workers and files."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from pilot.agent.core import actions as a
from pilot.agent.core import events as e
from pilot.agent.core.agent import HAND_BACK_AFTER, AgentCore
from pilot.agent.core.execution import Execution, Payload, Result
from pilot.agent.core.neighbours import Neighbours
from pilot.agent.link.reports import report_key
from pilot.model import messages as m
from pilot.model.features import SUPPORTED
from pilot.model.fit import checkpoint_notice, working_time
from pilot.model.records import Node, Outcome, Profile, Unit, profile_of
from pilot.model.states import Action
from pilot.model.work import Work, encode_settings

BATCH_LIMIT = 4
STAGING_TIME = 0.05
DYING_TIME = 0.2
_JUST_AFTER = 1e-6
_COPY = [{"source": "a", "target": "b", "action": Action.COPY.value}]


class Script(Struct, frozen=True):
    """What a simulated unit does. It stands in the place of its work."""

    seconds: float = 1.0
    failures: int = 0  # So many of its first tries fail.
    lends: bool = False  # It gives up its cores for its first half.
    call: bool = False  # It is a function call, so it may be part of a batch.
    copies: bool = False  # The agent stages files for it, if its profile says that it stages any.
    timeout: float | None = None
    unstored: int = 0  # The results of so many of its first tries cannot be stored, as on a full disk.
    crashes: int = 0  # So many of its first tries kill its actor's process.


def new_unit(uid, manager, seconds=1.0, **fields):
    """A unit as a client would submit it. `fields` are those of Script, Profile and Unit."""
    script, needs = (
        {name: fields.pop(name) for name in list(fields) if name in kind.__struct_fields__}
        for kind in (Script, Profile)
    )
    profile = Profile(**needs, estimated="estimate" in fields)
    return Unit(uid, manager, encode(profile), encode(Script(seconds, **script)), **fields)


def nodes_for(spec, hosts=None):
    """Without `hosts`, the nodes are those of an earlier release, whose agents cannot be stopped one by one."""
    count = spec.nodes or 1
    gpus = tuple(f"gpu{index}" for index in range((spec.gpus or 0) // count))
    memory = (spec.memory or 64 << 30) // count
    nodes = [Node(at, f"node{at}", 1, spec.cores // count, memory, gpus, (8 << 30,) * len(gpus)) for at in range(count)]
    for node, host in zip(nodes, hosts or (), strict=False):
        node.host, node.supervisor, node.features = host, f"{host}.1", SUPPORTED
    return nodes


def result_of(uid, attempt):
    return f"{uid}/{attempt}".encode()


def payload_of(order):
    if not isinstance(order, m.Run) or order.work is None:
        return None
    script = decode(order.work, type=Script)
    settings = {"timeout": script.timeout} | (
        {"input_staging": _COPY, "output_staging": _COPY} if script.copies else {}
    )
    function = b"function" if script.call or script.lends or profile_of(order.profile).actor else None
    return Payload(Work(encode_settings(settings), function), function, order.inputs)


@dataclass(eq=False)
class Process:
    """A try that really ran."""

    order: m.Run
    execution: Execution
    pilot: str
    started: float
    due: float
    cause: m.Cause = m.Cause.SUCCEEDED  # How it really ends, whatever the core makes of that.
    stopped: float | None = None
    inputs: tuple = ()
    constructed: bool = False  # It is a replica, and stays until it is ended.
    killed: bool = False  # It died with its agent, so it is never reported.

    @property
    def booking(self):
        return self.execution.booking


@dataclass
class Batch:
    """A worker's view of its batch. The core learns of its progress only when the batch ends."""

    waiting: deque
    start_by: float
    returned: list = field(default_factory=list)


class Machine:
    """Every unit fails at once on a host whose name starts with "bad"."""

    def __init__(self, pilot, spec, node, now, on_start=lambda process: None):
        self.pilot, self.spec, self.node, self._on_start = pilot, spec, node, on_start
        self._now, self._boot = now, now - 100  # Its steady clock is not the world's.
        node.epoch += self._boot
        wall_time_end = 100 + spec.seconds if spec.seconds else None
        self.core = AgentCore(spec, node, Neighbours(list(range(node.cores))), "/sandboxes", 100, wall_time_end)
        self._work_ends = now + working_time(spec.seconds) if spec.seconds else math.inf
        self.processes, self._batches = {}, {}  # Both are by execution.
        self._unstored = set()
        self._reports, self._agenda, self._serials = {}, [], count()
        self._perform(self.core.open(pilot, spec.nodes or 1))

    def collect(self):
        reports, self._reports = list(self._reports.values()), {}
        return reports

    @property
    def finished(self):
        return self.core.done and not self._reports

    @property
    def next_change(self):
        return self._agenda[0][0] if self._agenda and self.core.busy else math.inf

    @property
    def bookings(self):
        """Those of the running processes, and of the executions that hold slots without one."""
        return [each.booking for each in {*self.processes, *self.core.executions.values()}]

    def take(self, orders, now):
        self._now = now
        if orders:
            self._tell(e.OrdersArrived([(order, payload_of(order)) for order in orders]))
            self._at(now + HAND_BACK_AFTER + _JUST_AFTER, lambda: None)  # The tick in `advance` hands them back.

    def advance(self, now):
        self._now = now
        while self._agenda and self._agenda[0][0] <= now:
            _, _, step, arguments = heapq.heappop(self._agenda)
            step(*arguments)
        while actions := self.core.start_next(now - self._boot):
            self._perform(actions)
        self._tell(e.Tick())

    def leave(self, reason, now):
        self._now = now
        self._tell(e.LeaveRequested(reason))

    def kill(self, now):
        for process in self.processes.values():
            process.stopped, process.killed = now, True
        self.processes, self._agenda = {}, []

    def _at(self, time, step, *arguments):
        heapq.heappush(self._agenda, (time, next(self._serials), step, arguments))

    def _tell(self, event):
        self._perform(self.core.handle(event, self._now - self._boot))

    def _perform(self, actions):
        """Answers come after all of `actions`, as in the real loop."""
        for answer in [self._perform_one(action) for action in actions]:
            if answer is not None:
                self._tell(answer)

    def _perform_one(self, action):
        now = self._now
        match action:
            case a.SendReport(report):
                if isinstance(report, m.Ended) and (report.uid, report.attempt) in self._unstored:
                    report = replace(report, cause=m.Cause.FAILED, reason="its result cannot be stored")
                self._reports[report_key(report)] = report
            case a.SetTimer(seconds, event):
                self._at(now + seconds, self._tell, event)
            case a.StageIn(execution) | a.StageOut(execution):
                self._at(now + STAGING_TIME, self._tell, e.Staged(execution))
            case a.StartCommand(execution):
                self._spawn(execution.order, execution, now)
                return e.Spawned(execution)
            case a.StartCall(execution):
                return e.WorkerReady(execution, BATCH_LIMIT)
            case a.SendCall(execution, calls, start_by):
                if calls:
                    assert [uid for uid, _ in calls] == [order.uid for order in execution.batch]
                    self._batches[execution] = Batch(deque(execution.batch), start_by + self._boot)
                self._spawn(execution.order, execution, now)
            case a.EndBatch(execution) if batch := self._batches.get(execution):
                self._at(batch.start_by, self._end_batch, execution, batch)
            case a.Terminate(execution) if execution in self.processes:
                self._cut_short(self.processes[execution], now + DYING_TIME, m.Cause.INTERRUPTED)
            case a.Retire(execution):
                self._cut_short(self.processes[execution], now + STAGING_TIME, m.Cause.SUCCEEDED)
            case a.Checkpoint(execution):
                self._cut_short(self.processes[execution], now, m.Cause.CHECKPOINTED)
        return None

    def _spawn(self, order, execution, now):
        script, profile = decode(order.work, type=Script), execution.profile
        process = Process(order, execution, self.pilot, now, now + script.seconds / (2 if order.resumed else 1))
        if self.node.host.startswith("bad"):
            process.due = now + 0.01
        if order.number <= script.failures or self.node.host.startswith("bad"):
            process.cause = m.Cause.FAILED
        if order.number <= script.crashes:
            process.cause = m.Cause.INTERRUPTED
        process.inputs = execution.payload.inputs if order is execution.order else ()
        self.processes[execution] = process
        self._on_start(process)
        self._at(process.due, self._exit, process)
        limits = [now + script.timeout] if script.timeout else []
        if profile.checkpoint_signal and self.spec.seconds:
            limits.append(self._work_ends - checkpoint_notice(profile, working_time(self.spec.seconds)))
        for time in limits:  # This tick only enforces the limit. Orders are handed back after the starts.
            self._at(time + _JUST_AFTER, self._tell, e.Tick(store_reachable=False))
        if script.lends:
            self._at(now, self._lend, process)
            self._at(now + script.seconds / 2, self._reclaim, process)

    def _lend(self, process):
        if process.stopped is None:
            self._end_batch(process.execution, self._batches.get(process.execution))
            self._tell(e.CoresLent(process.execution))

    def _reclaim(self, process):
        if process.stopped is None:
            self._tell(e.CoresReclaimed(process.execution))

    def _cut_short(self, process, time, cause):
        if time < process.due:
            process.due, process.cause = time, cause
            self._at(time, self._exit, process)

    def _exit(self, process):
        if process.stopped is not None:
            return
        order, execution, batch = process.order, process.execution, self._batches.get(process.execution)
        succeeded, stopped = process.cause is m.Cause.SUCCEEDED, execution.stopped_for is not None
        if execution.profile.is_replica and succeeded and not (process.constructed or stopped):
            process.constructed, process.due = True, math.inf
            self._tell(e.Constructed(execution))
            return
        dies = process.cause is m.Cause.INTERRUPTED or stopped
        if execution.profile.actor is not None and dies and not (process.constructed and succeeded):
            self._end_actor_process(execution.replica or execution)
            return
        del self.processes[execution]
        process.stopped = self._now
        if succeeded:
            result = Result(Outcome(0, result=result_of(order.uid, order.attempt)))
            if order.number <= decode(order.work, type=Script).unstored and not stopped:
                self._unstored.add((order.uid, order.attempt))
        else:
            result = Result(Outcome(1), "it raised MemoryError" if execution.profile.memory else "it failed")
        if succeeded and batch and batch.waiting and process.due < batch.start_by:
            batch.returned.append((result, process.due - self._boot))
            self._spawn(batch.waiting.popleft(), execution, process.due)
        else:
            self._end_batch(execution, batch)
            self._tell(e.Finished(execution, result))

    def _end_actor_process(self, replica):
        """The core hears of the replica's end first, and then of that of the call which was running."""
        executions = [replica, *(each for each in self.processes if each.replica is replica)]
        for process in map(self.processes.pop, executions):
            process.stopped, process.cause = self._now, m.Cause.INTERRUPTED
        for execution in executions:
            self._end_batch(execution, self._batches.get(execution))
        for execution in executions:
            self._tell(e.Finished(execution, Result(Outcome(-9), "the actor's process died", crashed=True)))

    def _end_batch(self, execution, batch):
        if batch is not None and self._batches.get(execution) is batch:
            del self._batches[execution]
            if batch.returned:
                self._tell(e.BatchAdvanced(execution, batch.returned))
            self._tell(e.BatchEnded(execution))
