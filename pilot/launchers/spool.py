"""The service's side of a pilot's spool, which is on this host's file systems or behind ssh."""

import base64
import contextlib
import os
import shlex
from pathlib import Path

from pilot.system import spool_folder
from pilot.system.state_folder import private_folder

from .base import Launcher
from .ssh.shell_launcher import ShellLauncher

_TRANSFER_TIMEOUT = 600.0


class Spool:
    """A spool that this host can open."""

    remote = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def make(self) -> None:
        private_folder(self._folder)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._folder))
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        """The file's bytes, or none if its agent has deleted it meanwhile."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return b""

    def touch(self, name: str) -> None:
        (self._folder / name).touch(0o600)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


class RemoteSpool(Spool):
    """A spool on a host that ssh reaches. Every method raises NoAnswer while it does not."""

    remote = True

    def __init__(self, launcher: ShellLauncher) -> None:
        self._launcher = launcher

    def make(self) -> None:
        self._launcher.run(f"umask 077; mkdir -p {self._path('')}")

    def names(self) -> list[str]:
        return sorted(self._launcher.run(f"[ ! -d {self._path('')} ] || command ls -1 {self._path('')}").split())

    def read(self, name: str) -> bytes:
        path = self._path(name)
        return base64.b64decode(self._launcher.run(f"base64 {path} || [ ! -e {path} ]", _TRANSFER_TIMEOUT))

    def touch(self, name: str) -> None:
        self._launcher.run(f"umask 077; : >{self._path(name)}")

    def remove(self, name: str) -> None:
        self._launcher.run(f"rm -f {self._path(name)}")

    def _path(self, name: str) -> str:
        return shlex.quote(f"{self._launcher.folder}/{spool_folder.NAME}/{name}")


def spool_of(launcher: Launcher) -> Spool:
    if isinstance(launcher, ShellLauncher) and launcher.shell():
        return RemoteSpool(launcher)
    return Spool(launcher.request.folder / spool_folder.NAME)
