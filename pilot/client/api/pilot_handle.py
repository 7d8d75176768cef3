"""A live view of a pilot, which stays readable after its Session ends."""

import json
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pilot.client.connection import stalls
from pilot.client.views.notebook import pilot_html
from pilot.launchers import Launch, launcher_for
from pilot.model import messages
from pilot.model.records import Pilot
from pilot.model.states import FINAL

from .base_handle import Handle
from .details import moment

if TYPE_CHECKING:
    from pilot.client.describe.descriptions import ComputePilotDescription


class ComputePilot(Handle[Pilot]):
    __slots__ = ()

    def __repr__(self) -> str:
        record = self._record
        cores = sum(node.cores for node in record.nodes) or record.spec.cores
        facts = [
            record.uid,
            self.name and repr(self.name),
            record.state,
            record.spec.resource,
            cores and f"{cores} cores",
        ]
        return f"<ComputePilot {' '.join(str(fact) for fact in facts if fact)}>"

    def _repr_html_(self) -> str:
        return pilot_html(self._record)

    @property
    def name(self) -> str | None:
        return self._record.spec.name

    @property
    def description(self) -> "ComputePilotDescription":
        from pilot.client.describe.descriptions import ComputePilotDescription

        return ComputePilotDescription.restored(json.loads(self._record.spec.description))

    @property
    def resource(self) -> str:
        return self.description.resource

    @property
    def resource_detail(self) -> dict[str, Any]:
        """What the pilot turned out to have. Its `nodes` are empty until its agents have reported."""
        record = self._record
        nodes = [
            {name: getattr(node, name) for name in ("host", "pid", "cores", "memory", "python")}
            | {"gpus": list(node.gpus), "gpu_memory": list(node.gpu_memory)}
            for node in record.nodes
        ]
        running = record.ends_at is not None and record.state not in FINAL
        return {
            "nodes": nodes,
            "cores": sum(node.cores for node in record.nodes),
            "cores_per_node": max((node.cores for node in record.nodes), default=None),
            "memory": sum(node.memory for node in record.nodes),
            "gpus": sum(len(node.gpus) for node in record.nodes),
            "slots_per_gpu": record.spec.slots_per_gpu,
            "job": record.job,
            "time_left": max(0.0, (record.ends_at or 0) - time.time()) if running else None,
        }

    @property
    def reason(self) -> str | None:
        return self._record.reason

    @property
    def start_time(self) -> datetime | None:
        return moment(self._record.active_at)

    @property
    def sandbox(self) -> str | None:
        """The folder, on the pilot's host, that holds its units' sandboxes."""
        return self._record.root

    @property
    def stderr(self) -> str:
        """The end of what its agents and set-up lines printed."""
        return self._record.log if self.state in FINAL else launcher_for(self._launch()).log()

    @property
    def stdout(self) -> str:
        """The same as `stderr`: a pilot has one log."""
        return self.stderr

    @property
    def log(self) -> list[str]:
        return self.stderr.splitlines() + ([self.reason] if self.reason else [])

    def cancel(self) -> None:
        """Have it stop. Its units go back to their manager."""
        self._connection.request(messages.CancelPilots([self.uid]))

    def stage_in(self, directives: Any) -> None:
        """Put files on the pilot's side, for units to link or copy from `staging:///`."""
        from .staging import stage_in

        stage_in(self, directives)

    def as_dict(self) -> dict[str, Any]:
        return self._summary("resource", "resource_detail")

    def _launch(self) -> Launch:
        connection = self._connection
        folder = connection.folder / "pilots" / self.uid
        return Launch(connection.store.uid, self.uid, self._record.spec, connection.address, folder)

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        since = time.monotonic()
        return lambda pilots: stalls.stalled_pilots(self._connection, pilots, since)
