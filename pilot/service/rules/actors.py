"""Sends each actor's calls to its replicas in order, stops actors, and fails the calls that no replica is left for.

A replica is a unit that is placed like any other. It runs the constructor, reports that it is ready, and then holds its
slots. A call books nothing and passes no scheduler: it is ordered for one try of one replica. An agent starts a try's
calls in order, and hands one back only if it is cancelled or that try takes no more. So the order holds as long as a
replica gets no call while any that went to its earlier try is still out.
"""

from pilot.model.messages import Recall, StopActor
from pilot.model.reasons import label
from pilot.model.records import Unit
from pilot.model.states import State

from .actor_table import Actor
from .dispatch import STAGING_OUT, Dispatch
from .lifecycle import Lifecycle
from .working_set import WorkingSet

_STOPPED = "its actor was stopped"


class Actors:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, lifecycle: Lifecycle) -> None:
        self._working_set, self._dispatch, self._lifecycle = working_set, dispatch, lifecycle
        self._table = dispatch.actors

    def stop(self, request: StopActor) -> None:
        """Take no more calls. The replicas end once the earlier calls have."""
        if (actor := self._table.get(request.actor)) is None:
            return
        self._mark_stopped(actor)
        if request.cancel:
            for unit in reversed(list(self._working_set.units.values())):
                if (part := unit.needs.actor) is not None and part.uid == request.actor and part.method:
                    self._lifecycle.cancel(unit, _STOPPED)

    def stop_idle(self) -> set[str]:
        """Stop the actors that have no call, as their Session closes. Return the replicas that will end as Done."""
        for actor in self._table.values():
            if not actor.has_calls:
                self._mark_stopped(actor)
                self._retire(actor)
        replicas = (replica for actor in self._table.values() for replica in actor.replicas.values())
        return {
            each.uid
            for each in replicas
            if each.state in STAGING_OUT or (each.stopped_at and each.assignment and each.assignment.recalled)
        }

    def serve(self) -> None:
        """Order the calls whose turn it is. Ending one actor's units may release another's, so that is repeated."""
        while any([self._settle(actor) for actor in list(self._table.values())]):  # noqa: C419 (all must be settled)
            pass
        for uid, actor in list(self._table.items()):
            self._order_calls(actor)
            self._publish(actor)
            if not actor.replicas and not actor.has_calls:
                del self._table[uid]

    def _mark_stopped(self, actor: Actor) -> None:
        working_set = self._working_set
        actor.stopped_at = actor.stopped_at or working_set.session.serial
        for replica in actor.replicas.values():
            replica.stopped_at = actor.stopped_at
            working_set.touch_unit(replica)
            manager = working_set.managers[replica.manager]
            manager.replicas[replica.uid] = ""  # Another actor may take the name now.
            working_set.touch(manager)

    def _settle(self, actor: Actor) -> bool:
        """End the calls and replicas that have nothing left to wait for. Return whether there were any."""
        ended = False
        while actor.too_late:
            self._lifecycle.fail(actor.too_late.pop(), f"{_STOPPED} before the call was submitted")
            ended = True
        if not actor.replicas and actor.first_waiting() is not None:
            reason = self._why_gone(actor)
            while (call := actor.first_waiting()) is not None:
                self._lifecycle.fail(call, reason)
            ended = True
        if actor.stopped_at and not actor.has_calls:
            count = len(actor.replicas)
            self._retire(actor)
            ended |= len(actor.replicas) < count
        return ended

    def _retire(self, actor: Actor) -> None:
        for replica in list(actor.replicas.values()):
            if replica.state in STAGING_OUT:
                continue
            if (assignment := replica.assignment) is None or not assignment.ready:
                self._lifecycle.cancel(replica, f"{_STOPPED} before its constructor had returned")
            elif not assignment.recalled:
                assignment.recalled = True
                self._working_set.touch_unit(replica)
                self._dispatch.send_order(replica, Recall(replica.uid, replica.attempt))

    def _why_gone(self, actor: Actor) -> str:
        replicas = list(filter(None, map(self._working_set.units.get, actor.part.replica_uids)))
        for replica in replicas:
            if replica.state is State.FAILED or (replica.state is State.CANCELED and not replica.stopped_at):
                return f"its actor {label(replica)} is {replica.state}: {replica.reason}"
        return _STOPPED if replicas else "its actor has ended"

    def _order_calls(self, actor: Actor) -> None:
        free = [each for each in actor.replicas.values() if self._takes_calls(each) and actor.has_room(each)]
        must_wait = (
            self._waits_in_pause if self._working_set.managers[actor.manager].paused else self._lifecycle.is_blocked
        )
        for call in actor.in_turn(must_wait) if free else ():
            self._dispatch.order_call(call, free[-1])
            if not actor.has_room(free[-1]):
                free.pop()
                if not free:
                    return

    def _waits_in_pause(self, call: Unit) -> bool:
        return not call.spawners or self._lifecycle.is_blocked(call)

    def _takes_calls(self, replica: Unit) -> bool:
        if (assignment := replica.assignment) is None or not assignment.ready:
            return False
        pilot = self._working_set.pilots[replica.pilot or ""]
        leaves = assignment.recalled or assignment.cancel is not None or pilot.nodes[assignment.places[0].node].ending
        return pilot.live and not leaves

    def _publish(self, actor: Actor) -> None:
        """Name the call that holds up the later ones, so that clients can say why those wait."""
        manager, first = self._working_set.managers[actor.manager], actor.first_waiting()
        blocked = first.uid if first is not None and self._lifecycle.is_blocked(first) else None
        if manager.blocked_calls.get(actor.part.uid) != blocked:
            if blocked is None:
                del manager.blocked_calls[actor.part.uid]
            else:
                manager.blocked_calls[actor.part.uid] = blocked
            self._working_set.touch(manager)
