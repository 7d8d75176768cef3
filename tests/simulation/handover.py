"""Hosts that compete for the managed store, with the real `Seeker` and `hold`, on a simulated file system.

Holders are paused, killed and cut off between any two steps, and hosts see the folder as it was up to a minute ago.
"""

import bisect
import random
from collections import Counter

from msgspec.structs import replace

from pilot.model.holding import Holder, Lease, Move, Phase, Seeker, Wish, hold

LEASE = 10.0
LOCKS = ("shared", "local", "lying")  # The last are local, though the mount does not say so.
FENCES = ("timer", "rename", "lock", "mount")
_STEP = 0.25


class TwoServers(AssertionError):
    pass


class Machine:
    def __init__(self, world, name, in_job):
        self.world, self.name, self.in_job = world, name, in_job
        self.rate, self.clock = world.random.uniform(0.95, 1.05), world.random.uniform(0, 1e6)
        self.lag = self.frozen_until = self.cut_until = 0.0
        self.firewalled = False
        self.begin()

    def begin(self):
        """Start a new job, or a new script on a login host."""
        world = self.world
        job = str(next(world.numbers)) if self.in_job else None
        self.me = Holder("", self.name, job, LEASE, world.locks != "local" or world.without == "mount")
        self.seeker, self.move = Seeker(self.me), None

    def seek(self):
        world = self.world
        lease = world.view(self.lag)
        holder = world.holders[lease.holder]
        self.move = self.seeker.decide(lease, holder.me, self.clock, self)
        world.counts[self.move] += 1
        if self.move is Move.TAKE and not any(each.machine is self and each.alive for each in world.processes):
            world.processes.append(Process(self, lease))
        elif self.move in (Move.ASK_TO_EXPOSE, Move.ASK_TO_GIVE_WAY):
            holder.asked.add(Wish.EXPOSE if self.move is Move.ASK_TO_EXPOSE else Wish.GIVE_WAY)

    def can_connect(self, holder):
        process = self.world.holders[holder.uid]
        blocked = process.machine.firewalled and self.in_job
        return process.alive and process.server() in (Phase.LOCAL, Phase.EXPOSED) and not blocked

    def lock_is_free(self):
        world = self.world
        reaches = world.locks == "shared" and world.without != "lock"
        return not any(each.locked and (reaches or each.machine is self) for each in world.processes)

    def job_has_ended(self, job):
        """A batch system does not say so while it has lost touch with the node."""
        world = self.world
        is_current = any(each.me.job == job for each in world.machines)
        return not is_current and not any(each.me.job == job and each.locked for each in world.processes)


class Process:
    """A holder with its server. It is the `Host` that `hold` acts on."""

    failures = 0

    def __init__(self, machine, seen):
        self.machine, self.world = machine, machine.world
        self.me = replace(machine.me, uid=f"h{next(self.world.numbers)}")
        self.world.holders[self.me.uid] = self
        self.alive, self.locked, self.signalled, self.asked = True, False, False, set()
        self.deadline = self.ready_at = self.ends_at = None  # The last two are its server's.
        self.due = self.paused_until = 0.0
        self._steps = hold(self.me, seen, machine.in_job, self)

    def advance(self):
        world, machine = self.world, self.machine
        if self.deadline is not None and machine.clock >= self.deadline and self.alive:
            world.counts["fenced"] += 1
            self.kill()
        # A host that is cut off from the file server keeps its dead server's writes, and its locks.
        if world.time >= machine.cut_until:
            if self.ends_at is not None and world.time >= self.ends_at:
                self.ready_at = self.ends_at = None
            self.locked = self.locked and (self.alive or self.ready_at is not None)
        while self.alive and world.time >= max(self.due, self.paused_until, machine.cut_until):
            if (seconds := next(self._steps, None)) is None:
                self.kill()
            elif seconds or world.random.random() < 0.3:
                self.due = world.time + max(seconds, _STEP / 2)

    def kill(self):
        self.alive = False
        if self.ready_at is not None:
            self.ends_at = self.world.time + self.world.random.uniform(0, 0.5)

    def now(self):
        return self.machine.clock

    def lock(self):
        self.locked = self.machine.lock_is_free()
        return self.locked

    def rename(self, old, new):
        world = self.world
        if world.leases[-1] != old and world.without != "rename":
            return False
        if old.holder != new.holder:
            world.counts["from a holder" if old.phase.is_held else "from nobody"] += 1
        world.times.append(world.time)
        world.leases.append(new)
        return True

    def die_at(self, deadline):
        self.deadline = None if self.world.without == "timer" else deadline
        if self.deadline is not None and self.now() >= deadline:
            self.kill()

    def enter(self):
        return True

    def leave(self):
        pass

    def wishes(self):
        return self.asked

    def must_end(self):
        return self.signalled

    def server(self):
        if self.ready_at is None:
            return None
        return Phase.STARTING if self.world.time < self.ready_at else self._phase

    def start_server(self, exposed):
        if not self.alive:
            return
        if others := [each.me for each in self.world.processes if each.ready_at is not None]:
            raise TwoServers(f"{self.me} starts a server beside {others} at {self.world.time} ({self.world})")
        self._phase = Phase.EXPOSED if exposed else Phase.LOCAL
        self.ready_at = self.world.time + self.world.random.uniform(0.5, 4)

    def stop_server(self):
        self.ends_at = self.ends_at or self.world.time + self.world.random.choice([0.5, 2, 1.5 * LEASE])


