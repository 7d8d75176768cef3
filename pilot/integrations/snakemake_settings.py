"""The `--pilot-*` options of Snakemake. Every run of Snakemake loads this, so it imports nothing of Pilot's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

_NOT_OF_THE_PILOT = ("session", "database_url", "max_pilots", "echo")
_WORDS: dict[str, Any] = {"nargs": "+", "parse_func": list, "unparse_func": list}


def _option(text: str, kind: type = str, **more: Any) -> Any:
    return field(default=None, metadata={"help": text, "type": kind, **more})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    """The arguments of `pilot.start`, among them every field of a pilot's description."""

    session: str | None = _option("Name of the Session, which is made or resumed. Default: a new one.")
    database_url: str | None = _option("The store. Default: $PILOT_DB_URL, or what suits the resource.", env_var=True)
    max_pilots: int | None = _option("How many pilots may run at once, while jobs wait. Default: 1.", int)
    echo: bool = field(default=False, metadata={"help": "Print here what the jobs print."})
    resource: str | None = _option("Where the pilot runs: localhost (default), slurm, allocation, ssh://HOST, a label.")
    cores: int | None = _option("The pilot's cores, over all its nodes. Threads are scaled down to fit.", int)
    memory: str | None = _option("The pilot's memory over all its nodes, such as 64G.")
    gpus: str | None = _option("A number of GPUs, or their ids with commas, such as 0,1 or 3,")
    slots_per_gpu: int | None = _option("Slots on each GPU, for jobs with the resource gpu_slots.", int)
    gpu_memory: str | None = _option("The memory of each GPU, such as 16G. Default: detected.")
    runtime: str | None = _option("The pilot's wall time, in minutes or such as 2h.")
    idle_timeout: str | None = _option("How long a pilot stays without work, in seconds or such as 10m.")
    nodes: int | None = _option("The number of nodes to ask the batch system for.", int)
    queue: str | None = _option("The batch system's queue or partition.")
    project: str | None = _option("The account that the batch system charges.")
    batch_options: str | None = _option("More flags for the batch system, as in --pilot-batch-options='--qos=long'.")
    name: str | None = _option("The pilot's name.")
    tags: Sequence[str] | None = _option("The pilot's tags.", **_WORDS)
    sandbox: str | None = _option("The folder for the units' sandboxes.")
    scratch: str | None = _option("A folder on each node's own disk.")
    cleanup: bool = field(default=False, metadata={"help": "Remove the sandboxes of Done units when the pilot ends."})
    python: str | None = _option("The interpreter that runs the pilot's agent.")
    pre_bootstrap: Sequence[str] | None = _option("Shell lines to run before the agent starts.", **_WORDS)
    access_schema: str | None = _option("How to reach the resource: local or ssh.")

    def pilot_fields(self) -> dict[str, Any]:
        """Return the fields of the pilot's description that were given."""
        given = {name: value for name, value in vars(self).items() if name not in _NOT_OF_THE_PILOT}
        if isinstance(self.gpus, str):
            given["gpus"] = int(self.gpus) if self.gpus.isdigit() else list(filter(None, self.gpus.split(",")))
        return {name: value for name, value in given.items() if value is not None and value is not False}
