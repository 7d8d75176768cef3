"""The service's process: it feeds the engine, and acts on what the engine has written."""

import logging
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pilot import plugins
from pilot.linux import steady_time
from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.history import steps
from pilot.model.messages import Beat, Role
from pilot.model.records import Manager, Pilot
from pilot.model.scheduler import Scheduler
from pilot.model.states import FINAL, State
from pilot.pickling import unpack
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.bells import Backoff, Bell, listens, new_uid
from pilot.store.logs import Superseded
from pilot.store.session_store import SessionStore

from .engine import Engine
from .events import Event, Transfer, Transferred
from .ledger import Step
from .tending import Tender

log = logging.getLogger(__name__)
_TICK = 1.0
_BEAT = 2.0
_SCHEDULER_PATIENCE = 10.0
_OUTAGE_PATIENCE = 24 * 3600.0


class Service:
    def __init__(self, address: Address, session: str, folder: Path, bell: str) -> None:
        self._address, self._folder = address, folder
        self._uid, self._host = new_uid(), socket.gethostname()
        self._bell = Bell(bell)
        self._presence = Bell(self._uid)  # tells its beat from that of a killed predecessor
        self._store = SessionStore(connect(address), session)
        self._engine = Engine(self._store, self._uid, self._make_scheduler, _guarded, is_present=self._is_present)
        self._epoch = time.time() - steady_time()  # the rules' clock must not jump
        self._events: deque[Event] = deque()
        self._tenders: dict[str, Tender] = {}
        self._listeners: set[str] = set()  # clients on this host
        self._leaving = threading.Event()
        self._housekeeper = threading.Thread(target=self._keep_house, daemon=True)

    def run(self) -> None:
        """Returns when there is nothing to watch, or when another service has taken over."""
        self._housekeeper.start()
        try:
            self._serve()
            self._stop_housekeeper()
            self._engine.tidy(thorough=True)
            if self._engine.rules is not None and self._engine.rules.ledger.session.erase:
                self._store.erase()
        except (Superseded, DoesNotExist) as error:
            log.warning("Leaving: %s", str(error) or "another service has taken over")
            self._stop_housekeeper()
        self._store.records.drop_beats([self._uid])
        self._store.backend.close()

    def _serve(self) -> None:
        engine, backoff = self._engine, Backoff(0.05)
        ticked, reached, rung = -_TICK, steady_time(), False
        while True:
            clock = steady_time()
            while self._events:
                engine.events.append(self._events.popleft())
            resting = engine.rules is not None and engine.rules.at_rest
            tick = clock - ticked >= _TICK or (resting and rung)  # a client rings as it leaves
            try:
                step = engine.step(self._epoch + clock, tick, self._ring)
            except DatabaseError as error:
                if clock - reached > _OUTAGE_PATIENCE or not self._folder.exists():
                    raise DoesNotExist(str(error)) from error
                log.warning("%s", error)
                time.sleep(min(5.0, 0.1 + (clock - reached) / 10))
                continue
            reached, ticked = clock, clock if tick else ticked
            if (rules := engine.rules) is None:
                continue
            self._act(step)
            if rules.at_rest and (rules.ledger.session.erase or (tick and step is None and not engine.clients)):
                return
            # Only writers on other hosts, which cannot ring, need quick polling.
            remote = engine.clients - self._listeners or any(
                not site.pilot.spec.local and site.pilot.state is not State.LAUNCHING
                for site in rules.dispatch.sites.values()
            )
            pause = backoff.after(step is not None) if remote else _TICK
            rung = self._bell.wait(min(pause, ticked + _TICK - steady_time()))

    def _ring(self, step: Step) -> None:
        for agent in step.orders:
            self._bell.ring(agent)
        assert self._engine.rules is not None
        agents = self._engine.rules.pilots.agents
        writers = {writer.uid for writer in step.entry.writers if writer.uid not in agents}
        self._listeners = {uid for uid in self._listeners | self._engine.clients | writers if self._bell.ring(uid)}

    def _act(self, step: Step | None) -> None:
        assert self._engine.rules is not None
        sites = self._engine.rules.dispatch.sites
        for pilot in step.entry.pilots if step is not None else ():
            if pilot.uid in self._tenders:
                self._tenders[pilot.uid].update(pilot)
                if pilot.state in FINAL:
                    del self._tenders[pilot.uid]
        if len(self._tenders) != len(sites):
            for uid in sites.keys() - self._tenders.keys():
                self._tend(sites[uid].pilot, step)
        for transfer in step.transfers if step is not None else ():
            threading.Thread(target=self._transfer, args=(transfer,), daemon=True).start()

    def _tend(self, pilot: Pilot, step: Step | None) -> None:
        fresh = step is not None and next(steps(pilot.history))[2] == step.entry.number
        self._tenders[pilot.uid] = Tender(pilot, self._address, self._store.uid, self._folder, self._emit, fresh)
        self._tenders[pilot.uid].start()

    def _transfer(self, transfer: Transfer) -> None:
        from .transfers import carry_out

        error = carry_out(transfer, self._store, self._address, self._folder)
        self._emit(Transferred(transfer.unit.uid, transfer.unit.attempt, error))

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        self._bell.ring()

    def _make_scheduler(self, manager: Manager) -> Scheduler:
        code = manager.code
        make = (
            plugins.load("scheduler", manager.scheduler or "") if code is None else unpack(self._store.blobs.read(code))
        )
        scheduler: Scheduler = make()
        return scheduler

    def _is_present(self, beat: Beat, beating: bool) -> bool:
        """On this host the process itself can be seen: a paused script is still attached, a killed one is not."""
        return listens(beat.uid) or (beating and beat.host != self._host)

    def _keep_house(self) -> None:
        counter, beaten, pause = 0, -_BEAT, 0.0
        while not self._leaving.wait(pause):
            began = time.monotonic()
            try:
                if began - beaten >= _BEAT:
                    counter, beaten = counter + 1, began
                    self._store.records.beat(Beat(self._uid, Role.SERVICE, counter, self._host, os.getpid()))
                self._engine.tidy()
            except (DatabaseError, DoesNotExist) as error:
                log.debug("%s", error)
            # Under load a longer pause lets more changes to a unit fold into one write.
            pause = min(2.0, max(0.25, 4 * (time.monotonic() - began)))

    def _stop_housekeeper(self) -> None:
        self._leaving.set()
        self._housekeeper.join()


def _guarded(proposals: Iterator[Any]) -> Iterator[Any]:
    """Pass on a scheduler's proposals, and interrupt it if it takes too long over one."""
    progress, seen, inside = 0, 0, True

    def interrupt(*_: object) -> None:
        nonlocal seen
        if inside and progress == seen:
            raise TimeoutError(f"it proposed nothing for {_SCHEDULER_PATIENCE:.0f} s")
        seen = progress

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _SCHEDULER_PATIENCE, _SCHEDULER_PATIENCE)
    try:
        for proposal in proposals:
            progress, inside = progress + 1, False
            yield proposal
            inside = True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
