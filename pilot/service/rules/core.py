"""The entry point of the rules: it takes batches and events, and returns the changes as one step."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import assert_never

from msgspec import DecodeError

from pilot.model import messages as m
from pilot.model.errors import BadParameter, IncorrectState, PilotException
from pilot.model.records import Ending, Manager, Refusal, Unit, Writer, profile_of
from pilot.model.states import FINAL, State

from .actors import Actors
from .autoscale import Autoscaler
from .crowding import Crowding
from .dispatch import Dispatch
from .early_orders import EarlyOrders
from .events import Event, Hosted, Transferred, TwinEnded
from .failed_tries import is_undecided
from .intake import Intake, Submission
from .lifecycle import CLOSE_REASON, Lifecycle
from .pilots import Pilots
from .reports import Reports
from .scheduling import SchedulerMaker, Scheduling
from .steering import Steering
from .successors import Successors
from .working_set import Step, WorkingSet

_REFUSALS_KEPT = 16
_UNIT_REPORTS = (m.Ended, m.Started, m.Returned, m.Lending)
_NEED_OPEN_SESSION = (m.PutManager, m.SubmitPilots, m.AddPilots, m.RetryUnits, m.SubmitUnits, m.Autoscale)


class Rules:
    def __init__(self, working_set: WorkingSet, units: Iterable[Unit], make_scheduler: SchedulerMaker) -> None:
        """Resume from the stored records. `units` are the unfinished units and their parents."""
        self.working_set = working_set
        self.dispatch = Dispatch(working_set)
        self.lifecycle = Lifecycle(working_set, self.dispatch)
        self._scheduling = Scheduling(working_set, self.dispatch, make_scheduler)
        self._actors = Actors(working_set, self.dispatch, self.lifecycle)
        self._early_orders = EarlyOrders(working_set, self.dispatch, self.lifecycle, self._scheduling)
        self._crowding = Crowding(working_set, self.dispatch)
        self._reports = Reports(working_set, self.dispatch, self.lifecycle, self._scheduling)
        self._intake = Intake(working_set, self.lifecycle)
        self._steering = Steering(working_set, self.dispatch, self.lifecycle, self._reports, self._intake)
        self.pilots = Pilots(working_set, self.dispatch, self.lifecycle, self._scheduling, self._reports)
        self._successors = Successors(working_set, self.dispatch, self.pilots)
        self._autoscaler = Autoscaler(working_set, self.dispatch, self.pilots, self._scheduling, self.lifecycle.graph)
        self.add_loaded(units)
        for manager in working_set.managers.values():
            manager.lending = 0  # `Dispatch.restore` counts the lending units again.
            manager.joined = 0  # Queueing counts these again.
        unfinished = self._unfinished()
        for unit in unfinished:
            self.lifecycle.register(unit)
        for unit in unfinished:
            if is_undecided(unit) or unit.needs.avoid:
                self._reports.bad_nodes.restore(unit)
            if is_undecided(unit):
                continue
            if unit.pilot is not None:
                self.dispatch.restore(unit)
            elif unit.needs.avoid:  # It has run, so it waits for no parent, even one that has been reopened since.
                self.lifecycle.offer(unit)
            elif unit.state not in FINAL:
                self.lifecycle.queue(unit)

    def units_to_load(self, submissions: Iterable[Submission]) -> set[str]:
        """The uids that these requests name and that are not in memory. Pass their records to `add_loaded` first."""
        named: set[str] = set()
        for message in submissions:
            if parents := {uid for unit in message.units for uid, _ in unit.parents}:
                named |= parents.difference(_uids(message.units))
            named.update(message.derived if isinstance(message, m.SubmitUnits) else _uids(message.units))
            for profile in {unit.profile for unit in message.units}:
                with suppress(DecodeError):  # Such a batch is refused when it is applied.
                    if (part := profile_of(profile).actor) is not None and part.uid not in self.dispatch.actors:
                        named.update(part.replica_uids)  # They say why the actor has ended.
            if isinstance(message, m.SubmitUnits) and message.spawner is not None:
                named.add(message.spawner)
        return {uid for uid in named if uid not in self.working_set.units}

    def keys_to_load(self, submissions: Iterable[Submission]) -> set[str]:
        """The cache keys whose unit may have ended, and left memory, since the client looked. See `add_twins`."""
        units = (unit for message in submissions if isinstance(message, m.SubmitUnits) for unit in message.units)
        keys = {unit.cache_key for unit in units if unit.cache_key is not None and not unit.cached}
        return {key for key in keys if key not in self.lifecycle.by_cache_key}

    def add_twins(self, units: Iterable[Unit]) -> None:
        """Let these stored Done units stand in for new ones, as if they had stayed in memory."""
        for unit in sorted(units, key=lambda unit: unit.entry):
            self.add_loaded([unit])
            known = self.working_set.units[unit.uid]  # A retry may have reopened it since.
            if unit.cache_key is not None and known.cache_key == unit.cache_key:
                self.lifecycle.by_cache_key[unit.cache_key] = known

    def add_loaded(self, units: Iterable[Unit]) -> None:
        """Add units that were read from the store to the working set."""
        for unit in units:
            self.working_set.units.setdefault(unit.uid, unit)
            if unit.state in FINAL:
                self.working_set.finished.append((self.working_set.number, unit.uid))

    def cursor(self, writer: str) -> int:
        """The number of the writer's last batch that has been applied."""
        return self.working_set.writers[writer].cursor if writer in self.working_set.writers else 0

    def apply(self, batch: m.Batch) -> None:
        """Apply a writer's next batch. Any other batch is a repeat or has arrived early, and is ignored."""
        if batch.number != self.cursor(batch.writer) + 1:
            return
        writer = self.working_set.writers.setdefault(batch.writer, Writer(batch.writer))
        writer.cursor = batch.number
        self.working_set.touch(writer)
        try:
            if batch.messages is None:
                self.pilots.leaving(batch.writer, m.Leaving("its agent sent a report that cannot be read", failed=True))
                raise BadParameter(
                    f"The request holds a value that cannot be stored ({batch.problem})."
                    if batch.problem
                    else "The service cannot read this request. It may run another version of Pilot than this script."
                )
            for message in batch.messages:
                if isinstance(message, _UNIT_REPORTS):
                    self._reports.apply(message)
                elif isinstance(message, m.Hello):
                    self.pilots.hello(batch.writer, message)
                elif isinstance(message, m.Leaving):
                    self.pilots.leaving(batch.writer, message)
                else:
                    self._handle_request(message)
        except PilotException as error:
            refusal = Refusal(batch.number, type(error).__name__, str(error))
            writer.refusals = (*writer.refusals[1 - _REFUSALS_KEPT :], refusal)

    def handle_event(self, event: Event) -> None:
        if isinstance(event, Transferred):
            self._reports.transferred(event)
        elif isinstance(event, Hosted):
            for pilot_load in self.dispatch.pilot_loads.values():
                pilot_load.reserve(event.memory)
            if event.pilot is not None:
                self._successors.provide(event.pilot)
        elif isinstance(event, TwinEnded):
            self.lifecycle.twin_ended(event)
        else:
            self.pilots.handle_event(event)

    def tick(self, silent: Collection[str], clients: Collection[str], attached: bool) -> None:
        """Act on the passing of time.

        `silent` are the processes whose lease has run out, and `clients` the clients that are present. `attached` says
        whether one of those is a script, rather than a running unit.
        """
        self.pilots.tick(silent, attached)
        for unit in [unit for unit in self.lifecycle.reservations.values() if unit.needs.held_by not in clients]:
            self.lifecycle.cancel(unit, "the process that reserved it has gone")

    def decide(self) -> Step | None:
        """Place what can be placed, and return all that has changed since the last call."""
        self._steering.pause_left_behind()
        self._successors.run()
        self._reports.bad_nodes.review()
        self._autoscaler.share_with_new_pilots()
        if self.dispatch.actors:
            self._actors.serve()
        self._crowding.update()
        self.dispatch.serve_queues()
        self._scheduling.run()
        self._early_orders.run()
        self._autoscaler.run()
        self.dispatch.start_transfers()
        return self.working_set.flush()

    @property
    def is_idle(self) -> bool:
        """Whether nothing can happen until a client sends a request."""
        watched = self.dispatch.pilot_loads or (self.pilots.abandoned and not self.working_set.session.erase)
        return not watched and not self.dispatch.transferring and not self.lifecycle.joined

    def _handle_request(self, request: m.Request) -> None:
        working_set, session = self.working_set, self.working_set.session
        if session.closed and isinstance(request, _NEED_OPEN_SESSION) and not getattr(request, "background", False):
            raise IncorrectState(
                f"The Session {session.uid!r} is closed. Reopen it with Session(name={session.uid!r}, resume=True)."
            )
        match request:
            case m.SubmitUnits():
                self._intake.submit(request)
            case m.RetryUnits():
                self._intake.retry(request.units)
            case m.CancelUnits():
                # A unit that is not in the working set has ended already.
                chosen = self._unfinished() if request.units is None else map(working_set.units.get, request.units)
                self._cancel([unit for unit in chosen if unit and unit.manager == request.manager], "it was cancelled")
            case m.UpdateUnits():
                self._steering.update(request)
            case m.PauseUnits():
                self._steering.pause(request)
            case m.StopActor():
                self._actors.stop(request)
            case m.WithdrawKey():
                self.lifecycle.withdraw_keys_above(working_set.units.get(request.unit))
            case m.PutManager():
                self._put_manager(request.manager)
            case m.SubmitPilots():
                for pilot in request.pilots:
                    self.pilots.launch(pilot)
            case m.CancelPilots():
                for pilot in [working_set.pilot(uid) for uid in request.pilots]:
                    self.pilots.end(pilot, Ending(State.CANCELED, request.reason))
            case m.AddPilots():
                self.pilots.add(request)
            case m.RemovePilots():
                self.pilots.remove(request)
            case m.Autoscale():
                self._autoscaler.configure(request)
            case m.StopLocalPilots():
                self._stop_pilots("its script was interrupted", only_local=True)
            case m.Close() if request.seen_reopening not in (None, session.reopened):
                pass  # Another script has come since this one found itself alone.
            case m.Close():
                session.closed, session.erase = True, session.erase or request.erase
                working_set.touch(session)
                ending = self._actors.stop_idle()
                self._cancel([unit for unit in self._unfinished() if unit.uid not in ending], CLOSE_REASON)
                self._stop_pilots(CLOSE_REASON)
            case m.Reopen():
                if session.erase:
                    raise IncorrectState(f"The Session {session.uid!r} is being deleted. Try again in a moment.")
                session.closed, session.reopened = False, session.reopened + 1
                working_set.touch(session)
            case _:
                assert_never(request)

    def _unfinished(self) -> list[Unit]:
        return [unit for unit in self.working_set.units.values() if unit.state not in FINAL]

    def _cancel(self, units: list[Unit], reason: str) -> None:
        # Children are cancelled first. Otherwise a parent's end would release them, or be given as their reason.
        for unit in sorted(units, key=lambda unit: -unit.order):
            self.lifecycle.cancel(unit, reason)

    def _stop_pilots(self, reason: str, only_local: bool = False) -> None:
        self._autoscaler.stop(reason, only_local)
        for pilot_load in list(self.dispatch.pilot_loads.values()):
            if pilot_load.pilot.spec.local or not only_local:
                self.pilots.end(pilot_load.pilot, Ending(State.CANCELED, reason))

    def _put_manager(self, new: Manager) -> None:
        if (manager := self.working_set.managers.get(new.uid)) is None:
            manager = self.working_set.managers[new.uid] = Manager(new.uid, order=self.working_set.serials(1)[0])
        for name in ("scheduler", "code", "input_transfer_workers", "output_transfer_workers", "raise_insufficient"):
            setattr(manager, name, getattr(new, name))
        manager.hidden, manager.max_pilots = new.hidden, new.max_pilots
        self._scheduling.reset(manager)
        self.working_set.touch(manager)


def _uids(units: Iterable[Unit]) -> Iterator[str]:
    return (unit.uid for unit in units)
