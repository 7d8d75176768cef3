"""What kind of file system a path is on."""

from types import SimpleNamespace

import psutil

from pilot.frontend import network_file_system


def test_a_network_mount_is_found_at_its_root_and_through_a_link(tmp_path, monkeypatch):
    (shared := tmp_path.resolve() / "shared").mkdir()
    (tmp_path / "link").symlink_to(shared)
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(shared), fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    found = [network_file_system(str(tmp_path / name)) for name in ("shared", "shared/a", "link/a", "shared-not")]
    assert found == ["nfs4", "nfs4", "nfs4", None]
