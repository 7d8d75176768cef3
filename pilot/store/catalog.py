"""Finds the Sessions that are in the managed store or in a batch job's file, for a user who names no store.

Such a Session has a note in its folder, so the note goes when the Session is deleted.
"""

import contextlib
import glob
from pathlib import Path

import msgspec

from pilot.model.records import Session
from pilot.model.work import file_name
from pilot.system.state_folder import home, write_private

from .address import SQLITE_PREFIX, Address

_NOTE = "store"


class Note(msgspec.Struct, frozen=True):
    """`url` and `database` are as `Session` takes them, and hold no password."""

    uid: str
    created: float
    url: str
    database: str | None


def job_stores() -> Path:
    return home() / "jobs"


def folder_prefix(uid: str) -> str:
    """A Session's folder has this name, followed by six random characters."""
    return f"{file_name(uid)[:100]}."


def record(session: Session, address: Address) -> None:
    if address.managed or (address.path is not None and address.path.parent == job_stores().resolve()):
        note = Note(session.uid, session.created, str(address), address.database)
        # A Session that was made on another file system has its folder there.
        with contextlib.suppress(OSError):
            if (folder := Path(session.folder)).parent == home() / "sessions" and not (folder / _NOTE).exists():
                write_private(folder / _NOTE, msgspec.json.encode(note))


def notes(uid: str | None = None) -> list[Note]:
    """The notes of the Sessions with this uid, or of all, newest first."""
    found = []
    for folder in _folders(uid):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode((folder / _NOTE).read_bytes(), type=Note))
    found = [note for note in found if uid in (None, note.uid) and _store_exists(note)]
    return sorted(found, key=lambda note: -note.created)


def _store_exists(note: Note) -> bool:
    """A user may have deleted the store by hand, and looking for its Sessions must not make another."""
    return (home() / "mongodb/data" if note.url == "managed" else Path(note.url.removeprefix(SQLITE_PREFIX))).exists()


def other_sessions() -> dict[str, str]:
    """The Sessions in the managed store or in a batch job's own file, oldest first, with their stores' URLs."""
    return {note.uid: note.url for note in reversed(notes())}


def is_unlisted(uid: str) -> bool:
    """Whether a Session with this uid has no note, and so is in the default file or at a URL."""
    return any(not (folder / _NOTE).exists() for folder in _folders(uid))


def _folders(uid: str | None) -> list[Path]:
    return list((home() / "sessions").glob("*" if uid is None else f"{glob.escape(folder_prefix(uid))}??????"))
