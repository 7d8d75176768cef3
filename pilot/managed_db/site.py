"""What a holder must know of its host: how others reach it, and whether they see its locks."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

import psutil

from pilot.model.errors import DatabaseError
from pilot.system.mounts import mount_of

_MOST_ADDRESSES = 6
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock", "nobrl"}
_LOCAL_LOCK_TYPES = ("beegfs", "fuse", "9p", "afs", "virtiofs", "vboxsf")  # Their mounts do not say, and most are so.


def addresses(in_job: bool) -> tuple[str, ...]:
    """`$PILOT_DB_HOST`, this host's name, and then its IPv4 addresses, for hosts that do not know the name."""
    interfaces = {
        name: [each.address for each in found if each.family == socket.AF_INET]
        for name, found in psutil.net_if_addrs().items()
    }
    own = [each for found in interfaces.values() for each in found if not ipaddress.ip_address(each).is_loopback]
    chosen = os.environ.get("PILOT_DB_HOST", "").strip()
    # A job inherits the variable from the login node, and a name or address in it may still mean that node.
    is_usable = chosen and (not in_job or _resolve(chosen) in own)
    first = interfaces.get(chosen, [chosen] if is_usable else [])
    return tuple(dict.fromkeys([*first, socket.gethostname(), *own]))[:_MOST_ADDRESSES]


def _resolve(name: str) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyname(name)
    return None


def locks_are_shared(folder: Path) -> bool:
    """Whether, by the way that the folder is mounted, a lock in it shows on other hosts."""
    mount = mount_of(folder)
    return mount is not None and not (
        mount.fstype.startswith(_LOCAL_LOCK_TYPES) or _LOCAL_LOCK_OPTIONS.intersection(mount.opts.split(","))
    )


class FolderLock:
    """The lock that a holder and its server share. It is free once both have ended.

    It is a record lock, since GPFS keeps those of `flock` to one host.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "server.lock"

    def acquire(self) -> int | None:
        """A descriptor that holds the lock, or None if another process does."""
        descriptor = self._open()
        if self._call(descriptor, fcntl.F_OFD_SETLK) is None:
            os.close(descriptor)
            return None
        return descriptor

    def is_free(self) -> bool:
        descriptor = self._open()
        try:
            found = self._call(descriptor, fcntl.F_OFD_GETLK)
        finally:
            os.close(descriptor)
        return found is not None and struct.unpack_from("h", found)[0] == fcntl.F_UNLCK

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def _call(self, descriptor: int, command: int) -> bytes | None:
        try:
            return fcntl.fcntl(descriptor, command, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            return None
        except OSError as error:
            raise DatabaseError(
                f"MongoDB needs file locks, and {self._path.parent} has none ({error.strerror}). "
                "Set PILOT_HOME to a folder on another file system."
            ) from None
