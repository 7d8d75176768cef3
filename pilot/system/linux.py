"""The calls that only Linux has. A port to another system replaces this module."""

import contextlib
import fcntl
import os
import resource
import signal
import termios
import time
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PF_FORKNOEXEC = 0x40
_WNOTHREAD = 0x20000000
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


def socket_name(uid: str) -> str:
    """A Unix socket address that vanishes with its process."""
    return f"\0pilot.{uid}"


def steady_time() -> float:
    """Seconds on a clock that never jumps and that also counts while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str:
    """A text that differs for every host, and changes when that restarts."""
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def adopt_orphans() -> None:
    """Become the parent of every descendant whose parent dies, so that all can be found and killed."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process that signal when the thread that started it ends."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def forked_without_exec() -> bool:
    """Whether this process was forked and has run no new program since."""
    fields = _read("/proc/self/stat").rpartition(b")")[2].split()
    return bool(fields and int(fields[6]) & _PF_FORKNOEXEC)


def fail_at_exit() -> None:
    """Make the exit status 1, once the interpreter has shut down in good order. Python's exit handlers cannot."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc["fflush"], None, None)  # The handlers run in reverse order.


def is_drained(pipe: int) -> bool:
    """Whether all that was written to a pipe has been read. Either end will do."""
    fcntl.ioctl(pipe, termios.FIONREAD, unread := bytearray(4))  # With `bytes`, the call takes four times as long.
    return unread == b"\0\0\0\0"


def affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def pin(cores: Iterable[int], pid: int = 0) -> None:
    """Restrict a thread (the calling one by default), and what it starts from now on, to these cores."""
    try:
        os.sched_setaffinity(pid, cores)
    except OSError:  # a cpuset may have shrunk, or the process ended
        return


def pin_process(cores: Iterable[int], pid: int) -> None:
    """Restrict all the threads of a running process."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            pin(cores, int(thread))


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    started: float  # on the clock of `steady_time`, to a hundredth of a second
    memory: int  # resident


def processes(pids: Iterable[int] | None = None) -> list[Process]:
    """The living processes among `pids`, or all."""
    found = []
    for pid in pids if pids is not None else (int(name) for name in os.listdir("/proc") if name.isdigit()):
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        # A zombie whose other threads still run is alive.
        if fields and (fields[0] not in b"ZX" or int(fields[17]) > 1):
            started, memory = int(fields[19]) / _TICKS, int(fields[21]) * _PAGE_SIZE
            found.append(Process(pid, int(fields[1]), int(fields[2]), int(fields[3]), started, memory))
    return found


def is_alive(pid: int, started: float) -> bool:
    """Whether that process lives. The start time tells it from a later one with the same id."""
    return any(each.started == started for each in processes([pid]))


