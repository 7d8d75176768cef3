"""Pilot with RADICAL-Pilot 0.34's defaults and spellings: `import pilot.radical as rp`."""

import contextlib
import os
import shlex
import sys
from types import ModuleType
from typing import Any, Self, Unpack
from urllib.parse import unquote, urlsplit

from pydantic import field_validator

from pilot.client.api.session import reconnect_at
from pilot.client.api.starting import start_with
from pilot.client.connection.addresses import resolve_address
from pilot.client.describe.hints import PilotOptions, Uid

from . import __version__, api
from .api import *  # noqa: F403
from .model.states import State
from .store import connect
from .store.address import Address
from .store.session_store import SessionStore

version = version_detail = __version__

# No unit or pilot is ever in these states, but scripts compare with them.
NEW, PENDING, CANCELING, UNKNOWN = "New", "Pending", "Canceling", "Unknown"
# These are flags of a staging directive. Pilot always behaves as if both were set.
CREATE_PARENTS, SKIP_FAILED = "CreateParents", "SkipFailed"


class Url(str):
    """A URL or path. It is a `str`, so it is accepted wherever its text is."""

    @property
    def scheme(self) -> str:
        """The part before "://", or empty text for a plain path."""
        return urlsplit(self).scheme

    @property
    def host(self) -> str | None:
        """The host name, or None if there is none."""
        return urlsplit(self).hostname

    @property
    def path(self) -> str:
        """The path, with a URL's percent escapes decoded."""
        return unquote(urlsplit(self).path) if "://" in self else str(self)


class ComputeUnitDescription(api.ComputeUnitDescription):  # type: ignore[no-redef]
    """`$VAR` expands, and `executable` may bring its own arguments, as both did in the classic launch script."""

    expand: bool = True

    def chosen(self) -> dict[str, Any]:
        """Return the fields that were set. `expand` is among them unless it was turned off."""
        chosen = {name: value for name, value in super().chosen().items() if name != "expand"}
        return chosen | {"expand": True} if self.expand else chosen

    @classmethod
    def checked(cls, given: object) -> dict[str, Any]:
        """Check a description or dict and return its fields, with the words after `executable` moved to `arguments`."""
        if isinstance(given, api.ComputeUnitDescription) and not isinstance(given, cls):
            return api.ComputeUnitDescription.checked(given)
        chosen = super().checked(given)
        if chosen.get("expand") and " " in (line := chosen.get("executable", "")) and not os.path.exists(line):
            with contextlib.suppress(ValueError):  # With an unmatched quote, the whole line is the program's name.
                chosen["executable"], *words = shlex.split(line, posix=False)
                chosen["arguments"] = words + chosen.get("arguments", [])
        return chosen


class ComputePilotDescription(api.ComputePilotDescription):  # type: ignore[no-redef]
    """A small bare number for `memory` is in megabytes, and empty text means the default."""

    @field_validator("queue", "project", "sandbox", "access_schema", mode="before")
    @classmethod
    def _blank(cls, value: object) -> object:
        return None if value == "" else value

    @field_validator("memory", mode="before")
    @classmethod
    def _megabytes(cls, value: object) -> object:
        return value << 20 if type(value) is int and value < 1 << 20 else value


class PilotManager(api.PilotManager):  # type: ignore[no-redef]
    """Starts and stops the pilots of a Session."""

    def __init__(self, session: api.Session, pilot_launcher_workers: int = 1) -> None:
        """Every pilot is launched by a thread of its own, whatever `pilot_launcher_workers` says."""
        super().__init__(session)


class UnitManager(api.UnitManager):  # type: ignore[no-redef]
    """Like `pilot.UnitManager`, but its scheduler is round robin unless another is named."""

    _unit_description = ComputeUnitDescription

    def __init__(
        self, session: api.Session, scheduler: str | type[api.Scheduler] | None = None, *more: Any, **options: Any
    ) -> None:
        super().__init__(session, api.SCHED_ROUND_ROBIN if scheduler is None else scheduler, *more, **options)

    @classmethod
    def reconnect(cls, uid: Uid, database_url: str | None = None, database_name: str | None = None) -> Self:
        """Return the manager with this uid, from any process. The store defaults to `$RADICAL_PILOT_DBURL`."""
        return super().reconnect(uid, _url(database_url), database_name)


class Session(api.Session):  # type: ignore[no-redef]
    """The store defaults to `$RADICAL_PILOT_DBURL`. A closed Session of the same `name` is deleted to make room."""

    _unit_manager = UnitManager
    _pilot_manager = PilotManager

    def __init__(
        self,
        database_url: str | None = None,
        database_name: str | None = None,
        uid: Uid | None = None,
        name: str | None = None,
        resume: bool = False,
        echo: bool = False,
    ) -> None:
        url = _url(database_url)
        if isinstance(name, str) and name and uid is None and not resume:
            _delete_if_closed(resolve_address(url, database_name), name)
        super().__init__(url, database_name, uid, name or None, resume, echo)

    def close(self, cleanup: bool | None = None, terminate: bool | None = None, delete: bool | None = None) -> None:
        """Like `pilot.Session.close`, but `cleanup` implies `terminate`, and `delete` is the older word for both."""
        if delete is not None and cleanup is None and terminate is None:
            cleanup = terminate = delete
        super().close(bool(cleanup), bool(cleanup or terminate is None or terminate))


class Overview(api.Overview):  # type: ignore[no-redef]
    """Like `pilot.Overview`, but the store defaults to `$RADICAL_PILOT_DBURL`."""

    def __init__(self, database_url: str | None = None, database_name: str | None = None) -> None:
        super().__init__(_url(database_url), database_name)


def list_sessions(database_url: str | None = None, database_name: str | None = None) -> list[str]:  # type: ignore[no-redef]
    """Return the uids of a store's Sessions, oldest first. The store defaults to `$RADICAL_PILOT_DBURL`."""
    return api.list_sessions(_url(database_url), database_name)


def start(  # type: ignore[no-redef]
    name: str | None = None,
    *,
    database_url: str | None = None,
    scheduler: str | type[api.Scheduler] | None = None,
    max_pilots: int | None = None,
    echo: bool = False,
    **pilot_fields: Unpack[PilotOptions],
) -> api.UnitManager:
    """Like `pilot.start`, but with this module's Session, managers and pilot description."""
    description = ComputePilotDescription(**pilot_fields)
    return start_with(Session, name, _url(database_url), scheduler, max_pilots, echo, description)


def _url(given: str | None) -> str | None:
    return given or os.environ.get("RADICAL_PILOT_DBURL") or None


def _delete_if_closed(address: Address, name: str) -> None:
    with contextlib.closing(connect(address)) as backend:
        exists = SessionStore(backend, name).records.session() is not None
    if exists:
        with contextlib.suppress(api.DoesNotExist), reconnect_at(address, name) as earlier:
            if earlier.closed:
                earlier.close(cleanup=True)


def _submodule(name: str, *members: str) -> ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update({member: globals()[member] for member in members})
    return module


states = _submodule("states", *State.__members__, "FINAL", "NEW", "PENDING", "CANCELING", "UNKNOWN")
types = _submodule("types", "UNIT_STATE", "WAIT_QUEUE_SIZE", "UNIT_MANAGER_METRICS")
exceptions = _submodule("exceptions", "PilotException", "BadParameter", "DatabaseError", "IncorrectState")
staging_directives = _submodule(
    "staging_directives", "TRANSFER", "COPY", "LINK", "MOVE", "CREATE_PARENTS", "SKIP_FAILED"
)