class World:
    def __init__(self, seed, without=None):
        """`without` names one of FENCES that does not work."""
        self.seed, self.without, self.random = seed, without, random.Random(seed)
        self.locks, self.time, self.counts = LOCKS[seed % 3], 0.0, Counter()
        self.numbers, self.processes, self.holders = iter(range(1, 1 << 30)), [], {}
        self.machines = [Machine(self, name, name[0] == "n") for name in ("login1", "login2", "n1", "n2", "n3")]
        nobody = Process(self.machines[0], None)
        nobody.alive = False
        self.times, self.leases = [0.0], [Lease(nobody.me.uid, 0, Phase.STOPPED)]

    def __repr__(self):
        return f"seed {self.seed}, {self.locks} locks"

    def view(self, lag):
        return self.leases[max(0, bisect.bisect_right(self.times, self.time - lag * self.random.random() ** 0.1) - 1)]

    def run(self, seconds=400):
        """Deal faults, and then check that every job can use the store once they have ceased."""
        while self.time < seconds:
            if self.random.random() < _STEP / 8:
                self._deal_fault()
            self._step()
        for machine in self.machines:
            machine.lag = 0.0
        while not all(machine.move is Move.USE for machine in self.machines if machine.in_job):
            assert self.time < seconds + 20 * LEASE, f"The jobs have no store ({self}): {self.leases[-1]}"
            self._step()
        return self.counts

    def _step(self):
        self.time += _STEP
        for machine in self.random.sample(self.machines, len(self.machines)):
            if self.time >= machine.frozen_until:
                machine.clock += _STEP * machine.rate
                for process in [each for each in self.processes if each.machine is machine]:
                    process.advance()
                if self.time >= machine.cut_until and self.random.random() < 0.4:
                    machine.seek()
        self.processes = [each for each in self.processes if each.alive or each.locked or each.ready_at is not None]

    def _deal_fault(self):
        choose, until = self.random.choice, self.time + self.random.uniform(0, 4 * LEASE)
        victim = choose(self.processes) if self.processes else None
        machine = victim.machine if victim is not None and self.random.random() < 0.7 else choose(self.machines)
        fault = choose(["pause", "pause", "kill", "signal", "end", "lag", "lag", "firewall", "freeze", "cut"])
        if fault == "lag":
            choose(self.machines).lag = choose([0.0, 3.0, 60.0])
        elif fault == "firewall" and not machine.in_job:
            machine.firewalled = not machine.firewalled
        elif fault == "end":
            for process in self.processes:
                if process.machine is machine:
                    process.kill()
            machine.begin()
        # Only locks or the batch system tell of a frozen or cut-off host. The docs name that limit of false locks.
        elif fault in ("freeze", "cut") and self.locks != "lying":
            setattr(machine, "frozen_until" if fault == "freeze" else "cut_until", until)
        elif victim is not None and fault == "pause":
            victim.paused_until = until
        elif victim is not None and fault == "kill":
            victim.kill()
        elif victim is not None and fault == "signal":
            victim.signalled = True