def with_descendants(roots: Iterable[Process], among: Iterable[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found = list(roots)
    for process in found:
        found += children.pop(process.pid, ())
    return list({process.pid: process for process in found}.values())


def send_signal(targets: Iterable[Process], number: int) -> None:
    for process in targets:
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)


def kill_descendants() -> None:
    """Kill and reap every descendant of this process. Call `adopt_orphans` first, or some may escape."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                everyone = processes()
                children = [each for each in everyone if each.parent == os.getpid()]
                send_signal(with_descendants(children, everyone), signal.SIGKILL)
                time.sleep(0.005)


def describe_exit(code: int) -> str:
    """An exit code, or minus a signal's number, as a phrase."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"


def proportional_memory(process: Process) -> int:
    """Resident memory with shared pages divided among their users. Slower to read than `Process.memory`."""
    for line in _read(f"/proc/{process.pid}/smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            return int(line.split()[1]) * 1024
    return process.memory


def environment_value(pid: int, name: str) -> str | None:
    """A variable that a process was started with."""
    prefix = f"{name}=".encode()
    entries = _read(f"/proc/{pid}/environ", 1 << 22).split(b"\0")
    return next((os.fsdecode(entry[len(prefix) :]) for entry in entries if entry.startswith(prefix)), None)


def children_of_thread(thread: int) -> list[int]:
    """The children that a thread of this process has started. Not every kernel tells."""
    return list(map(int, _read(f"/proc/self/task/{thread}/children", 1 << 20).split()))


def children() -> set[int] | None:
    """The children of this process that are yet to be reaped, or None if the system does not tell."""
    try:
        threads = os.listdir("/proc/self/task")
    except OSError:
        return None
    found: set[int] = set()
    for thread in threads:
        try:
            with open(f"/proc/self/task/{thread}/children", "rb") as file:
                found.update(map(int, file.read().split()))
        except OSError:  # The kernel lacks this file, no descriptor is free, or the thread has just ended.
            return None
    return found


def thread_has_children() -> bool:
    """Whether the calling thread has started a process that is yet to be reaped. Before Linux 4.7, this says yes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WNOTHREAD)
    except OSError as error:
        return not isinstance(error, ChildProcessError)
    return True


def program_name(pid: int) -> str:
    """The first 15 characters of the name of a process's program, or "" if the process is gone."""
    return os.fsdecode(_read(f"/proc/{pid}/comm")).rstrip("\n")


def working_folder(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return None


def exists(pid: int) -> bool:
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True


def newest_pid() -> int:
    """The process id that was given out last; 0 if the system does not tell."""
    try:
        return int(os.pread(_load_average(), 128, 0).split()[-1])
    except (OSError, IndexError):
        return 0


@cache
def _load_average() -> int:
    return os.open("/proc/loadavg", os.O_RDONLY)


def capacity(root: Path = Path("/")) -> tuple[int, int]:
    """The cores and the memory that this process may use: the least of machine, affinity mask and cgroups."""
    cores, memory = len(affinity()), _PAGE_SIZE * os.sysconf("SC_PHYS_PAGES")
    most_cores, most_memory = cgroup_limits(root)
    return max(1, min(cores, int(most_cores or cores))), min(memory, most_memory or memory)


def cgroup_limits(root: Path = Path("/")) -> tuple[float | None, int | None]:
    """The tightest CPU (in cores) and memory limits on this process, of cgroups v1 and v2 and all their ancestors."""
    cores, memory = [], []
    for folder in _cgroup_folders(root):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if quota[0].isdigit():
            cores.append(int(quota[0]) / int(quota[1]))
        for name in ("memory.max", "memory.limit_in_bytes"):
            if (limit := _read(folder / name).strip()).isdigit():
                memory.append(int(limit))
    return min(cores, default=None), min(memory, default=None)


def free_processes(root: Path = Path("/")) -> int | None:
    """How many more processes and threads this one may start, by its cgroups and its user's limit. None is no limit."""
    free = [
        int(limit) - int(_read(folder / "pids.current") or 0)
        for folder in _cgroup_folders(root)
        if (limit := _read(folder / "pids.max").strip()).isdigit()
    ]
    if (most := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if (found := os.stat(f"/proc/{pid}/task")).st_uid == os.getuid():
                    most -= found.st_nlink - 2  # The folder has one for each thread.
        free.append(most)
    return min(free, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    groups = [line.split(":", 2)[1:] for line in os.fsdecode(_read(root / "proc/self/cgroup")).splitlines()]
    for line in os.fsdecode(_read(root / "proc/self/mountinfo", 1 << 22)).splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        for controllers, group in groups:
            version_1 = source[0] == "cgroup" and controllers.split(",")[0] in source[-1].split(",")
            if version_1 or (source[0] == "cgroup2" and not controllers):
                inner = Path(group).relative_to(mount[3]) if Path(group).is_relative_to(mount[3]) else Path()
                for part in (inner, *inner.parents):
                    yield root / mount[4].lstrip("/") / part


def _read(path: str | Path, size: int = 4096) -> bytes:
    """The file's start, or nothing if it is gone or not ours to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, size)
            while size > 4096 and (more := os.read(descriptor, size)):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError:
        return b""
