"""How much disk a Session takes."""

import contextlib
import os

from pilot.model.records import Session

from .backends.base import Backend


def session_size(backend: Backend, session: Session) -> int:
    """The bytes that deleting the Session would free, as far as this host can see: its records and its files."""
    folders = [session.folder]
    if (values := backend.value_folder()) is not None:
        folders.append(f"{values}/{os.path.basename(session.folder)}")
    return backend.size(session.uid) + sum(map(folder_size, folders))


def folder_size(path: str) -> int:
    """The disk that the files under a folder take. Links are not followed, and what vanishes meanwhile is left out."""
    total, folders = 0, [path]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    total += 512 * entry.stat(follow_symlinks=False).st_blocks
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    return total
