"""Resource configs and security contexts, and how they complete a pilot's description."""

import json
import os
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pilot import linux, plugins
from pilot.launchers import launcher_class
from pilot.model.errors import BadParameter, DoesNotExist, suggest
from pilot.model.records import Kernel, PilotSpec
from pilot.store.address import Address

from .descriptions import ComputePilotDescription


@dataclass
class Context:
    """Who to be on a remote host. Without one, the user's own SSH config decides."""

    type: str
    user_id: str | None = None
    user_key: str | None = None


class Resources:
    def __init__(self) -> None:
        self.configs: dict[str, dict[str, Any]] = {}
        self.contexts: list[Context] = []

    def add_config(self, config: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        tables = config if isinstance(config, Mapping) else tomllib.loads(Path(config).read_text())
        self.configs.update({label: dict(table) for label, table in tables.items()})

    def config(self, label: str) -> dict[str, Any]:
        if label not in self.configs:
            choices = [*self.configs, *plugins.installed("launcher")]
            raise DoesNotExist(f"There is no resource {label!r}. {suggest(label, choices)}")
        return dict(self.configs[label])

    def add_context(self, context: Context) -> None:
        self.contexts.append(context)

    def spec(self, description: object, address: Address) -> PilotSpec:
        given = ComputePilotDescription.checked(description)
        resource = given.get("resource", "localhost").replace("local.localhost", "localhost")
        known = resource.partition("://")[0] in plugins.installed("launcher") and resource not in self.configs
        defaults = {} if known else self.config(resource)
        kernels = msgspec.convert(defaults.pop("kernels", {}), dict[str, Kernel])
        fields = ComputePilotDescription.checked(defaults)
        fields |= given | {"resource": resource if known else fields.get("resource", "localhost")}
        launcher = launcher_class(fields["resource"])
        if not launcher.local and address.path is not None:
            raise BadParameter(
                f"A pilot on {fields['resource']!r} runs on another host, which cannot use this Session's SQLite store. "
                'Use Session("managed"), or a MongoDB URL.'
            )
        if launcher.local:
            if fields.get("cores", 0) > (usable := linux.capacity()[0]):
                warnings.warn(
                    f"cores={fields['cores']} is more than the {usable} usable here; units run unpinned.", stacklevel=4
                )
            if "sandbox" in fields:
                fields["sandbox"] = os.path.abspath(os.path.expanduser(fields["sandbox"]))
        if "runtime" in fields:
            fields["seconds"] = fields.pop("runtime") * 60
        fields.setdefault("idle_timeout", 300 if launcher.batch else 60)
        fields.pop("access_schema", None)
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
        description = json.dumps(given, sort_keys=True).encode()
        return PilotSpec(**fields, kernels=kernels, local=launcher.local, description=description)
