"""Follows a pilot from its launch until its launcher says that it is gone."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import assert_never

from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.features import Feature
from pilot.model.history import first_time, last_time
from pilot.model.messages import AddPilots, Grant, Hello, Leaving, RemovePilots, Stop
from pilot.model.reasons import gpu_holders
from pilot.model.records import Ending, Node, Pilot
from pilot.model.states import FINAL, State

from . import events as e
from .dispatch import Dispatch
from .lifecycle import Lifecycle
from .lost_nodes import LostNodes, can_end_alone
from .pilot_load import PilotLoad
from .reports import Reports
from .scheduling import Scheduling
from .working_set import WorkingSet

STOP_GRACE = 15.0  # from a Stop order until the launcher is told to cancel
KILL_GRACE = 30.0  # from then until the units move without the launcher's confirmation
START_GRACE = 900.0  # for agents to report once their job runs
UNREACHABLE_GRACE = 3600.0  # for a silent job without a known end, while its batch system cannot be asked
ABANDONED_GRACE = 86400.0  # for cancelling a job without a known end, after its pilot was given up
LATE_NODES = "late nodes of "
_PAST_WALL_TIME = 300.0  # A batch system has ended a job this long after its wall time.
_LAUNCHER_SILENCE = 180.0  # A silent agent waits this long for its launcher to say how the job is.
_CLOCK_TOLERANCE = 5.0
_TO_BE_CANCELLED = "; its job may still run, and is cancelled as soon as it can be reached"


def _longest_grace(pilot_load: PilotLoad) -> float:
    return max((unit.needs.grace or 0.0 for unit in pilot_load.bound.values()), default=0.0)


def _late_nodes(pilot: Pilot) -> str:
    """One uid for all the agents that have yet to report. It changes whenever one does, which renews their lease."""
    return f"{LATE_NODES}{pilot.uid} after {len(pilot.nodes)}"


class Pilots:
    def __init__(
        self,
        working_set: WorkingSet,
        dispatch: Dispatch,
        lifecycle: Lifecycle,
        scheduling: Scheduling,
        reports: Reports,
    ) -> None:
        self._working_set, self._dispatch, self._lifecycle = working_set, dispatch, lifecycle
        self._scheduling, self._reports = scheduling, reports
        self._pilot_loads = dispatch.pilot_loads
        self._bad_nodes, self._lost_nodes = reports.bad_nodes, LostNodes(working_set, dispatch, reports)
        self.agents = {
            node.agent: each for each in self._pilot_loads.values() for node in each.pilot.nodes if not node.gone
        }
        self.abandoned = {uid: pilot for uid, pilot in working_set.pilots.items() if pilot.abandoned}
        self._began = working_set.now
        self.activated: list[Pilot] = []  # The autoscaler empties this list and `ended`.
        self.ended: list[Pilot] = []

    def launch(self, pilot: Pilot) -> None:
        """Record a new pilot. Its launcher is called once that is in the journal, so a successor looks for the job."""
        working_set = self._working_set
        if pilot.uid in working_set.pilots:  # Two clients have replaced the same lost pilot.
            return
        pilot.order = working_set.serials(1)[0]
        pilot.avoid = () if pilot.spec.local else self._bad_nodes.hosts_to_avoid(pilot.spec.resource)
        working_set.pilots[pilot.uid] = pilot
        working_set.move_pilot(pilot, State.PENDING_LAUNCH)
        working_set.move_pilot(pilot, State.LAUNCHING)
        pilot_load = self._pilot_loads[pilot.uid] = PilotLoad(pilot, working_set.now)
        earlier = (each for each in working_set.pilots.values() if each.useful)
        pilot_load.resource_worked = any(each.spec.resource == pilot.spec.resource for each in earlier)

    def add(self, request: AddPilots) -> None:
        manager = self._working_set.manager(request.manager)
        added = [
            pilot
            for pilot in map(self._working_set.pilot, dict.fromkeys(request.pilots))
            if manager.uid not in pilot.serves
        ]
        serving = [
            pilot_load.pilot for pilot_load in self._pilot_loads.values() if manager.uid in pilot_load.pilot.serves
        ]
        scheduler = self._scheduling.scheduler_of(manager)
        most = scheduler.max_pilots if scheduler is not None else None
        if most is not None and (count := sum(pilot.live for pilot in (*serving, *added))) > most:
            raise BadParameter(
                f"The scheduler {manager.scheduler} serves {most} pilot, and this would make {count}. "
                "Remove the other first, or use 'backfilling' or 'round_robin'."
            )
        for pilot in added:
            pilot.serves += (manager.uid,)
            self._working_set.touch(pilot)

    def remove(self, request: RemovePilots) -> None:
        pilots = [self._working_set.pilot(uid) for uid in request.pilots]
        if unrelated := [pilot.uid for pilot in pilots if request.manager not in pilot.serves]:
            raise IncorrectState(
                f"{unrelated[0]} is not a pilot of {request.manager}. list_pilots() names those that are."
            )
        for pilot in pilots:
            pilot.serves = tuple(uid for uid in pilot.serves if uid != request.manager)
            self._working_set.touch(pilot)
            for unit in list(self._pilot_loads[pilot.uid].bound.values()) if pilot.uid in self._pilot_loads else ():
                if unit.manager == request.manager:
                    self._reports.recall(unit, evict=not request.drain)

    def end(self, pilot: Pilot, ending: Ending, kill: bool = False) -> None:
        """Tell a pilot's agents to stop, and with `kill` have its job cancelled. It is final once the job is gone."""
        if pilot.state in FINAL:
            return
        pilot_load = self._pilot_loads[pilot.uid]
        if pilot.ending is None:
            pilot.ending, pilot.reason, pilot_load.ending_since = ending, ending.reason, self._working_set.now
            self._working_set.touch(pilot)
            for node in pilot.nodes:
                if node.ending is None:
                    self._working_set.send(node.agent, Stop(ending.reason))
            for unit in list(pilot_load.bound.values()):
                if unit.assignment is None or unit.assignment.unbooked:
                    self._dispatch.unbind(unit)
        if (kill or pilot.state is not State.ACTIVE) and not pilot.kill:
            pilot.kill, pilot_load.ending_since = True, self._working_set.now
            self._working_set.touch(pilot)

    def hello(self, agent: str, report: Hello) -> None:
        """Give a node to the first agent that reports for it, and stop any other."""
        pilot, node = self._working_set.pilots.get(report.pilot), report.node
        if agent in self.agents:
            self._note_taken_gpus(self.agents[agent], node)
            return
        at = bisect_left(pilot.nodes, node.index, key=attrgetter("index")) if pilot is not None else 0
        if pilot is None or not pilot.live or any(each.index == node.index for each in pilot.nodes[at : at + 1]):
            self._working_set.send(agent, Stop("this node is not, or no longer, wanted"))
            return
        # The agent's own wall clock gives exact times, so it is used unless it is clearly wrong.
        earliest = max(self._working_set.inbox_read_at, first_time(pilot.history) or 0.0)
        if not earliest - _CLOCK_TOLERANCE <= node.epoch + report.time <= self._working_set.now + _CLOCK_TOLERANCE:
            node.epoch = self._working_set.now - report.time
        node.agent = agent
        if pilot.rule is not None:  # Whoever starts a pilot by hand may have mended the host.
            node.set_aside = self._bad_nodes.remembered(pilot.spec.resource).get(node.host)
        pilot.nodes = (*pilot.nodes[:at], node, *pilot.nodes[at:])
        pilot.node_count = report.nodes
        if report.ends is not None:
            pilot.ends_at = min(node.epoch + report.ends, pilot.ends_at or float("inf"))
        self.agents[agent] = self._pilot_loads[pilot.uid]
        self._working_set.touch(pilot)
        self._activate(self._pilot_loads[pilot.uid])

    def _note_taken_gpus(self, pilot_load: PilotLoad, node: Node) -> None:
        for node_load in pilot_load.node_loads:
            if node_load.node.index == node.index and pilot_load.pilot.live:
                node_load.set_taken(node.taken)
                pilot_load.pilot.reason, pilot_load.last_busy_at = gpu_holders(pilot_load.pilot), self._working_set.now
                self._working_set.touch(pilot_load.pilot)

    def leaving(self, agent: str, report: Leaving) -> None:
        if (pilot_load := self.agents.get(agent)) is None:
            return
        pilot, ending = pilot_load.pilot, Ending(State.FAILED if report.failed else State.DONE, report.reason)
        if pilot.ends_at is not None and self._working_set.now >= pilot.ends_at - 1:
            self.end(pilot, ending)
        else:
            self._end_node(pilot_load, next(node for node in pilot.nodes if node.agent == agent), ending)

    def handle_event(self, event: e.PilotEvent) -> None:
        if (pilot_load := self._pilot_loads.get(event.pilot)) is None:
            if (left := self.abandoned.get(event.pilot)) is not None:
                if isinstance(event, e.JobGone):
                    self._forget_job(left, "its job has ended since")
                elif isinstance(event, e.LaunchFailed) and left.job is None:
                    self._forget_job(left, "its launch has failed since")
            return
        pilot, now = pilot_load.pilot, self._working_set.now
        match event:
            case e.Launched():
                pilot_load.refused = False
                if pilot.state is State.LAUNCHING:
                    pilot.job, pilot.root, pilot.batch = event.job, event.root, event.batch
                    self._set_reason(pilot, None)
                    self._working_set.move_pilot(pilot, State.PENDING_ACTIVE)
                    self._dispatch.start_staging_in(pilot_load)
                    self._activate(pilot_load)
            case e.LaunchPostponed():
                pilot_load.refused = True
                self._set_reason(pilot, event.reason)
            case e.LaunchFailed():
                pilot.refused = True
                self._finish(pilot_load, pilot.ending or Ending(State.FAILED, event.reason))
            case e.JobSeen():
                pilot_load.seen_at, pilot_load.excused_since = now, None
                pilot_load.set_suspended(False)
                if event.running and pilot_load.running_since is None:
                    pilot_load.running_since = now
                self._set_reason(pilot, gpu_holders(pilot) if pilot.state is State.ACTIVE else event.reason)
            case e.JobSuspended():
                pilot_load.excused_since, pilot_load.running_since = now, None
                pilot_load.set_suspended(True)
                self._set_reason(pilot, "its job is suspended")
            case e.JobUnreachable():
                pilot_load.excused_since = now if pilot_load.excused_since is None else pilot_load.excused_since
                self._set_reason(pilot, f"its job cannot be reached for now: {event.reason}")
            case e.ReportsFound():  # No unit may move while its reports wait for the store.
                pilot_load.ending_since = now if pilot.kill else pilot_load.ending_since
                pilot_load.ending_nodes = dict.fromkeys(pilot_load.ending_nodes, now)
            case e.AgentEnded():
                self._agent_ended(pilot_load, event)
            case e.JobGone():
                self._job_gone(pilot_load, event)
            case _:
                assert_never(event)

    def expected(self) -> Iterator[str]:
        """The uids that must keep their leases: the agents, and the late nodes of a job that has begun to report."""
        yield from self.agents
        for pilot_load in self._pilot_loads.values():
            if pilot_load.pilot.nodes and not pilot_load.node_loads and not self._is_excused(pilot_load):
                yield _late_nodes(pilot_load.pilot)

    def excused_agents(self) -> Iterator[str]:
        """The agents whose silence means nothing, since their job is suspended or the link to its cluster is down."""
        for pilot_load in self._pilot_loads.values():
            if self._is_excused(pilot_load):
                yield from (node.agent for node in pilot_load.pilot.nodes)

    def tick(self, silent: Collection[str], attached: bool) -> None:
        """Act on the passing of time. `silent` are agents whose lease has run out."""
        now = self._working_set.now
        for pilot_load in list(self._pilot_loads.values()):
            pilot = pilot_load.pilot
            if silent or pilot_load.silent_since:
                self._end_silent(pilot_load, silent)
            if pilot.ending is not None:
                if not pilot.kill and now - pilot_load.ending_since > STOP_GRACE + _longest_grace(pilot_load):
                    self.end(pilot, pilot.ending, kill=True)
                elif pilot.kill and now - pilot_load.ending_since > KILL_GRACE:
                    self._give_up(pilot_load, pilot.ending)
            elif pilot.state is State.ACTIVE:
                self._check_nodes(pilot_load)
                self._check_idle(pilot_load, attached)
            elif _late_nodes(pilot) in silent:  # A node has died as the job started.
                self._activate(pilot_load, overdue=True)
            elif pilot_load.running_since is not None and now - pilot_load.running_since > START_GRACE:
                self._activate(pilot_load, overdue=True)
                if not pilot_load.node_loads:
                    self.end(pilot, Ending(State.FAILED, f"its agents did not report within {START_GRACE:.0f} s"))
        for pilot in list(self.abandoned.values()):
            ends_at = pilot.ends_at or (last_time(pilot.history) or 0) + ABANDONED_GRACE
            if now > max(ends_at, self._began) + _PAST_WALL_TIME:
                advice = f"cancel the job {pilot.job}" if pilot.job else "cancel its job, if it has one"
                self._forget_job(pilot, "its wall time is over" if pilot.ends_at else advice)

    def _set_reason(self, pilot: Pilot, reason: str | None) -> None:
        if pilot.live and pilot.reason != reason:
            pilot.reason = reason
            self._working_set.touch(pilot)

    def _is_excused(self, pilot_load: PilotLoad) -> bool:
        if (since := pilot_load.excused_since) is None:
            return False
        ends_at = pilot_load.pilot.ends_at
        until = since + UNREACHABLE_GRACE if ends_at is None else ends_at + _PAST_WALL_TIME
        return pilot_load.suspended or self._working_set.now < until

    def _end_silent(self, pilot_load: PilotLoad, silent: Collection[str]) -> None:
        """A batch job may have been suspended since its launcher last looked, so wait for its next look."""
        pilot, now = pilot_load.pilot, self._working_set.now
        nodes = [node for node in pilot.nodes if node.agent in silent and not self._is_excused(pilot_load)]
        pilot_load.silent_since = {node.agent: pilot_load.silent_since.get(node.agent, now) for node in nodes}
        for node in nodes:
            since = pilot_load.silent_since[node.agent]
            if not pilot.batch or pilot_load.seen_at > since or now - since > _LAUNCHER_SILENCE:
                self._end_node(pilot_load, node, Ending(State.FAILED, "its agent fell silent", False), kill=True)

    def _end_node(self, pilot_load: PilotLoad, node: Node, ending: Ending, kill: bool = False) -> None:
        """End the node alone if the pilot can go on, and otherwise the pilot."""
        pilot = pilot_load.pilot
        if node.ending is not None:
            return
        if pilot.live and pilot.state is State.ACTIVE and can_end_alone(pilot_load, node):
            self._lost_nodes.end(pilot_load, node, ending)
        else:
            self.end(pilot, ending, kill)

    def _agent_ended(self, pilot_load: PilotLoad, event: e.AgentEnded) -> None:
        pilot = pilot_load.pilot
        if (node := next((node for node in pilot.nodes if node.supervisor == event.supervisor), None)) is None:
            pilot_load.failed_agents[event.supervisor] = event
            self._activate(pilot_load)
        elif pilot.live and not node.gone:
            self._end_node(pilot_load, node, Ending(State.FAILED, event.reason, orderly=False), kill=True)
            if node.ending is not None:
                self._finish_node(pilot_load, node, confirmed=True)

    def _finish_node(self, pilot_load: PilotLoad, node: Node, confirmed: bool) -> None:
        self._lost_nodes.finish(pilot_load, node, confirmed)
        del self.agents[node.agent]

    def _check_nodes(self, pilot_load: PilotLoad) -> None:
        pilot, now = pilot_load.pilot, self._working_set.now
        for index, since in list(pilot_load.ending_nodes.items()):
            if self._is_excused(pilot_load):
                pilot_load.ending_nodes[index] = now
            elif now - since > KILL_GRACE + _longest_grace(pilot_load):
                self._finish_node(pilot_load, pilot.nodes[index], confirmed=False)
        if any(unit.assignment is not None for unit in pilot_load.bound.values()):
            return
        if not pilot_load.usable:
            host, finding = next((node.host, node.set_aside) for node in pilot.nodes if node.set_aside is not None)
            self.end(pilot, Ending(State.FAILED, f"its node {host} was set aside: {finding.reason}"))
        elif self._bad_nodes.needs_other_hosts(pilot):
            self.end(pilot, Ending(State.DONE, "units kept failing on it, so a job on other nodes takes its place"))

    def _check_idle(self, pilot_load: PilotLoad, attached: bool) -> None:
        pilot, now = pilot_load.pilot, self._working_set.now
        idle_for = now - max(pilot_load.last_busy_at, pilot_load.last_needed_at)
        if pilot_load.bound or pilot_load.is_held_back or (attached and pilot.spec.local and pilot.rule is None):
            pilot_load.last_needed_at = now
        elif idle_for > pilot.spec.idle_timeout and not self._wanted(pilot_load):
            self.end(pilot, Ending(State.DONE, f"it had no work for {pilot.spec.idle_timeout:g} s"))

    def _wanted(self, pilot_load: PilotLoad) -> bool:
        """Whether an idle pilot is kept, for an autoscaler's minimum or for units whose parents are under way."""
        pilot, pilot_loads = pilot_load.pilot, self._pilot_loads.values()
        if pilot_load.lacks_gpus and any(
            pilot_load.suits(unit) for uid in pilot.serves for unit in self._dispatch.ready[uid].firsts()
        ):
            return True
        for rule in (rule for uid in pilot.serves for rule in self._working_set.managers[uid].rules):
            if rule.uid == pilot.rule:
                return sum(each.pilot.live and each.pilot.rule == rule.uid for each in pilot_loads) <= rule.min_pilots
        if any(self._working_set.managers[uid].joined for uid in pilot.serves):
            return True  # A unit runs here if its twin in another Session fails.
        under_way = self._dispatch.transferring or any(each.bound or not each.node_loads for each in pilot_loads)
        return bool(under_way) and any(
            manager in pilot.serves and pilot_load.suits(next(reversed(units.values())))
            for (manager, _), units in self._lifecycle.graph.blocked.items()
        )

    def _activate(self, pilot_load: PilotLoad, overdue: bool = False) -> None:
        """Put a pilot to work once each of its agents has reported or failed, or with those that have if `overdue`."""
        pilot, failed = pilot_load.pilot, pilot_load.failed_agents
        if not (pilot.live and pilot.state is State.PENDING_ACTIVE and pilot.nodes):
            return
        if len(pilot.nodes) + len(failed) < pilot.node_count and not overdue:
            return
        self._lost_nodes.fill_in(pilot_load, [(each.host, each.reason) for each in failed.values()])
        pilot.reason, pilot_load.last_busy_at = None, self._working_set.now
        self._working_set.move_pilot(pilot, State.ACTIVE)
        pilot_load.refresh()
        hosts = tuple(node.host for node in pilot.nodes)
        for node in pilot.nodes:
            if not node.gone:
                self._working_set.send(node.agent, Grant(() if Feature.READS_HOSTS in node.features else hosts))
        self._dispatch.drop_nodes(pilot_load)
        self.activated.append(pilot)

    def _job_gone(self, pilot_load: PilotLoad, event: e.JobGone) -> None:
        pilot = pilot_load.pilot
        explained = any(node.ending is not None and not node.ending.orderly for node in pilot.nodes)
        if event.crashed and pilot.ending and pilot.ending.state is State.DONE and not (pilot.kill or explained):
            pilot.ending = None  # The other agents stopped in good order only because one had died.
        if pilot.state is not State.ACTIVE and pilot.ending is None:
            pilot.failed_on = event.hosts
        reason = (pilot.state is not State.ACTIVE and event.start_failure) or event.reason
        self._finish(pilot_load, pilot.ending or Ending(State.FAILED, reason, orderly=False), event.log)

    def _give_up(self, pilot_load: PilotLoad, ending: Ending) -> None:
        pilot, reason = pilot_load.pilot, f"{ending.reason}; its launcher could not confirm that it has stopped"
        if pilot.batch or (pilot.state is State.LAUNCHING and not pilot.spec.local):  # A launch may yet queue a job.
            pilot.abandoned, self.abandoned[pilot.uid], reason = True, pilot, reason + _TO_BE_CANCELLED
        self._finish(pilot_load, Ending(ending.state, reason, ending.orderly))

    def _forget_job(self, pilot: Pilot, note: str) -> None:
        del self.abandoned[pilot.uid]
        pilot.abandoned, pilot.reason = False, f"{(pilot.reason or '').removesuffix(_TO_BE_CANCELLED)}; {note}"
        self._working_set.touch(pilot)

    def _finish(self, pilot_load: PilotLoad, ending: Ending, log: str = "") -> None:
        pilot = pilot_load.pilot
        self.end(pilot, ending)
        self._reports.lose_pilot(pilot_load, ending)
        pilot.reason, pilot.log = ending.reason, log
        self._working_set.move_pilot(pilot, ending.state)
        del self._pilot_loads[pilot.uid]
        for node in pilot.nodes:
            self.agents.pop(node.agent, None)
        self.ended.append(pilot)
