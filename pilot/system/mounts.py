"""What kind of file system a path is on."""

import os
from functools import lru_cache
from typing import Any

_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "fuse.sshfs", "wekafs")


def mount_of(path: str | os.PathLike[str]) -> Any:
    """psutil's entry for the mount that holds an absolute path, or None. Links are not followed."""
    import psutil  # Workers load this module's users, and never call this.

    inside = os.fspath(path) + "/"
    mounts = [each for each in psutil.disk_partitions(all=True) if inside.startswith(each.mountpoint.rstrip("/") + "/")]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)


@lru_cache(maxsize=16)
def network_file_system(path: str) -> str | None:
    """The type of the file system that holds an absolute path, if other hosts may share it."""
    mount = mount_of(os.path.realpath(path))  # On clusters, a home folder is often a link into another mount.
    kind: str = "" if mount is None else mount.fstype
    return kind if kind.startswith(_NETWORK) else None
