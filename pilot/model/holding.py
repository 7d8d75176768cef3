"""Who may run the managed MongoDB's server. Two servers on one folder would destroy it.

The lease is one file, and its name says who holds it. Renewing it and taking it over are both renames, which the file
server carries out, so only one of two succeeds however late a host sees the folder. A holder has the kernel kill it,
with its server, when its lease runs out. Whoever has watched one name for longer than that may therefore take over.
"""

from collections.abc import Collection, Iterator
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Protocol

from msgspec import Struct

_RENEWALS = 10  # in the time of one lease
_MARGIN = 1.25  # This allows for clocks that run at different rates, and for a killed server to end.
_OFFER_TIMEOUT = 5.0
_ASK_AFTER = 3.0
_MOST_FAILURES = 3


class Phase(StrEnum):
    STARTING = "starting"  # The server is starting or stopping.
    LOCAL = "local"  # It listens on loopback.
    EXPOSED = "exposed"  # It listens on every interface.
    FREE = "free"
    OFFERED = "offered"  # It is free, and a job goes before a login node.
    STOPPED = "stopped"  # It is free, and the user wants it to stay so.

    @property
    def is_held(self) -> bool:
        return self in (Phase.STARTING, Phase.LOCAL, Phase.EXPOSED)

    def admits(self, same_host: bool) -> bool:
        """Whether the server listens for a process on its own host, or on another."""
        return self is Phase.EXPOSED or (self is Phase.LOCAL and same_host)


class Wish(StrEnum):
    """What another process can ask of the holder, through a file."""

    EXPOSE = "expose"
    GIVE_WAY = "give-way"
    STOP = "stop"


class Lease(NamedTuple):
    holder: str  # its uid
    renewals: int
    phase: Phase


class Holder(Struct, frozen=True):
    """A process that runs the server, or may come to."""

    uid: str
    host: str
    job: str | None = None
    seconds: float = 20.0  # for which a renewal counts
    locks_are_shared: bool = True  # whether other hosts see the locks that it takes in the folder
    addresses: tuple[str, ...] = ()  # by which other hosts may reach it, the likeliest first
    port: int = 0
    exposed: bool = False  # whether its server has listened on every interface
    boot: str = ""  # the id of its host's running kernel


class Move(Enum):
    USE = auto()
    TAKE = auto()
    WAIT = auto()
    ASK_TO_EXPOSE = auto()
    ASK_TO_GIVE_WAY = auto()
    UNREACHABLE = auto()  # The holder lives and will stay, but this host cannot connect to it.
    LOCKED = auto()  # The lease has lapsed, but a process still holds the folder's lock.
    UNPROVEN = auto()  # The lease has lapsed, but nothing else shows that the server has stopped.


class Evidence(Protocol):
    """What a seeker can find out about the holder. Each answer may be slow, so it is asked for only when needed."""

    def can_connect(self, holder: Holder) -> bool: ...

    def lock_is_free(self) -> bool: ...

    def job_has_ended(self, job: str) -> bool:
        """False unless the batch system says so."""


class Seeker:
    """A process that needs the store. It remembers for how long it has seen the same lease."""

    def __init__(self, me: Holder) -> None:
        self._me = me
        self._lease: Lease | None = None
        self._seen_since = 0.0
        self._cut_off: tuple[Lease, float] | None = None  # The first lease, and time, at which connecting failed.

    def has_doubts(self, lease: Lease, holder: Holder, now: float) -> bool:
        """Whether the lease alone gives a reason to `decide`: nobody holds it, or renewals are overdue."""
        return _is_overdue(holder, self._age(lease, now)) or not lease.phase.is_held

    def _age(self, lease: Lease, now: float) -> float:
        if lease != self._lease:
            self._lease, self._seen_since = lease, now
        return now - self._seen_since

    def decide(self, lease: Lease, holder: Holder, now: float, evidence: Evidence) -> Move:
        """`now` must be read after `lease`. To TAKE is to rename exactly this lease, holding the folder's lock."""
        age, is_here = self._age(lease, now), holder.host == self._me.host
        if not lease.phase.is_held:
            is_for_a_job = lease.phase is Phase.OFFERED and self._me.job is None and age < _OFFER_TIMEOUT
            return Move.WAIT if is_for_a_job else Move.TAKE
        if is_here and evidence.lock_is_free():
            # Under one kernel, every file system's locks work. Another is this host before a reboot, or its namesake.
            sees_lock = holder.boot == self._me.boot or self._shares_locks(holder)
            return Move.TAKE if sees_lock or age > _MARGIN * holder.seconds else Move.WAIT
        listens = lease.phase.admits(is_here)
        if listens and evidence.can_connect(holder):
            self._cut_off = None
            return Move.USE
        if not is_here and (move := self._judge_silence(holder, age, evidence)) is not None:
            return move
        if not listens:
            self._cut_off = None
            return Move.ASK_TO_EXPOSE if lease.phase is Phase.LOCAL else Move.WAIT
        return Move.WAIT if is_here else self._judge_cut(lease, holder, now)

    def _shares_locks(self, holder: Holder) -> bool:
        return holder.locks_are_shared and self._me.locks_are_shared

    def _judge_silence(self, holder: Holder, age: float, evidence: Evidence) -> Move | None:
        """What follows from a lease of another host that was not renewed for `age` seconds. None if nothing does."""
        if not _is_overdue(holder, age):
            return None
        has_lapsed = age > _MARGIN * holder.seconds
        has_ended = holder.job is not None and evidence.job_has_ended(holder.job)
        if not self._shares_locks(holder):
            # A host that has lost the file server may still hold writes of its dead server, and send them later.
            return (Move.TAKE if has_ended else Move.UNPROVEN) if has_lapsed else None
        if (has_lapsed or has_ended) and evidence.lock_is_free():
            return Move.TAKE
        return Move.LOCKED if has_lapsed else None

    def _judge_cut(self, lease: Lease, holder: Holder, now: float) -> Move:
        """A holder that renews its lease while connections to it fail is behind a firewall."""
        if self._cut_off is None or self._cut_off[0].holder != lease.holder:
            self._cut_off = lease, now
        first, since = self._cut_off
        if now - since < _ASK_AFTER or lease.renewals < first.renewals + 2:
            return Move.WAIT
        return Move.ASK_TO_GIVE_WAY if self._me.job is not None and holder.job is None else Move.UNREACHABLE


