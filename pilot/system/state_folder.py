"""The user's private state folder."""

import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from .exposure import warn_if_exposed


def home() -> Path:
    """`$PILOT_HOME`, or the platform's state folder. It is made if need be, and warned of if it is not private."""
    if chosen := os.environ.get("PILOT_HOME"):
        folder = Path(chosen).expanduser().absolute()
    else:
        import platformdirs

        folder = platformdirs.user_state_path("pilot")
    warn_if_exposed(private_folder(folder), "The state folder")
    return folder


def private_folder(path: Path) -> Path:
    """Make `path` and its missing parents with mode 0700: whoever can write there can run code as the user."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_private(path: Path, data: bytes) -> None:
    """Replace `path` in one step with a synced file of mode 0600."""
    descriptor, draft = tempfile.mkstemp(dir=private_folder(path.parent), prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def open_private_log(path: Path) -> BinaryIO:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))
