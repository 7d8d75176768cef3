"""Resource configs and security contexts, and how they complete a pilot's description."""

import copy
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from pilot.launchers import launcher_class
from pilot.launchers.ssh.routes import is_open_to_all
from pilot.launchers.ssh.shell import is_over_ssh, ssh_prefix
from pilot.model.errors import BadParameter, DoesNotExist, suggest
from pilot.model.phrases import USE_MONGODB, Phrase, Phrased, Topic
from pilot.model.records import PilotSpec
from pilot.store.address import Address
from pilot.system import linux, plugins

from .folders import checked_folders
from .lazy import checked_pilot
from .resource_files import Config, read_configs

_LOCALHOST = ("localhost", "local.localhost")


@dataclass
class Context:
    """The identity with which to log in to remote hosts. Without one, the user's own SSH config decides."""

    type: str
    """The kind of login. Only "ssh" takes a user or a key."""
    user_id: str | None = None
    """The user name. A name in the resource's URL overrules it."""
    user_key: str | os.PathLike[str] | None = None
    """The path of the private key's file."""


class Resources:
    """A Session's resource configs and contexts."""

    def __init__(self) -> None:
        self._added: dict[str, Config] = {}
        self.contexts: list[Context] = []

    def add_config(self, config: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Add all labels of a dict or TOML file, or none if one is refused. Each replaces a label of the same name."""
        self._added |= read_configs(config)

    def show_as(self, label: str, table: dict[str, Any]) -> None:
        """Have `config` give this table for an added label, which the user wrote with other keys."""
        self._added[label] = self._added[label]._replace(written=table)

    def config(self, label: str) -> dict[str, Any]:
        """A copy of the config with this label, as it was written."""
        return copy.deepcopy((found := self._find(label)).written or found.table)

    def add_context(self, context: Context) -> None:
        """Check a context, and use it for the remote pilots that are submitted from now on."""
        if not isinstance(context, Context):
            raise BadParameter(f"add_context takes a Context, such as Context('ssh'), not a {type(context).__name__}.")
        _identity(context)
        self.contexts.append(context)

    def spec(self, description: object, address: Address) -> PilotSpec:
        """Complete a description from its config and the contexts, for a Session that is stored at `address`."""
        given = checked_pilot(description)
        label = given.get("resource", "localhost")
        config = self._find(label)
        stated = _stated(description)  # A field that was set overrules the config, even at its default value.
        fields = {name: value for name, value in config.fields.items() if name not in stated} | given
        resource = config.table.get("resource") or (label if _is_launcher(label) else "localhost")
        if not _is_launcher(resource := str(resource)):
            advice = suggest(resource.partition("://")[0], plugins.installed("launcher"))
            raise BadParameter(f"{config.where}: there is no resource {resource!r}. {advice}")
        fields["resource"] = resource = _reached_by(fields.pop("access_schema", None), resource)
        if is_over_ssh(resource):
            ssh_prefix(PilotSpec(resource))  # Check the URL first, so that no other error shows a password.
        launcher = launcher_class(resource)
        if not launcher.local and address.path is not None:
            raise BadParameter(
                f"A pilot on {resource!r} runs on another host, which cannot use this Session's SQLite store. "
                f"{USE_MONGODB}."
            )
        if is_over_ssh(resource) and not launcher.batch and is_open_to_all(address):
            problem = (
                f"{address} has no password, and a pilot on {resource!r} opens it to every user of that host, who can "
                f"then run code as you. {USE_MONGODB} with a password."
            )
            warnings.warn(problem, stacklevel=4)
        if launcher.local and fields.get("cores", 0) > (usable := linux.capacity()[0]):
            asked = Phrase(Topic.PILOT_CORES, f"cores={fields['cores']}", str(fields["cores"]))
            warnings.warn(Phrased(asked, f" is more than the {usable} usable here; units run unpinned."), stacklevel=4)
        fields |= checked_folders(fields, launcher.local, "://" in resource)
        if "://" in resource:
            for context in self.contexts:
                fields |= _identity(context)
            if urlsplit(resource).username:
                fields.pop("user_id", None)
        else:  # The service uses these paths, and it runs in another folder.
            for name in ("sandbox", "python") if "/" in fields.get("python", "") else ("sandbox",):
                if name in fields:
                    fields[name] = os.path.abspath(os.path.expanduser(fields[name]))
        if "runtime" in fields:
            fields["seconds"] = fields.pop("runtime") * 60
        fields.setdefault("idle_timeout", 300 if launcher.batch else 60)
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
        return PilotSpec(
            **fields,
            kernels=config.kernels,
            mpi_launch=config.mpi_launch,
            local=launcher.local,
            description=json.dumps(given, sort_keys=True).encode(),
        )

    @cached_property
    def _user_configs(self) -> dict[str, Config]:
        path = platformdirs.user_config_path("pilot") / "resources.toml"
        return read_configs(path) if path.exists() else {}

    def _find(self, label: str) -> Config:
        if not isinstance(label, str):
            raise BadParameter(f"A resource's label is text, not {label!r:.80}.")
        for configs in (self._added, self._user_configs):
            for name in (label, *(_LOCALHOST if label in _LOCALHOST else ())):
                if name in configs:
                    return configs[name]
        if not _is_launcher(label):
            choices = [*self._added, *self._user_configs, *plugins.installed("launcher")]
            raise DoesNotExist(f"There is no resource {label!r}. {suggest(label.partition('://')[0], choices)}")
        return Config({"resource": label}, {}, {}, (), "")


def _is_launcher(resource: str) -> bool:
    return resource in _LOCALHOST or resource.partition("://")[0] in plugins.installed("launcher")


def _stated(description: Any) -> set[str]:
    if not isinstance(description, Mapping):
        return set(description.model_fields_set)
    return {name for name, value in description.items() if value is not None}


def _reached_by(schema: str | None, resource: str) -> str:
    """The resource as `access_schema` changes it. "local" means that the script runs on the resource's host."""
    scheme = "localhost" if resource in _LOCALHOST else resource.partition("://")[0]
    over_ssh = is_over_ssh(resource)
    if schema == "local" and over_ssh:
        return "localhost" if scheme == "ssh" else scheme.removesuffix("+ssh")
    if schema == "ssh" and scheme == "localhost":
        return "ssh://localhost"
    if (schema == "ssh" and not over_ssh) or (over_ssh and not resource.partition("://")[2].strip("/")):
        raise BadParameter(f"{resource!r} names no host to log in to. Write ssh://HOST or slurm+ssh://HOST.")
    return "localhost" if scheme == "localhost" else resource


def _identity(context: Context) -> dict[str, str]:
    given = {name: value for name, value in vars(context).items() if value and name != "type"}
    if given and str(context.type).lower() != "ssh":
        raise BadParameter(f"Pilot logs in with ssh alone, so a Context({context.type!r}) must be empty.")
    for name, value in given.items():
        if name not in ("user_id", "user_key") or not isinstance(value, str | os.PathLike):
            raise BadParameter(f"A Context takes user_id and user_key (a key file's path) as text; check its {name}.")
    if "user_key" in given:
        given["user_key"] = os.path.abspath(os.path.expanduser(given["user_key"]))
        if not os.path.isfile(given["user_key"]):  # The message omits the value, which may be the key itself.
            raise BadParameter("The Context's user_key is not the path of a file. Name the private key's file.")
    return given
