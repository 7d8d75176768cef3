"""Books GPUs and claims cores across all of the user's pilots on this machine.

A GPU booking is a small file that its agent keeps locked, and a core's claim is a bound socket, so the kernel frees
both when the agent dies. An agent writes its booking first and then reads the others', and withdraws it if they do not
fit together. Of two that do so at once, at least one sees the other. No lock is ever waited for.
"""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import socket
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from pilot.model.booking import Demand, FreeResources
from pilot.model.records import TakenGpu
from pilot.system import linux
from pilot.system.state_folder import home, private_folder
from pilot.system.uids import new_uid

from .core.neighbours import Neighbours
from .node.gpus import HOLDER_VARIABLE
from .node.machine import Machine

log = logging.getLogger(__name__)
_FOLDER_VARIABLE = "PILOT_BOOKINGS"
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURMD_NODENAME", "PBS_JOBID", "LSB_JOBID", "SGE_JOB_SPOOL_DIR")
# Once a pilot has used a device for a turn and another waits, it leaves the device free for a moment between two units.
_TURN, _GIVE_WAY = 5.0, 1.5


class _Entry(msgspec.Struct):
    """The contents of one file. Pilots of different versions read each other's, so new fields need defaults."""

    devices: list[str]
    share: int = 0  # An entry without a share says that its pilot waits for the devices.
    memory: int = 0
    holder: str = ""


_File = tuple[Path, int]  # The descriptor holds the lock.


