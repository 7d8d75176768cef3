"""Keeps a job in the queue behind the one that the service runs in, so that the Session survives that job's death."""

from msgspec.structs import replace

from pilot.model.records import Ending, Manager, Pilot, ScalingRule
from pilot.model.states import State

from .dispatch import Dispatch
from .pilots import Pilots
from .working_set import WorkingSet

_CAN_WAIT = ("slurm", "sge", "pbs", "lsf")  # These launchers can make one job wait for another.
_UNNEEDED = "no work was left for it"


class Successors:
    """A successor serves no manager and counts for no rule until the pilot before it has ended."""

    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, pilots: Pilots) -> None:
        self._working_set, self._pilot_loads, self._pilots = working_set, dispatch.pilot_loads, pilots
        loaded = (each.pilot for each in self._pilot_loads.values())
        self._waiting = [pilot for pilot in loaded if pilot.after is not None and pilot.rule is None]

    def provide(self, own: str) -> None:
        """Queue a successor to the service's own pilot, unless its rule has a pilot in the queue already."""
        if (pilot_load := self._pilot_loads.get(own)) is None or (found := self._wanted_by(pilot_load.pilot)) is None:
            return
        pilot, (manager, rule) = pilot_load.pilot, found
        if not (pilot.live and pilot.job and rule.can_launch and pilot.spec.resource in _CAN_WAIT):
            return
        for other in self._working_set.pilots.values():
            is_queued = other.rule == rule.uid and other.live and other.state is not State.ACTIVE
            # A successor that was refused, or cancelled by the user, is not tried again.
            if is_queued or (other.after == own and other.reason != _UNNEEDED):
                return
        rule.launched += 1
        uid, spec = f"{rule.uid}.{rule.earlier + rule.launched}", replace(rule.spec, after_job=pilot.job)
        self._waiting.append(successor := Pilot(uid, None, spec, after=own))
        self._pilots.launch(successor)
        self._working_set.touch(manager)

    def run(self) -> None:
        """Give each successor to its rule once the pilot before it has ended, or cancel it if it is not needed."""
        for successor in list(self._waiting):
            before = self._working_set.pilots[successor.after or ""]
            if (found := self._wanted_by(before)) is None:
                self._pilots.end(successor, Ending(State.CANCELED, _UNNEEDED))
            elif successor.live and before.uid in self._pilot_loads:
                continue
            elif successor.live:
                successor.rule, successor.serves = found[1].uid, (found[0].uid,)
                self._working_set.touch(successor)
            self._waiting.remove(successor)

    def _wanted_by(self, pilot: Pilot) -> tuple[Manager, ScalingRule] | None:
        """The manager and the rule that made the pilot, if they may need another."""
        for manager in self._working_set.managers.values():
            for rule in manager.rules:
                if rule.uid == pilot.rule and manager.unfinished and not rule.stopped:
                    return manager, rule
        return None
