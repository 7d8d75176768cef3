"""The service's process: it feeds the engine, and acts on what the engine has written."""

import contextlib
import itertools
import logging
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.model.features import SUPPORTED
from pilot.model.history import steps
from pilot.model.messages import Heartbeat, Role
from pilot.model.records import Manager, Pilot
from pilot.model.scheduler import Scheduler
from pilot.model.states import FINAL, State
from pilot.service.rules.events import Event, Transfer, Transferred
from pilot.service.rules.working_set import Step
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.journal import Superseded
from pilot.store.session_store import SessionStore
from pilot.system import plugins
from pilot.system.heartbeat import HEARTBEAT_INTERVAL, LEASE
from pilot.system.linux import steady_time
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, is_listening
from pilot.values.pickling import unpack

from .engine import Engine
from .launching import LauncherThread
from .liveness import Liveness

T = TypeVar("T")
log = logging.getLogger(__name__)
_TICK = HEARTBEAT_INTERVAL / 2
_TIDY_EVERY = 0.25
_FOLD_EVERY = 4.0
_MANY_UNFOLDED = 50_000
_SCHEDULER_TIMEOUT = 10.0
_OUTAGE_TIMEOUT = 24 * 3600.0
_RESTING_TIMEOUT = 3 * LEASE  # with nothing to watch; the next client starts another service


