"""Which store a URL means."""

import contextlib
import functools
import logging
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from pilot.model.errors import BadParameter
from pilot.model.phrases import Phrased, argument_at_fault
from pilot.model.work import file_name
from pilot.store import catalog, connect
from pilot.store.address import SQLITE_PREFIX, Address
from pilot.store.backends.host_lock import HostLock
from pilot.store.session_store import SessionStore
from pilot.system.batch_job import Job, current_job
from pilot.system.exposure import warn_if_exposed
from pilot.system.state_folder import home, private_folder

log = logging.getLogger("pilot")
_MONGO = ("mongodb://", "mongodb+srv://")


def resolve_address(
    database_url: str | None = None, database_name: str | None = None, session: str | None = None
) -> Address:
    """The store that a URL means. `"managed"` starts the managed MongoDB if it is not running.

    Where no store is named, the result is the SQLite file that has or would get the Session `session`.
    """
    url = database_url if database_url is not None else os.environ.get("PILOT_DB_URL") or None
    if url is None:
        url = _default_url(session)
    if not isinstance(url, str):
        raise BadParameter(f"database_url must be text such as 'sqlite:///pilot.db', not a {type(url).__name__}.")
    if url.startswith(SQLITE_PREFIX) and url not in (SQLITE_PREFIX, SQLITE_PREFIX + ":memory:"):
        path = Path(url.removeprefix(SQLITE_PREFIX)).expanduser().resolve()
        warn_if_exposed(path.parent, "The store's folder")
        warn_if_exposed(path, "The store")
        return Address(f"{SQLITE_PREFIX}{path}")
    if managed := url == "managed":
        from pilot.managed_db import control  # It loads PyMongo, which SQLite users never need.

        url = control.start()
    if not url.startswith(_MONGO):
        problem = (
            f"{str(Address(url))!r} is not understood. Use mongodb://HOST/DATABASE, mongodb+srv://..., "
            "sqlite:///relative/path, sqlite:////absolute/path or 'managed'."
        )
        raise BadParameter(Phrased(argument_at_fault("database_url"), problem))
    named = unquote(url.partition("://")[2].rpartition("@")[2].partition("?")[0].partition("/")[2])
    database = database_name if database_name is not None else named or "pilot"
    if not isinstance(database, str) or not re.fullmatch(r'[^/\\. "$\0]{1,63}', database):
        problem = f'{database!r} must have 1 to 63 characters, and no space or /\\."$.'
        raise BadParameter(Phrased(argument_at_fault("database_name"), problem))
    address = Address(url, database, managed)
    if (folder := address.managed_folder) is not None:
        from pilot.managed_db.seeking import revive_when_lost

        revive_when_lost(folder)
    return address


def names_no_store(database_url: str | None) -> bool:
    return database_url is None and not os.environ.get("PILOT_DB_URL")


def find_session(database_url: str | None, database_name: str | None, uid: str) -> Address:
    """The store to reconnect to. Where none is named, that is the managed one too, if only it has the Session."""
    notes = catalog.notes(uid) if names_no_store(database_url) else []
    is_managed = notes and all(each.url == "managed" for each in notes)
    if is_managed and not (catalog.is_unlisted(uid) and _has_session(resolve_address(session=uid), uid)):
        return resolve_address("managed", notes[0].database)
    return resolve_address(database_url, database_name, uid)


def warn_of_namesake(database_url: str | None, name: str) -> None:
    """For a new Session. Its user may have meant to resume the one that commands have found in the managed store."""
    if names_no_store(database_url) and any(note.url == "managed" for note in catalog.notes(name)):
        log.warning(
            "This is a new Session %r, in the default store. The managed store has another of that name, "
            "which opens only with database_url='managed' or --db managed while this one exists.",
            name,
        )


def candidate_stores(database_url: str | None, database_name: str | None) -> Iterator[Address]:
    """The store that is named. Where none is, the default one and then the others that have Sessions."""
    yield resolve_address(database_url, database_name)
    if names_no_store(database_url):
        for url, database in dict.fromkeys((note.url, note.database) for note in catalog.notes()):
            yield resolve_address(url, database)


def _has_session(address: Address, uid: str) -> bool:
    with contextlib.closing(connect(address)) as backend:
        return SessionStore(backend, uid).records.session() is not None


def _default_url(session: str | None) -> str:
    shared = home() / "pilot.db"
    if session is not None:
        if in_file := [note.url for note in catalog.notes(session) if note.url.startswith(SQLITE_PREFIX)]:
            return in_file[0]
        if catalog.is_unlisted(session):
            return f"{SQLITE_PREFIX}{shared}"
    return f"{SQLITE_PREFIX}{shared if (job := current_job()) is None else _claim_for(job, shared)[0]}"


@functools.cache
def _claim_for(job: Job, shared: Path) -> tuple[Path, HostLock]:
    """The default store inside a batch job, with a lock that keeps other hosts from it while this process lives.

    A file serves one host. So the elements of an array have one each, which the same element of a later array of that
    name finds again with its cache. Another job has one of its own only if the usual file is in use.
    """
    folder = private_folder(catalog.job_stores())
    usual = shared if job.element is None else folder / f"{file_name(job.name)[:100]}.{job.element}.db"
    if (lock := HostLock(usual.resolve())).try_acquire():
        return usual, lock
    own = folder / f"job.{file_name(job.id)}.{file_name(socket.gethostname())}.db"
    return own, HostLock(own)


def url_unless_default(address: Address) -> str | None:
    """Return the URL, without its password, that another command needs to find this store. None for the default."""
    if address.managed:
        return None if os.environ.get("PILOT_DB_URL") == "managed" else "managed"
    with contextlib.suppress(BadParameter):
        may_be_default = address.path is not None or not names_no_store(None)
        if may_be_default and os.environ.get("PILOT_DB_URL") != "managed" and address == resolve_address():
            return None
    if address.path is not None:
        return address.url
    return re.sub(r"(://(?:.*@)?[^/?]*)[^?]*", lambda url: f"{url[1]}/{quote(address.database or '')}", str(address))
