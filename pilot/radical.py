"""Pilot with RADICAL-Pilot 0.34's defaults and spellings: `import pilot.radical as rp`."""

import contextlib
import copy
import logging
import os
import shlex
import socket
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self, Unpack
from urllib.parse import unquote, urlsplit

from pydantic import field_validator

from pilot.client.api.details import Logentry as Logentry
from pilot.client.api.session import reconnect_at, state_of
from pilot.client.api.starting import start_with
from pilot.client.connection.addresses import resolve_address
from pilot.client.describe.base import Description
from pilot.client.describe.hints import PilotOptions, Uid

from . import __version__, api
from .api import *  # noqa: F403
from .model.errors import suggest
from .model.states import State
from .store import connect
from .store.address import Address
from .store.session_store import SessionStore

version = version_detail = __version__
version_branch = ""
logger = logging.getLogger("pilot")
SCHED_DEFAULT = api.SCHED_ROUND_ROBIN

# No unit or pilot is ever in these states, but scripts compare with them and wait for them.
NEW, PENDING, CANCELING, UNKNOWN = "New", "Pending", "Canceling", "Unknown"
# These are flags of a staging directive. Pilot always behaves as if both were set.
CREATE_PARENTS, SKIP_FAILED = "CreateParents", "SkipFailed"

# The classic keys of a resource config that have a meaning here, with Pilot's names for them.
_CONFIG_KEYS = {
    "job_manager_endpoint": "resource",
    "default_queue": "queue",
    "python_interpreter": "python",
    "default_remote_workdir": "sandbox",
    "pre_bootstrap": "pre_bootstrap",
}
_UNUSED_CONFIG_KEYS = (
    *("label", "description", "notes", "schemas", "mandatory_args", "filesystem_endpoint", "valid_roots", "lrms"),
    *("bootstrapper", "pilot_agent", "pilot_agent_worker", "agent_type", "agent_scheduler", "agent_spawner"),
    *("rp_version", "virtenv", "virtenv_mode", "task_launch_method", "mpi_launch_method", "spmd_variation"),
    *("forward_tunnel_endpoint", "tunnel_bind_device", "agent_mongodb_endpoint", "cores_per_node", "stage_cacerts"),
)


class Timeout(api.PilotException):
    """Scripts may catch or raise this. Pilot never raises it: a wait that times out returns."""


class NoSuccess(api.PilotException):
    """Scripts may catch or raise this. Pilot never raises it."""


class IncorrectURL(api.PilotException):
    """Scripts may catch or raise this. Pilot raises BadParameter for a wrong URL."""


class PermissionDenied(api.PilotException):
    """Scripts may catch or raise this. Pilot never raises it."""


class AuthorizationFailed(api.PilotException):
    """Scripts may catch or raise this. Pilot never raises it."""


class AuthenticationFailed(api.PilotException):
    """Scripts may catch or raise this. A pilot that cannot log in is Failed, and its `reason` says why."""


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


class ResourceConfig:
    """A machine's settings as attributes, for `Session.add_resource_config`. One that was not set is None.

    It takes the classic keys, such as `job_manager_endpoint` and `default_queue`, and those of Pilot's own configs.
    """

    def __init__(self, label: str, seeding_dict: Mapping[str, Any] | None = None) -> None:
        vars(self).update(copy.deepcopy(dict(seeding_dict or {})))
        self.label = label

    def __getattr__(self, name: str) -> Any:
        if name in _CONFIG_KEYS or name in _UNUSED_CONFIG_KEYS:
            return None
        raise AttributeError(f"This ResourceConfig has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"ResourceConfig({vars(self)})"

    def as_dict(self) -> dict[str, Any]:
        """Return a copy of its attributes, with None for the classic ones that were not set."""
        return dict.fromkeys((*_CONFIG_KEYS, *_UNUSED_CONFIG_KEYS)) | copy.deepcopy(vars(self))


class _Attributes(Description):
    def list_attributes(self) -> list[str]:
        """Return the names of all fields."""
        return self.keys()

    def get_attribute(self, key: str) -> Any:
        """Return the value of a field."""
        return self[key]

    def set_attribute(self, key: str, val: Any) -> None:
        """Check a value, and set a field to it."""
        self[key] = val


class ComputeUnitDescription(api.ComputeUnitDescription, _Attributes):  # type: ignore[no-redef]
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


class ComputePilotDescription(api.ComputePilotDescription, _Attributes):  # type: ignore[no-redef]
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
        super().__init__(session, SCHED_DEFAULT if scheduler is None else scheduler, *more, **options)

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
            _delete_if_closed(resolve_address(url, database_name, name), name)
        super().__init__(url, database_name, uid, name or None, resume, echo)

    def add_resource_config(self, config_or_path: ResourceConfig | Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Like `pilot.Session.add_resource_config`, but it also takes a ResourceConfig."""
        if isinstance(config := config_or_path, ResourceConfig):
            super().add_resource_config({config.label: _translated(config)})
            state_of(self).resources.show_as(config.label, config.as_dict())
        else:
            super().add_resource_config(config)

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


def _translated(config: ResourceConfig) -> dict[str, Any]:
    """The table of Pilot's own keys that a classic config stands for."""
    given, schemas = dict(vars(config)), config.schemas or [None]
    given |= given.get(schemas[0]) or {}  # Each way of access has its own endpoint, and the first is the default.
    own = (*ComputePilotDescription.model_fields, "kernels", "mpi_launch")
    table = {key: value for key, value in given.items() if key in own}
    for key, value in given.items():
        if key in _CONFIG_KEYS and value:
            table[_CONFIG_KEYS[key]] = _resource_at(str(value)) if key == "job_manager_endpoint" else value
        elif key not in (known := (*own, *_CONFIG_KEYS, *_UNUSED_CONFIG_KEYS)) and key not in schemas:
            warnings.warn(f"The ResourceConfig {config.label!r}: {key} is ignored. {suggest(key, known)}", stacklevel=3)
    return table


def _resource_at(endpoint: str) -> str:
    """The resource that a SAGA job service's URL stands for, such as "fork://localhost" or "ssh+pbs://host/"."""
    url = urlsplit(endpoint)
    words = ["pbs" if word in ("torque", "pbspro") else word for word in url.scheme.split("+")]
    if "ssh" in words:
        return "+".join(sorted(words, key=lambda word: word == "ssh")) + f"://{url.netloc}"
    if len(words) > 1 or not url.scheme or url.hostname not in (None, "localhost", socket.gethostname()):
        raise api.BadParameter(
            f"job_manager_endpoint cannot be {endpoint!r}. Write fork://localhost, ssh://HOST, or for a batch system "
            "slurm://localhost or slurm+ssh://HOST."
        )
    return "localhost" if words[0] in ("fork", "local") else words[0]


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
exceptions = _submodule(
    "exceptions",
    *("PilotException", "BadParameter", "DatabaseError", "DoesNotExist", "IncorrectState", "IncorrectURL"),
    *("NoSuccess", "Timeout", "PermissionDenied", "AuthenticationFailed", "AuthorizationFailed"),
)
staging_directives = _submodule(
    "staging_directives", "TRANSFER", "COPY", "LINK", "MOVE", "CREATE_PARENTS", "SKIP_FAILED"
)