class Service:
    def __init__(self, address: Address, session: str, folder: Path, wakeup: Wakeup) -> None:
        self._address, self._folder = address, folder
        self._uid, self._host = new_uid(), socket.gethostname()
        self._wakeup, self._resting = wakeup, False
        self._presence = Wakeup(self._uid)  # tells its beat from that of a killed predecessor
        self._store = SessionStore(self._persist(lambda: connect(address)), session)
        liveness = Liveness(own_uid=self._uid, host=self._host)
        self._engine = Engine(self._store, self._uid, self._make_scheduler, _guarded, liveness, self._is_present)
        self._epoch = time.time() - steady_time()  # the rules' clock must not jump
        self._events: deque[Event] = deque()
        self._launcher_threads: dict[str, LauncherThread] = {}
        self._listeners: set[str] = set()  # clients on this host
        self._leaving = threading.Event()
        self._chores = [threading.Thread(target=chore, daemon=True) for chore in (self._beat, self._tidy)]

    def run(self) -> None:
        """Returns when there is nothing to watch, or when another service has taken over."""
        for chore in self._chores:
            chore.start()
        try:
            self._serve()
            self._stop_chores()
            self._persist(lambda: self._engine.tidy(thorough=True))
            if self._engine.rules is not None and self._engine.rules.working_set.session.erase:
                self._persist(self._store.erase)
        except (Superseded, DoesNotExist) as error:
            self._stop_chores()
            if isinstance(error, Superseded) and not self._persist(self._has_rival):
                raise  # a dead service's last write landed late. The parent starts this one afresh.
            log.warning("Leaving: %s", str(error) or "another service has taken over")
        with contextlib.suppress(DatabaseError):
            self._store.records.drop_heartbeats([self._uid])
        self._store.backend.close()

    def _has_rival(self) -> bool:
        """Whether another service beats. This one has stopped."""
        before, deadline = set(self._store.records.heartbeats(role="SERVICE")), steady_time() + 2 * HEARTBEAT_INTERVAL
        while steady_time() < deadline:
            time.sleep(HEARTBEAT_INTERVAL / 10)
            if set(self._store.records.heartbeats(role="SERVICE")) - before:
                return True
        return False

    def _persist(self, action: Callable[[], T]) -> T:
        """Outlast an outage of the store, and log it once."""
        began, said = steady_time(), ""
        while True:
            try:
                return action()
            except DatabaseError as error:
                away = steady_time() - began
                if away > (_RESTING_TIMEOUT if self._resting else _OUTAGE_TIMEOUT) or not self._folder.exists():
                    raise DoesNotExist(str(error)) from error
                if said != str(error):
                    log.warning("%s", said := str(error))
                time.sleep(min(5.0, 0.1 + away / 20))

    def _step(self, tick: bool) -> Step | None:
        while self._events:
            self._engine.events.append(self._events.popleft())
        return self._engine.step(self._epoch + steady_time(), tick, self._ring)

    def _serve(self) -> None:
        engine, backoff = self._engine, Backoff(0.05)
        ticked, rung = -_TICK, False
        while True:
            clock = steady_time()
            self._resting = engine.rules is not None and engine.rules.is_idle
            tick = clock - ticked >= _TICK or (self._resting and rung)  # a client rings as it leaves
            step = self._persist(partial(self._step, tick))
            ticked = clock if tick else ticked
            if (rules := engine.rules) is None:
                continue
            self._act(step)
            if rules.is_idle and (rules.working_set.session.erase or (tick and step is None and not engine.clients)):
                return
            if engine.unfolded > 3 * _MANY_UNFOLDED:  # leave the interpreter to the fold, or memory would grow
                time.sleep(min(1.5 * HEARTBEAT_INTERVAL, 4 * (steady_time() - clock)))
            # Only writers on other hosts, which cannot ring, need quick polling.
            remote = engine.clients - self._listeners or any(
                not pilot_load.pilot.spec.local and pilot_load.pilot.state is not State.LAUNCHING
                for pilot_load in rules.dispatch.pilot_loads.values()
            )
            pause = backoff.after(step is not None) if remote else _TICK
            rung = self._wakeup.wait(min(pause, ticked + _TICK - steady_time()))

    def _ring(self, step: Step) -> None:
        for agent in step.orders:
            self._wakeup.wake(agent)
        assert self._engine.rules is not None
        agents = self._engine.rules.pilots.agents
        writers = {writer.uid for writer in step.entry.writers if writer.uid not in agents}
        self._listeners = {uid for uid in self._listeners | self._engine.clients | writers if self._wakeup.wake(uid)}

    def _act(self, step: Step | None) -> None:
        assert self._engine.rules is not None
        pilot_loads = self._engine.rules.dispatch.pilot_loads
        for pilot in step.entry.pilots if step is not None else ():
            if pilot.uid in self._launcher_threads:
                self._launcher_threads[pilot.uid].update(pilot)
                if pilot.state in FINAL:
                    del self._launcher_threads[pilot.uid]
        if len(self._launcher_threads) != len(pilot_loads):
            for uid in pilot_loads.keys() - self._launcher_threads.keys():
                self._tend(pilot_loads[uid].pilot, step)
        for transfer in step.transfers if step is not None else ():
            threading.Thread(target=self._transfer, args=(transfer,), daemon=True).start()

    def _tend(self, pilot: Pilot, step: Step | None) -> None:
        fresh = step is not None and next(steps(pilot.history))[2] == step.entry.number
        self._launcher_threads[pilot.uid] = LauncherThread(
            pilot, self._address, self._store.uid, self._folder, self._emit, fresh
        )
        self._launcher_threads[pilot.uid].start()

    def _transfer(self, transfer: Transfer) -> None:
        from .transfers import carry_out

        error = carry_out(transfer, self._store, self._address, self._folder)
        self._emit(Transferred(transfer.unit.uid, transfer.unit.attempt, error))

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        self._wakeup.wake()

    def _make_scheduler(self, manager: Manager) -> Scheduler:
        code = manager.code
        make = (
            plugins.load("scheduler", manager.scheduler or "") if code is None else unpack(self._store.blobs.read(code))
        )
        scheduler: Scheduler = make()
        return scheduler

    def _is_present(self, heartbeat: Heartbeat, beating: bool) -> bool:
        """On this host the process itself can be seen: a paused script is still attached, a killed one is not."""
        return is_listening(heartbeat.uid) or (beating and heartbeat.host != self._host)

    def _beat(self) -> None:
        for counter in itertools.count(1):
            heartbeat = Heartbeat(self._uid, Role.SERVICE, counter, self._host, os.getpid(), features=SUPPORTED)
            with contextlib.suppress(DatabaseError):
                self._store.records.heartbeat(heartbeat)
            if self._leaving.wait(HEARTBEAT_INTERVAL):
                return

    def _tidy(self) -> None:
        """Fold in a lull, or else every few seconds, so that several changes to a unit become one write."""
        seen, folded = 0, time.monotonic()
        while not self._leaving.wait(_TIDY_EVERY):
            written = self._engine.written
            due = written == seen or time.monotonic() - folded > _FOLD_EVERY or self._engine.unfolded > _MANY_UNFOLDED
            with contextlib.suppress(DatabaseError, DoesNotExist):
                self._engine.tidy(fold=due)
            seen, folded = written, time.monotonic() if due else folded

    def _stop_chores(self) -> None:
        self._leaving.set()
        for chore in self._chores:
            chore.join()


def _guarded(proposals: Iterator[Any]) -> Iterator[Any]:
    """Pass on a scheduler's proposals, and interrupt it if it takes too long over one."""
    progress, seen, inside = 0, 0, True

    def interrupt(*_: object) -> None:
        nonlocal seen
        if inside and progress == seen:
            raise TimeoutError(f"it proposed nothing for {_SCHEDULER_TIMEOUT:.0f} s")
        seen = progress

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _SCHEDULER_TIMEOUT, _SCHEDULER_TIMEOUT)
    try:
        for proposal in proposals:
            progress, inside = progress + 1, False
            yield proposal
            inside = True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