class MachineBookings(Neighbours):
    def __init__(self, machine: Machine, session: str) -> None:
        super().__init__(machine.cores)
        chosen = os.environ.get(_FOLDER_VARIABLE)
        self._realm = f".{hashlib.blake2b(os.fsencode(chosen), digest_size=8).hexdigest()}" if chosen else ""
        self._claims: dict[int, socket.socket] = {}
        self._cores_full_until = 0.0
        self._node, self._names = machine.node, _device_names(machine)
        self._holder = f"the Session {session!r} (process {os.getpid()})"
        self._folder = _booking_folder(chosen) if self._names else Path()
        self._prefix, self._serials = new_uid(), itertools.count()
        self._files: dict[tuple[int, int, tuple[int, ...]], list[_File]] = {}  # by share, memory and devices
        self._waiting: _File | None = None
        self._wanted: set[str] = set()  # Other pilots wait for these devices.
        self._turn_began: dict[int, float] = {}
        self._giving_way: dict[int, float] = {}  # The value is the time until which the device is left free.
        self._complaint = ""

    def claim_core(self, claimed: Collection[int]) -> int | None:
        if (now := linux.steady_time()) < self._cores_full_until:
            return None
        with contextlib.suppress(OSError):  # A node that is out of descriptors runs its units unpinned.
            claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            for core in self.cores:
                with contextlib.suppress(OSError):
                    claim.bind(linux.socket_name(f"core.{core}{self._realm}"))
                    self._claims[core] = claim
                    return core
            claim.close()
        self._cores_full_until = now + 0.05  # Trying every core for each brief unit would be slow.
        return None

    def release_core(self, core: int) -> None:
        self._claims.pop(core).close()
        self._cores_full_until = 0.0

    def book_gpus(self, demand: Demand, free: FreeResources) -> tuple[int, ...] | None:
        now = linux.steady_time()
        try:
            # The second round is for a first choice that was made from an out-of-date look.
            for _ in range(2):
                if (devices := self._free_here_too(free, now).find(demand)) is None:
                    break
                names = [self._names[device] for device in devices]
                file = self._publish(_Entry(names, demand.share, demand.device_memory, self._holder))
                with contextlib.ExitStack() as unless_booked:
                    unless_booked.callback(_withdraw, file)
                    self._read()
                    if self._free_here_too(free, now).fits_on(demand, devices):
                        unless_booked.pop_all()
                        self._files.setdefault((demand.share, demand.device_memory, devices), []).append(file)
                        self._turn_began = dict.fromkeys(devices, now) | self._turn_began
                        return devices
        except OSError as error:
            self._cannot_book(error)
        return None

    def release_gpus(self, demand: Demand, devices: tuple[int, ...]) -> None:
        key = demand.share, demand.device_memory, devices
        _withdraw(self._files[key].pop())
        if not self._files[key]:
            del self._files[key]
        now = linux.steady_time()
        for device in devices:
            if self._names[device] in self._wanted and now - self._turn_began.get(device, now) > _TURN:
                self._giving_way[device] = now + _GIVE_WAY
                del self._turn_began[device]

    def look(self) -> None:
        try:
            self._read()
        except OSError as error:
            self._cannot_book(error)

    def wait_for(self, taken: tuple[TakenGpu, ...]) -> None:
        earlier, self._waiting = self._waiting, None
        if taken:
            with contextlib.suppress(OSError):
                self._waiting = self._publish(_Entry([self._names[each.device] for each in taken]))
        if earlier is not None:
            _withdraw(earlier)

    def _free_here_too(self, free: FreeResources, now: float) -> FreeResources:
        left = free.copy()
        left.take_for_others(self.taken)
        for device, until in self._giving_way.items():
            if now < until:
                left.shares[device] = 0
        return left

    def _publish(self, entry: _Entry) -> _File:
        """The file is locked before it is written. So one that has contents and no lock is a dead agent's."""
        path = private_folder(self._folder) / f"{self._prefix}.{next(self._serials)}"
        file = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(file[1], fcntl.LOCK_EX)
            os.write(file[1], msgspec.json.encode(entry))
        except OSError:
            _withdraw(file)
            raise
        return file

    def _read(self) -> None:
        entries = list(self._entries_of_others())
        self._wanted = {name for entry in entries if not entry.share for name in entry.devices}
        taken = []
        for device, name in enumerate(self._names):
            if here := [entry for entry in entries if entry.share and name in entry.devices]:
                memory = min(sum(entry.memory for entry in here), self._node.gpu_memory[device])
                holders = " and ".join(sorted({entry.holder for entry in here}))
                taken.append(TakenGpu(device, sum(entry.share for entry in here), memory, holders))
        self.taken = tuple(taken)

    def _entries_of_others(self) -> Iterator[_Entry]:
        for name in os.listdir(private_folder(self._folder)):
            if name.startswith(self._prefix):
                continue
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(self._folder / name, "rb") as file:
                entry = msgspec.json.decode(file.read(), type=_Entry)  # This fails while it is being written.
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield entry
                else:
                    os.unlink(file.name)

    def _cannot_book(self, error: OSError) -> None:
        """Every device counts as taken until the next look, and the waiting units' reason gives the error."""
        why = f"nobody known, as {self._folder} cannot be used ({error.strerror})"
        whole = FreeResources.empty(self._node).shares
        self.taken = tuple(TakenGpu(device, share, 0, why) for device, share in enumerate(whole))
        if why != self._complaint:
            log.warning("GPUs cannot be booked in %s: %s", self._folder, error)
            self._complaint = why


def _withdraw(file: _File) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file[0])
    os.close(file[1])


def _device_names(machine: Machine) -> list[str]:
    """Names on which all pilots agree. Without a UUID, an id holds only in one job, which may renumber devices."""
    outer, job = os.environ.get(HOLDER_VARIABLE, ""), " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
    return [f"{outer}/{uuid or f'{job}/{own}'}" for own, uuid in zip(machine.gpus.ids, machine.gpus.uuids, strict=True)]


def _booking_folder(chosen: str | None) -> Path:
    """The default does not depend on $TMPDIR or the state folder, which differ between a user's pilots."""
    host = socket.gethostname()
    if chosen:
        return Path(chosen, host)
    shared = Path(f"/tmp/pilot-bookings-{os.getuid()}")
    with contextlib.suppress(OSError):
        found = private_folder(shared).lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
            return shared / host
    log.warning("%s is not this user's own, so GPUs are booked only among pilots with this state folder.", shared)
    return home() / "bookings" / host
