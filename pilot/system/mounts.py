"""What kind of file system a path is on."""

import os
from functools import lru_cache

_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "fuse.sshfs", "wekafs")


@lru_cache(maxsize=16)
def network_file_system(path: str) -> str | None:
    """The type of the file system that holds an absolute path, if other hosts may share it."""
    import psutil  # Workers load this module's users, and never call this.

    real = os.path.realpath(path) + "/"  # On clusters, a home folder is often a link into another mount.
    mounts = [each for each in psutil.disk_partitions(all=True) if real.startswith(each.mountpoint.rstrip("/") + "/")]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    return kind if kind.startswith(_NETWORK) else None
