"""The service's main loop: it steps the engine whenever there is news, until it has nothing left to watch."""

import contextlib
import logging
import shutil
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from pilot.model.errors import DatabaseError, DoesNotExist, StoreLost
from pilot.model.messages import Heartbeat
from pilot.model.states import State
from pilot.service import installation
from pilot.service.rules.events import Event, LaunchFailed, Transferred
from pilot.service.rules.working_set import Step
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.journal import Superseded
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL, LEASE
from pilot.system.linux import steady_time
from pilot.system.uids import new_uid
from pilot.system.wakeups import Backoff, Wakeup, is_listening

from . import hosting
from .effects import Effects
from .engine import Engine
from .housekeeping import MANY_UNFOLDED, Housekeeping
from .liveness import Liveness
from .scheduler_plugins import SchedulerPlugins

T = TypeVar("T")
log = logging.getLogger(__name__)
_TICK = HEARTBEAT_INTERVAL / 2
_OUTAGE_TIMEOUT = 24 * 3600.0
_IDLE_OUTAGE_TIMEOUT = 3 * LEASE  # An idle service gives up sooner, since the next client starts another.


class Service:
    def __init__(self, address: Address, session: str, folder: Path, wakeup: Wakeup, wakeup_uid: str) -> None:
        self._folder, self._wakeup, self._idle = folder, wakeup, False
        self._address, self._was_hosted = address, False
        self._uid, self._host = new_uid(), socket.gethostname()
        # This socket lets other processes on the host tell this service's heartbeat from a killed predecessor's.
        self._presence = Wakeup(self._uid)
        self._store = store = SessionStore(self._retry(lambda: connect(address, create=False)), session)
        schedulers = SchedulerPlugins(store, wakeup_uid, installation.exit_if_changed)
        liveness = Liveness(own_uid=self._uid, host=self._host)
        self._engine = Engine(store, self._uid, schedulers.make, liveness, self._is_present, is_listening)
        self._effects = Effects(store, address, folder, self._emit)
        self._housekeeping = Housekeeping(store, self._engine, self._uid)
        self._epoch = time.time() - steady_time()  # The rules get steady time plus this, so their clock never jumps.
        self._events: deque[Event] = deque()
        self._local_clients: set[str] = set()

    def run(self) -> None:
        """Serve until there is nothing to watch, or until another service has taken over."""
        self._housekeeping.start()
        try:
            self._serve()
            self._housekeeping.stop()
            self._retry(lambda: self._engine.tidy(thorough=True))
            if self._engine.rules is not None and self._engine.rules.working_set.session.erase:
                self._erase()
            else:
                self._retry(lambda: self._housekeeping.sweeper.sweep(self._engine.mark))
        except StoreLost as error:
            log.error("Cancelling the pilots and leaving: %s", error)
            self._housekeeping.stop()
            self._effects.cancel_pilots()
        except (Superseded, DoesNotExist) as error:
            self._housekeeping.stop()
            if isinstance(error, Superseded) and not self._retry(self._another_service_runs):
                raise  # A dead service's last write landed late. The supervisor restarts this service.
            log.warning("Leaving: %s", str(error) or "another service has taken over")
        with contextlib.suppress(DatabaseError):
            self._store.records.drop_heartbeats([self._uid])
        self._store.backend.close()

    def _erase(self) -> None:
        """Delete the Session. Its sandboxes go first, since nothing could find them once the records have gone."""
        for path in list(self._folder.glob("*/")):
            shutil.rmtree(path, ignore_errors=True)
        self._retry(self._store.erase)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _another_service_runs(self) -> bool:
        """Whether any service sends a heartbeat soon. This service must have stopped sending its own."""
        before, deadline = set(self._store.records.heartbeats(role="SERVICE")), steady_time() + 2 * HEARTBEAT_INTERVAL
        while steady_time() < deadline:
            time.sleep(HEARTBEAT_INTERVAL / 10)
            if set(self._store.records.heartbeats(role="SERVICE")) - before:
                return True
        return False

    def _retry(self, action: Callable[[], T]) -> T:
        """Repeat the action through an outage of the store, and log each new error once."""
        began, logged = steady_time(), ""
        while True:
            try:
                return action()
            except StoreLost:
                raise
            except DatabaseError as error:
                outage = steady_time() - began
                if outage > (_IDLE_OUTAGE_TIMEOUT if self._idle else _OUTAGE_TIMEOUT) or not self._folder.exists():
                    raise DoesNotExist(str(error)) from error
                if logged != str(error):
                    log.warning("%s", logged := str(error))
                time.sleep(min(5.0, 0.1 + outage / 20))

    def _step(self, tick: bool) -> Step | None:
        if tick and ((hosted := hosting.survey(self._address)).memory or self._was_hosted):
            self._was_hosted = bool(hosted.memory)
            self._events.append(hosted)
        while self._events:
            self._engine.events.append(self._events.popleft())
        return self._engine.step(self._epoch + steady_time(), tick, self._wake_readers)

    def _serve(self) -> None:
        engine, backoff = self._engine, Backoff(0.05)
        ticked, woken = -_TICK, False
        while True:
            clock = steady_time()
            self._idle = engine.rules is not None and engine.rules.is_idle
            # A client sends a wake-up as it detaches, so that an idle service can see at once that it may end.
            tick = clock - ticked >= _TICK or (self._idle and woken)
            step = self._retry(partial(self._step, tick))
            ticked = clock if tick else ticked
            if (rules := engine.rules) is None:
                continue
            self._effects.apply(step, rules.dispatch.pilot_loads, rules.pilots.abandoned)
            if step is not None and step.entry.pilots:
                self._housekeeping.sweeper.note(step.entry.pilots)
            if rules.is_idle and (rules.working_set.session.erase or (tick and step is None and not engine.clients)):
                return
            if tick and step is None and hosting.must_leave(rules.dispatch.pilot_loads):
                return
            if engine.unfolded > 3 * MANY_UNFOLDED:  # The folding thread needs the GIL to catch up, or memory grows.
                time.sleep(min(1.5 * HEARTBEAT_INTERVAL, 4 * (steady_time() - clock)))
            # Only writers on other hosts, which cannot send wake-ups, need quick polling.
            remote = engine.clients - self._local_clients or any(
                not each.pilot.spec.local and each.pilot.state is not State.LAUNCHING
                for each in rules.dispatch.pilot_loads.values()
            )
            pause = backoff.after(step is not None) if remote else _TICK
            woken = self._wakeup.wait(min(pause, ticked + _TICK - steady_time()))

    def _wake_readers(self, step: Step) -> None:
        """Wake the agents that have orders in this step, and the clients on this host.

        The entry's number tells them that it is on disk, so that they need not wait for a flush.
        """
        for agent in step.orders:
            self._wakeup.wake(agent, step.entry.number)
        assert self._engine.rules is not None
        agents = self._engine.rules.pilots.agents
        writers = {writer.uid for writer in step.entry.writers if writer.uid not in agents}
        clients = self._local_clients | self._engine.clients | writers
        self._local_clients = {uid for uid in clients if self._wakeup.wake(uid, step.entry.number)}

    def _emit(self, event: Event) -> None:
        if isinstance(event, LaunchFailed) or (isinstance(event, Transferred) and event.error is not None):
            installation.exit_if_changed()  # A failed import may be the cause, so the next service tries again.
        self._events.append(event)
        self._wakeup.wake()

    def _is_present(self, heartbeat: Heartbeat, within_lease: bool) -> bool:
        """A client on this host is judged by its socket: a paused script is still attached, and a killed one is not."""
        return is_listening(heartbeat.uid) or (within_lease and heartbeat.host != self._host)
