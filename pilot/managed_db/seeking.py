"""Finds the managed MongoDB's holder, asks it for what this host needs, or starts a holder here."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pilot.model.errors import PilotException
from pilot.model.holding import Holder, Lease, Move, Phase, Seeker, Wish
from pilot.store import lease as leases
from pilot.store.host_link import HostLink
from pilot.store.lease import NOBODY, LeaseFiles
from pilot.system import batch_job, forks, linux
from pilot.system.heartbeat import LEASE
from pilot.system.uids import new_uid

from . import site
from .holder import Plan
from .server import Server

# A holder that misses its lease is killed, so a busy host must not be given a very short one.
_LEASE_SECONDS = max(LEASE, 8.0)
_QUERY_INTERVAL = 5.0  # between questions to the batch system, and between a reviver's starts of a holder
_LET_GO_TIMEOUT = 40.0
_WISHES = {Move.ASK_TO_EXPOSE: Wish.EXPOSE, Move.ASK_TO_GIVE_WAY: Wish.GIVE_WAY}


class Finding(NamedTuple):
    move: Move
    lease: Lease | None = None
    holder: Holder = NOBODY


class Search:
    """One process's search for the store in `folder`. Each `step` looks once, and acts on what it sees."""

    def __init__(self, folder: Path) -> None:
        self.server, self.files = Server(folder), LeaseFiles(folder)
        self.route: str | None = None  # The holder last answered at this address.
        self.started: str | None = None  # The uid of the holder that this search started last.
        self.starts = 0
        self._job, self._lock = batch_job.job_on_this_node(), site.FolderLock(folder)
        job, shared = self._job and self._job.id, site.locks_are_shared(folder)
        self._me = Holder("", socket.gethostname(), job, _LEASE_SECONDS, shared, boot=linux.boot_id())
        self._seeker = Seeker(self._me)
        self._supervisor: list[linux.Process] = []
        self._started_at = self._asked_at = -_QUERY_INTERVAL
        self._ended_job: str | None = None
        self._reviving = threading.Lock()
        forks.reset_in_child(self, lambda search: setattr(search, "_reviving", threading.Lock()))

    def look(self) -> Finding:
        if (found := self.files.read()) is None:
            return Finding(Move.WAIT)
        if self.files.is_stale_offer(found[0]):
            return Finding(Move.TAKE, *found)
        return Finding(self._seeker.decide(*found, linux.steady_time(), self), *found)

    def step(self, expose: bool = False) -> Finding:
        move, lease, holder = finding = self.look()
        if lease is None:
            return finding
        if move is Move.USE and expose and lease.phase is Phase.LOCAL:
            move = Move.ASK_TO_EXPOSE
        if move is Move.ASK_TO_GIVE_WAY:
            self.server.prepare()  # The holder must not stop for a host that has no `mongod`.
        if move in _WISHES:
            self.files.ask(holder.uid, _WISHES[move])
        elif move is Move.TAKE and not self.is_starting:
            self.take(lease, expose or (holder.exposed and lease.phase is not Phase.STOPPED))
        return finding._replace(move=move)

    def revive(self, expose: bool = False, only_in_doubt: bool = False) -> None:
        """A step for a process in the background, which leaves a stopped store alone and never raises.

        With `only_in_doubt`, it connects to nothing while the holder renews its lease.
        """
        if linux.steady_time() - self._started_at > _QUERY_INTERVAL and self._reviving.acquire(blocking=False):
            try:
                with contextlib.suppress(PilotException, OSError):
                    if (found := self.files.read()) is None or found[0].phase is Phase.STOPPED:
                        return
                    is_due = not only_in_doubt or self._seeker.has_doubts(*found, linux.steady_time())
                    if is_due and HostLink(self.files.folder).released_owner() is None:
                        self.step(expose)
            finally:
                self._reviving.release()

    def holds(self) -> bool:
        """Whether the store's holder is on this host, and in this process's job."""
        found = self.files.read()
        return found is not None and found[0].phase.is_held and self._is_own(found[1])

    def let_go(self) -> None:
        """If this job holds the store, have the server stop in good order, and wait until another may take it."""
        self._reviving.acquire()  # This process takes it no more.
        deadline = linux.steady_time() + _LET_GO_TIMEOUT
        while linux.steady_time() < deadline and not (self._lock.is_free() and not self.is_starting):
            if (found := self.files.read()) is not None and self._is_own(found[1]) and found[0].phase.is_held:
                self.files.ask(found[1].uid, Wish.GIVE_WAY)
            elif not self.is_starting:
                return
            time.sleep(0.05)

    def _is_own(self, holder: Holder) -> bool:
        return holder.job is not None and (holder.host, holder.job) == (self._me.host, self._me.job)

    @property
    def is_starting(self) -> bool:
        """Whether the holder that this search started still lives."""
        return any(linux.is_alive(each.pid, each.started) for each in self._supervisor)

    def take(self, lease: Lease, exposed: bool, stop: bool = False) -> None:
        """Start a holder, which tries to take over this lease. With `stop`, it only lets go of it again."""
        server, in_job = self.server, self._job is not None
        self._started_at, self.starts = linux.steady_time(), self.starts + 1
        mongod = server.prepare()
        port = server.free_port() if in_job else server.port  # Another user of the node may have the usual port.
        me = replace(self._me, uid=new_uid(), addresses=site.addresses(in_job), port=port)
        first = self._job and batch_job.first_process(self._job)
        command = [os.fsencode(word) for word in server.command(mongod, port, in_job)]
        if stop:
            self.files.ask(me.uid, Wish.STOP)
        plan = Plan(os.fsencode(server.folder), me, lease, exposed, command, first and (first.pid, first.started))
        self.started, self._supervisor = me.uid, linux.processes([server.start_holder(plan)])

    def can_connect(self, holder: Holder) -> bool:
        self.route = self.files.route_to(holder)
        return self.route is not None

    def lock_is_free(self) -> bool:
        return self._lock.is_free()

    def job_has_ended(self, job: str) -> bool:
        if job != self._ended_job and (now := linux.steady_time()) - self._asked_at >= _QUERY_INTERVAL:
            self._asked_at, self._ended_job = now, job if batch_job.has_ended(job) else None
        return job == self._ended_job


def revive_when_lost(folder: Path) -> None:
    """From now on, this process takes the store over if it needs it and finds no live holder."""
    if folder not in leases.revivers:
        leases.revivers[folder] = Search(folder).revive
