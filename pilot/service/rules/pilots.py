"""Follows a pilot from its launch until its launcher says that it is gone."""

from collections.abc import Collection

from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.history import first_time
from pilot.model.messages import AddPilots, Grant, Hello, Leaving, RemovePilots, Stop
from pilot.model.reasons import gpu_holders
from pilot.model.records import Ending, Node, Pilot
from pilot.model.states import FINAL, State

from .dispatch import Dispatch
from .events import JobGone, JobSeen, LaunchFailed, PilotEvent, ReportsFound
from .lifecycle import Lifecycle
from .pilot_load import PilotLoad
from .reports import Reports
from .scheduling import Scheduling
from .working_set import WorkingSet

STOP_GRACE = 15.0  # from a Stop order until the launcher is told to cancel
KILL_GRACE = 30.0  # from then until the units move without the launcher's confirmation
START_GRACE = 900.0  # for agents to report once their job runs
_CLOCK_TOLERANCE = 5.0


def _longest_grace(pilot_load: PilotLoad) -> float:
    return max((unit.needs.grace or 0.0 for unit in pilot_load.bound.values()), default=0.0)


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
        self.agents = {
            node.agent: pilot_load for pilot_load in self._pilot_loads.values() for node in pilot_load.pilot.nodes
        }
        self.ended: list[Pilot] = []  # for the autoscaler to collect

    def launch(self, pilot: Pilot) -> None:
        """Record a new pilot. Its launcher is called once that is in the journal, so a successor looks for the job."""
        working_set = self._working_set
        if pilot.uid in working_set.pilots:  # Two clients have replaced the same lost pilot.
            return
        pilot.order = working_set.serials(1)[0]
        working_set.pilots[pilot.uid] = pilot
        working_set.move_pilot(pilot, State.PENDING_LAUNCH)
        working_set.move_pilot(pilot, State.LAUNCHING)
        self._pilot_loads[pilot.uid] = PilotLoad(pilot, working_set.now)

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
        if pilot is None or not pilot.live or any(each.index == node.index for each in pilot.nodes):
            self._working_set.send(agent, Stop("this node is not, or no longer, wanted"))
            return
        # The agent's own wall clock gives exact times, so it is used unless it is clearly wrong.
        earliest = max(self._working_set.inbox_read_at, first_time(pilot.history) or 0.0)
        if not earliest - _CLOCK_TOLERANCE <= node.epoch + report.time <= self._working_set.now + _CLOCK_TOLERANCE:
            node.epoch = self._working_set.now - report.time
        node.agent = agent
        pilot.nodes = tuple(sorted((*pilot.nodes, node), key=lambda each: each.index))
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
        if (pilot_load := self.agents.get(agent)) is not None:
            self.end(pilot_load.pilot, Ending(State.FAILED if report.failed else State.DONE, report.reason))

    def handle_event(self, event: PilotEvent) -> None:
        if (pilot_load := self._pilot_loads.get(event.pilot)) is None:
            return
        pilot = pilot_load.pilot
        if isinstance(event, JobGone):
            if event.crashed and pilot.ending is not None and pilot.ending.state is State.DONE and not pilot.kill:
                pilot.ending = None  # The other agents stopped in good order only because one had died.
            reason = (pilot.state is not State.ACTIVE and event.start_failure) or event.reason
            self._finish(pilot_load, pilot.ending or Ending(State.FAILED, reason, orderly=False), event.log)
        elif isinstance(event, LaunchFailed):
            pilot.refused = True
            self._finish(pilot_load, pilot.ending or Ending(State.FAILED, event.reason))
        elif isinstance(event, ReportsFound):
            if pilot.kill:  # The units must not move while their reports wait for the store.
                pilot_load.ending_since = self._working_set.now
        elif isinstance(event, JobSeen):
            if event.running and pilot_load.running_since is None:
                pilot_load.running_since = self._working_set.now
            if pilot.live and pilot.state is not State.ACTIVE and pilot.reason != event.reason:
                pilot.reason = event.reason
                self._working_set.touch(pilot)
        elif pilot.state is State.LAUNCHING:
            pilot.job, pilot.root = event.job, event.root
            self._working_set.move_pilot(pilot, State.PENDING_ACTIVE)
            self._dispatch.start_staging_in(pilot_load)
            self._activate(pilot_load)

    def tick(self, silent: Collection[str], attached: bool) -> None:
        """Act on the passing of time. `silent` are agents whose lease has run out."""
        now = self._working_set.now
        for pilot_load in [self.agents[agent] for agent in sorted(silent) if agent in self.agents]:
            self.end(pilot_load.pilot, Ending(State.FAILED, "its agent fell silent", orderly=False), kill=True)
        for pilot_load in list(self._pilot_loads.values()):
            pilot = pilot_load.pilot
            if pilot.ending is not None:
                if not pilot.kill and now - pilot_load.ending_since > STOP_GRACE + _longest_grace(pilot_load):
                    self.end(pilot, pilot.ending, kill=True)
                elif pilot.kill and now - pilot_load.ending_since > KILL_GRACE:
                    reason = f"{pilot.ending.reason}; its launcher could not confirm that it has stopped"
                    self._finish(pilot_load, Ending(pilot.ending.state, reason, pilot.ending.orderly))
            elif pilot.state is not State.ACTIVE:
                if pilot_load.running_since is not None and now - pilot_load.running_since > START_GRACE:
                    self.end(pilot, Ending(State.FAILED, f"its agents did not report within {START_GRACE:.0f} s"))
            elif pilot_load.bound or (attached and pilot.spec.local and pilot.rule is None):
                pilot_load.last_needed_at = now
            elif now - max(
                pilot_load.last_busy_at, pilot_load.last_needed_at
            ) > pilot.spec.idle_timeout and not self._wanted(pilot_load):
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

    def _activate(self, pilot_load: PilotLoad) -> None:
        pilot = pilot_load.pilot
        if pilot.live and pilot.state is State.PENDING_ACTIVE and len(pilot.nodes) == pilot.node_count:
            pilot.reason, pilot_load.last_busy_at = None, self._working_set.now
            self._working_set.move_pilot(pilot, State.ACTIVE)
            pilot_load.refresh()
            for node in pilot.nodes:
                self._working_set.send(node.agent, Grant(tuple(each.host for each in pilot.nodes)))
            for unit in [unit for unit in pilot_load.bound.values() if not pilot_load.suits(unit)]:
                self._dispatch.unbind(unit)

    def _finish(self, pilot_load: PilotLoad, ending: Ending, log: str = "") -> None:
        pilot = pilot_load.pilot
        self.end(pilot, ending)
        for unit in list(pilot_load.bound.values()):
            self._reports.lose(unit, pilot_load, ending.reason, ending.orderly)
        if not ending.orderly:
            self._reports.count_loss_for_interrupted(pilot_load, ending.reason)
        pilot.reason, pilot.log = ending.reason, log
        self._working_set.move_pilot(pilot, ending.state)
        del self._pilot_loads[pilot.uid]
        for node in pilot.nodes:
            del self.agents[node.agent]
        self.ended.append(pilot)
