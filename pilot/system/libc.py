"""Calls into Linux's C library that Python lacks, or makes in a way that an agent cannot use."""

import contextlib
import ctypes
import os
import signal
import struct
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import compress
from operator import is_not

_blocking = ctypes.CDLL(None, use_errno=True)  # Its calls let other threads run.
_quick = ctypes.PyDLL(None, use_errno=True)  # Its calls keep the GIL, which is cheaper.
_Opaque = ctypes.c_uint64 * 64  # This is large enough for a signal set, spawn attributes or file actions.

_SETPGROUP, _SETSIGDEF, _SETSIGMASK, _SETSID = 0x02, 0x04, 0x08, 0x80
_CLONE_FS = 0x200
_SIGEV_SIGNAL, _TIMER_ABSTIME = 0, 1
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)  # Python or a shell may have ignored these.
_add_dup2 = _quick.posix_spawn_file_actions_adddup2
_add_chdir = getattr(_quick, "posix_spawn_file_actions_addchdir_np", None)  # glibc has it from 2.29.
_shared_folder = threading.Lock()


def spawn(argv: Sequence[str], environment: Mapping[bytes, bytes], descriptors: Mapping[int, int], folder: str) -> int:
    """Start a program in a session of its own, and return its id. `descriptors` maps its numbers to the caller's.

    `os.posix_spawn` holds the GIL until the program is loaded, so a stalled file system would stop every thread.
    """
    (program, words), variables = _words(tuple(argv)), _variables(environment)
    actions, pid = _Opaque(), ctypes.c_int()
    arguments = ctypes.byref(pid), program, actions, _attributes(), words, variables
    _check(_quick.posix_spawn_file_actions_init(actions))
    try:
        for theirs, ours in descriptors.items():
            if error := _add_dup2(actions, ours, theirs):
                _check(error)
        if _add_chdir is not None:
            _check(_add_chdir(actions, os.fsencode(folder)) or _blocking.posix_spawnp(*arguments))
        else:
            # A container may refuse a thread its own working folder. Spawns then have to take turns.
            with _shared_folder if _quick.unshare(_CLONE_FS) else contextlib.nullcontext():
                os.chdir(folder)
                try:
                    _check(_blocking.posix_spawnp(*arguments))
                finally:
                    os.chdir("/")
    finally:
        _quick.posix_spawn_file_actions_destroy(actions)
    return pid.value


def pin(cores: tuple[int, ...] | frozenset[int]) -> None:
    """As `linux.pin` for the calling thread, but other threads go on while it waits for its new core."""
    _blocking.sched_setaffinity(0, ctypes.sizeof(mask := _core_mask(cores)), mask)


@lru_cache(maxsize=1024)
def _core_mask(cores: tuple[int, ...] | frozenset[int]) -> "ctypes.Array[ctypes.c_ulong]":
    bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    mask = (ctypes.c_ulong * (max(cores, default=0) // bits + 1))()
    for core in cores:
        mask[core // bits] |= 1 << core % bits
    return mask


class KillTimer:
    """Has the kernel kill this process at a set time. Unlike an alarm, that also ends a paused process."""

    def __init__(self) -> None:
        self._library = _quick if hasattr(_quick, "timer_create") else ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
        if self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)):
            _check(ctypes.get_errno())

    def set(self, deadline: float) -> None:
        """`deadline` is on the clock of `linux.steady_time`, and replaces an earlier one."""
        once = struct.pack("4l", 0, 0, int(deadline), int(deadline % 1 * 1e9))
        if self._library.timer_settime(self._timer, _TIMER_ABSTIME, once, None):
            _check(ctypes.get_errno())


def open_once(path: str, flags: int) -> int:
    """Like `os.open`, but a signal ends the wait with InterruptedError."""
    if "\0" in path:
        raise ValueError("embedded null byte")
    descriptor: int = _blocking.open(os.fsencode(path), flags | os.O_CLOEXEC, 0o666)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), path)
    return descriptor


def signal_descriptor(number: int) -> int:
    """A descriptor that can be read while the signal is pending. Every thread must have the signal blocked."""
    descriptor: int = _quick.signalfd(-1, _signal_set([number]), os.O_CLOEXEC | os.O_NONBLOCK)
    if descriptor < 0:
        _check(ctypes.get_errno())
    return descriptor


@cache
def _attributes() -> "ctypes.Array[ctypes.c_uint64]":
    attributes = _Opaque()
    _check(_quick.posix_spawnattr_init(attributes))
    # The child would reset the handled signals anyway, but it first asks about each one that is not in this set.
    not_ignored = [number for number in signal.valid_signals() if signal.getsignal(number) != signal.SIG_IGN]
    _check(_quick.posix_spawnattr_setsigdefault(attributes, _signal_set([*not_ignored, *_DEFAULT_SIGNALS])))
    _check(_quick.posix_spawnattr_setsigmask(attributes, _signal_set(())))
    # The kernel shares the cores by session, which favours the caller. Before glibc 2.26, a group has to do.
    if _quick.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSIGMASK | _SETSID):
        _check(_quick.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSIGMASK | _SETPGROUP))
    return attributes


def _signal_set(numbers: Iterable[int]) -> "ctypes.Array[ctypes.c_uint64]":
    found = _Opaque()
    for number in numbers:
        _quick.sigaddset(found, int(number))
    return found


@lru_cache(maxsize=1)
def _words(argv: tuple[str, ...]) -> "tuple[bytes, ctypes.Array[ctypes.c_char_p]]":
    words = list(map(os.fsencode, argv))
    return words[0], _strings(words)


def _variables(environment: Mapping[bytes, bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """Successive environments differ in a few values, so the array of an earlier one is copied and patched."""
    names, values = tuple(environment), list(environment.values())
    if not (earlier := _earlier_variables(names)):
        earlier.append((values, _strings(list(map(b"=".join, environment.items())))))
    earlier_values, earlier_array = earlier[0]
    array = type(earlier_array).from_buffer_copy(earlier_array)
    array.strings_owner = earlier_array  # type: ignore[attr-defined]
    for at in compress(range(len(names)), map(is_not, values, earlier_values)):
        if 0 in values[at]:
            raise ValueError("embedded null byte")
        array[at] = b"%b=%b" % (names[at], values[at])
    return array


@lru_cache(maxsize=16)
def _earlier_variables(names: tuple[bytes, ...]) -> "list[tuple[list[bytes], ctypes.Array[ctypes.c_char_p]]]":
    return []


def _strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    if b"\0" in b"".join(items):
        raise ValueError("embedded null byte")
    array = (ctypes.c_char_p * (len(items) + 1))()
    array[:-1] = items  # type: ignore[assignment]
    return array


def _check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))
