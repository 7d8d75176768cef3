"""The link `host`, by which the first release of Pilot keeps other hosts from the folder. It knows no lease.

A holder writes the link too, so that the release starts no second server. The release refuses unknown fields, so a
holder's link differs only by a space at its end.
"""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import NamedTuple

_MARK = " "


class Owner(NamedTuple):
    host: str
    exposed: bool


class HostLink:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "host"

    def released_owner(self) -> Owner | None:
        """The host on which the first release owns the folder, if it does."""
        text = self._read()
        return None if text is None or text.endswith(_MARK) else Owner(**json.loads(text))

    def write(self, exposed: bool) -> bool:
        """Name this host, unless the first release owns the folder. A link is made whole or not at all."""
        text = json.dumps(Owner(socket.gethostname(), exposed)._asdict()) + _MARK
        with contextlib.suppress(FileExistsError):
            os.symlink(text, self.path)
            return True
        if self.released_owner() is not None:
            return False
        draft = self.path.with_name(f".host-{socket.gethostname()}")
        draft.unlink(missing_ok=True)
        os.symlink(text, draft)
        draft.replace(self.path)
        return True

    def remove(self) -> None:
        if self.released_owner() is None:
            self.path.unlink(missing_ok=True)

    def _read(self) -> str | None:
        try:
            return os.readlink(self.path)
        except FileNotFoundError:
            return None
