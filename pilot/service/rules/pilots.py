"""A pilot's life, from its launch until its launcher says that it is gone."""

from collections.abc import Collection

from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.history import first_time
from pilot.model.messages import AddPilots, Grant, Hello, Leaving, RemovePilots, Stop
from pilot.model.records import Ending, Pilot
from pilot.model.states import FINAL, State

from .dispatch import Dispatch
from .events import JobGone, JobSeen, Launched, LaunchFailed
from .ledger import Ledger
from .lifecycle import Lifecycle
from .pilot_load import PilotLoad
from .reports import Reports
from .scheduling import Scheduling

STOP_GRACE = 15.0  # from a Stop order until the launcher is told to cancel
KILL_GRACE = 30.0  # from then until the units move without the launcher's word
START_GRACE = 900.0  # for agents to report once their job runs
_CLOCK_TOLERANCE = 5.0


class Pilots:
    def __init__(
        self, ledger: Ledger, dispatch: Dispatch, lifecycle: Lifecycle, scheduling: Scheduling, reports: Reports
    ) -> None:
        self._ledger, self._dispatch, self._lifecycle = ledger, dispatch, lifecycle
        self._scheduling, self._reports = scheduling, reports
        self._sites = dispatch.sites
        self.agents = {node.agent: site for site in self._sites.values() for node in site.pilot.nodes}
        self.ended: list[Pilot] = []  # for the autoscaler to collect

    def launch(self, pilot: Pilot) -> None:
        """The launcher is called once this is in the journal, so that a successor knows to look for the job."""
        ledger = self._ledger
        pilot.order = ledger.serials(1)[0]
        ledger.pilots[pilot.uid] = pilot
        ledger.move_pilot(pilot, State.PENDING_LAUNCH)
        ledger.move_pilot(pilot, State.LAUNCHING)
        self._sites[pilot.uid] = PilotLoad(pilot, ledger.now)

    def add(self, request: AddPilots) -> None:
        manager = self._ledger.manager(request.manager)
        added = [
            pilot for pilot in map(self._ledger.pilot, dict.fromkeys(request.pilots)) if manager.uid not in pilot.serves
        ]
        serving = [site.pilot for site in self._sites.values() if manager.uid in site.pilot.serves]
        scheduler = self._scheduling.scheduler_of(manager)
        most = scheduler.max_pilots if scheduler is not None else None
        if most is not None and (count := sum(pilot.live for pilot in (*serving, *added))) > most:
            raise BadParameter(
                f"The scheduler {manager.scheduler} serves {most} pilot, and this would make {count}. "
                "Remove the other first, or use 'backfilling' or 'round_robin'."
            )
        for pilot in added:
            pilot.serves += (manager.uid,)
            self._ledger.touch(pilot)

    def remove(self, request: RemovePilots) -> None:
        pilots = [self._ledger.pilot(uid) for uid in request.pilots]
        if strangers := [pilot.uid for pilot in pilots if request.manager not in pilot.serves]:
            raise IncorrectState(
                f"{strangers[0]} is not a pilot of {request.manager}. list_pilots() names those that are."
            )
        for pilot in pilots:
            pilot.serves = tuple(uid for uid in pilot.serves if uid != request.manager)
            self._ledger.touch(pilot)
            for unit in list(self._sites[pilot.uid].bound.values()) if pilot.uid in self._sites else ():
                if unit.manager == request.manager:
                    self._reports.recall(unit, evict=not request.drain)

    def end(self, pilot: Pilot, ending: Ending, kill: bool = False) -> None:
        if pilot.state in FINAL:
            return
        site = self._sites[pilot.uid]
        if pilot.ending is None:
            pilot.ending, pilot.reason, site.since = ending, ending.reason, self._ledger.now
            self._ledger.touch(pilot)
            for node in pilot.nodes:
                self._ledger.send(node.agent, Stop(ending.reason))
            for unit in list(site.bound.values()):
                if unit.assignment is None or unit.assignment.unbooked:
                    self._dispatch.unbind(unit)
        if (kill or pilot.state is not State.ACTIVE) and not pilot.kill:
            pilot.kill, site.since = True, self._ledger.now
            self._ledger.touch(pilot)

    def hello(self, agent: str, report: Hello) -> None:
        pilot, node = self._ledger.pilots.get(report.pilot), report.node
        if agent in self.agents:
            return
        if pilot is None or not pilot.live or any(each.index == node.index for each in pilot.nodes):
            self._ledger.send(agent, Stop("this node is not, or no longer, wanted"))
            return
        # The agent's own calendar gives exact times, so it is used unless it is clearly wrong.
        earliest = max(self._ledger.heard_until, first_time(pilot.history) or 0.0)
        if not earliest - _CLOCK_TOLERANCE <= node.epoch + report.time <= self._ledger.now + _CLOCK_TOLERANCE:
            node.epoch = self._ledger.now - report.time
        node.agent = agent
        pilot.nodes = tuple(sorted((*pilot.nodes, node), key=lambda each: each.index))
        pilot.node_count = report.nodes
        if report.ends is not None:
            pilot.ends_at = min(node.epoch + report.ends, pilot.ends_at or float("inf"))
        self.agents[agent] = self._sites[pilot.uid]
        self._ledger.touch(pilot)
        self._activate(self._sites[pilot.uid])

    def leaving(self, agent: str, report: Leaving) -> None:
        if (site := self.agents.get(agent)) is not None:
            self.end(site.pilot, Ending(State.FAILED if report.failed else State.DONE, report.reason))

    def hear(self, event: Launched | LaunchFailed | JobSeen | JobGone) -> None:
        if (site := self._sites.get(event.pilot)) is None:
            return
        pilot = site.pilot
        if isinstance(event, JobGone):
            if event.crashed and pilot.ending is not None and pilot.ending.state is State.DONE and not pilot.kill:
                pilot.ending = None  # its other agents left in good order only because one had died
            self._finish(site, pilot.ending or Ending(State.FAILED, event.reason, orderly=False), event.log)
        elif isinstance(event, LaunchFailed):
            pilot.refused = True
            self._finish(site, pilot.ending or Ending(State.FAILED, event.reason))
        elif isinstance(event, JobSeen):
            if event.running and site.running_since is None:
                site.running_since = self._ledger.now
            if pilot.live and pilot.state is not State.ACTIVE and pilot.reason != event.reason:
                pilot.reason = event.reason
                self._ledger.touch(pilot)
        elif pilot.job is None:
            pilot.job, pilot.root = event.job, event.root
            self._ledger.move_pilot(pilot, State.PENDING_ACTIVE)
            self._dispatch.site_located(site)
            self._activate(site)

    def tick(self, silent: Collection[str], attached: bool) -> None:
        """Act on the passing of time. `silent` are agents whose lease has run out."""
        now = self._ledger.now
        for site in [self.agents[agent] for agent in sorted(silent) if agent in self.agents]:
            self.end(site.pilot, Ending(State.FAILED, "its agent fell silent", orderly=False), kill=True)
        for site in list(self._sites.values()):
            pilot = site.pilot
            if pilot.ending is not None:
                if not pilot.kill and now - site.since > STOP_GRACE:
                    self.end(pilot, pilot.ending, kill=True)
                elif pilot.kill and now - site.since > KILL_GRACE:
                    reason = f"{pilot.ending.reason}; its launcher could not confirm that it has stopped"
                    self._finish(site, Ending(pilot.ending.state, reason, pilot.ending.orderly))
            elif pilot.state is not State.ACTIVE:
                if site.running_since is not None and now - site.running_since > START_GRACE:
                    self.end(pilot, Ending(State.FAILED, f"its agents did not report within {START_GRACE:.0f} s"))
            elif site.bound or (attached and pilot.spec.local and pilot.rule is None):
                site.kept_at = now
            elif now - max(site.busy_at, site.kept_at) > pilot.spec.idle_timeout and not self._wanted(site):
                self.end(pilot, Ending(State.DONE, f"it had no work for {pilot.spec.idle_timeout:g} s"))

    def _wanted(self, site: PilotLoad) -> bool:
        """Whether an idle pilot stays: as an autoscaler's minimum, or for units that work elsewhere will release."""
        pilot, sites = site.pilot, self._sites.values()
        for rule in (rule for uid in pilot.serves for rule in self._ledger.managers[uid].rules):
            if rule.uid == pilot.rule:
                return sum(each.pilot.live and each.pilot.rule == rule.uid for each in sites) <= rule.min_pilots
        under_way = self._dispatch.transferring or any(each.bound or not each.rooms for each in sites)
        return bool(under_way) and any(
            manager in pilot.serves and site.suits(next(reversed(units.values())))
            for (manager, _), units in self._lifecycle.graph.blocked.items()
        )

    def _activate(self, site: PilotLoad) -> None:
        pilot = site.pilot
        if pilot.live and pilot.state is State.PENDING_ACTIVE and len(pilot.nodes) == pilot.node_count:
            pilot.reason, site.busy_at = None, self._ledger.now
            self._ledger.move_pilot(pilot, State.ACTIVE)
            site.refresh()
            for node in pilot.nodes:
                self._ledger.send(node.agent, Grant(tuple(each.host for each in pilot.nodes)))
            for unit in [unit for unit in site.bound.values() if not site.suits(unit)]:
                self._dispatch.unbind(unit)

    def _finish(self, site: PilotLoad, ending: Ending, log: str = "") -> None:
        pilot = site.pilot
        self.end(pilot, ending)
        for unit in list(site.bound.values()):
            self._reports.lose(unit, site, ending.reason, ending.orderly)
        if not ending.orderly:
            self._reports.blame_interrupted(site, ending.reason)
        pilot.reason, pilot.log = ending.reason, log
        self._ledger.move_pilot(pilot, ending.state)
        del self._sites[pilot.uid]
        for node in pilot.nodes:
            del self.agents[node.agent]
        self.ended.append(pilot)