def _is_overdue(holder: Holder, age: float) -> bool:
    return age > 2 * holder.seconds / _RENEWALS


class Host(Protocol):
    """What a holder does on its host. The server dies with the holder, and keeps the lock for as long as it lives."""

    failures: int
    """How often in a row the server has ended before it listened."""

    def now(self) -> float: ...

    def lock(self) -> bool: ...

    def rename(self, old: Lease, new: Lease) -> bool: ...

    def die_at(self, deadline: float) -> None:
        """Have the kernel kill this process at that time, even if it is paused or blocked."""

    def enter(self) -> bool:
        """Keep earlier versions of Pilot out. False if one of them holds the folder."""

    def leave(self) -> None: ...

    def wishes(self) -> Collection[Wish]: ...

    def must_end(self) -> bool:
        """Whether the holder was signalled, or its job is ending."""

    def server(self) -> Phase | None:
        """STARTING, LOCAL or EXPOSED. None once no server runs."""

    def start_server(self, exposed: bool) -> None: ...

    def stop_server(self) -> None:
        """Begin to stop it, or go on doing so."""


def hold(me: Holder, seen: Lease, exposed: bool, host: Host) -> Iterator[float]:
    """Take over the lease `seen`, and run the server until it is time to let go or the lease is lost.

    This yields the seconds to wait between steps. The process must exit when it ends, which kills any server.
    """
    lease, renewed_at = seen, 0.0

    def renew(phase: Phase) -> Iterator[float]:
        nonlocal lease, renewed_at
        renewed_at = host.now()  # Others count from after the rename, so this process counts from before it.
        yield 0
        new = Lease(me.uid, lease.renewals + 1, phase)
        if not host.rename(lease, new):
            raise _Lost
        lease = new
        yield 0
        host.die_at(renewed_at + me.seconds)

    if not host.lock():
        return
    try:
        yield from renew(Phase.STARTING)
        ending = None if host.enter() else Phase.FREE
        while True:
            yield 0
            wishes, server = host.wishes(), host.server()
            ending = Phase.STOPPED if Wish.STOP in wishes else ending or _ending(me, wishes, host)
            exposed = exposed or Wish.EXPOSE in wishes
            if server is None and ending is not None:
                break
            must_stop = ending is not None or (exposed and server is Phase.LOCAL)
            phase = Phase.STARTING if must_stop or server is None else server
            if phase is not lease.phase or host.now() - renewed_at >= me.seconds / _RENEWALS:
                yield from renew(phase)
            if server is None:
                host.start_server(exposed)
            elif must_stop:
                host.stop_server()
            yield 0.03 if phase is Phase.STARTING else 0.25
        host.leave()
        yield from renew(ending)
    except _Lost:
        return


def _ending(me: Holder, wishes: Collection[Wish], host: Host) -> Phase | None:
    if Wish.GIVE_WAY in wishes:
        return Phase.OFFERED
    if host.must_end():
        return Phase.FREE if me.job is None else Phase.OFFERED
    return Phase.FREE if host.failures >= _MOST_FAILURES else None


class _Lost(Exception):
    """Another process has renamed the lease."""
