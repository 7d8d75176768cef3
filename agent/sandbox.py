"""A unit's folder and its output files."""

import contextlib
import os

from pilot.model.work import TAIL_BYTES, Settings

STREAMS = ("STDOUT", "STDERR")


class Sandbox:
    """Units write straight to their output files, so nothing of it passes through the agent."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptors: dict[int, int] = {}  # the unit's to ours
        self._own: dict[int, str] = {}  # files that exist only to catch output

    def make(self) -> None:
        while True:
            try:
                os.mkdir(self.path)
            except FileNotFoundError:  # other agents remove the parent too, when they find it empty
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                continue
            except FileExistsError:
                pass
            return

    def open_streams(self, settings: Settings, folder: str, number: int, resumed: bool) -> None:
        """Open the standard streams of try `number`. The user's relative paths start from `folder`."""
        self.descriptors[0] = os.open(os.path.join(folder, settings.stdin or os.devnull), os.O_RDONLY)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | (0 if resumed else os.O_TRUNC)
        for descriptor, chosen in ((1, settings.stdout), (2, settings.stderr)):
            if chosen is None:
                path = self._own[descriptor] = f"{self.path}/{STREAMS[descriptor - 1]}"
                if number > 1 and not resumed:  # keep what the last try printed
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(path, f"{path}.{number - 1}")
            else:
                path = os.path.join(folder, chosen)
                os.makedirs(os.path.dirname(path), exist_ok=True)
            self.descriptors[descriptor] = os.open(path, flags, 0o666)

    def tail(self, descriptor: int) -> tuple[bytes, int]:
        """The end of a stream, and its whole size."""
        try:
            size = os.fstat(ours := self.descriptors[descriptor]).st_size
            return os.pread(ours, TAIL_BYTES, max(0, size - TAIL_BYTES)) if size else b"", size
        except (KeyError, OSError):
            return b"", 0

    def close(self) -> bool:
        """Remove what is empty, the sandbox included. Says whether the sandbox is still there."""
        for descriptor, ours in self.descriptors.items():
            with contextlib.suppress(OSError):
                # A unit may have put a file of its own under that name.
                if descriptor in self._own and (found := os.fstat(ours)).st_size == 0 and found.st_nlink:
                    os.unlink(self._own[descriptor])
            os.close(ours)
        self.descriptors = {}
        try:
            os.rmdir(self.path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def last_line(tail: bytes) -> str:
    lines = tail[-2000:].decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:200] if lines else ""
