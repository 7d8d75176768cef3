"""A live view of a pilot, which stays readable after its Session ends."""

import json
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from pilot.client.connection import stalls
from pilot.client.describe import lazy
from pilot.client.describe.hints import Directives
from pilot.client.views.notebook import pilot_html
from pilot.client.views.pilots import capacity, live_log, resource_label, time_left
from pilot.model import messages
from pilot.model.records import Pilot
from pilot.model.states import FINAL

from . import staging
from .base_handle import Handle
from .details import Logentry, moment


class ComputePilot(Handle[Pilot]):
    """A live view of one pilot: the cores, memory and GPUs that were acquired once, to run units in.

    `PilotManager.submit_pilots` returns these. One stays readable after its Session has ended.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        record = self._record
        cores = capacity(record).cores or record.spec.cores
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
        """The `name` of its description, if it has one."""
        return self._record.spec.name

    @property
    def description(self) -> "lazy.ComputePilotDescription":
        """A new copy of the description that it was submitted with."""
        return lazy.ComputePilotDescription.restored(json.loads(self._record.spec.description))

    @property
    def resource(self) -> str:
        """The `resource` of its description, such as "localhost", a URL or the label of a resource config."""
        return resource_label(self._record)

    @property
    def resource_detail(self) -> dict[str, Any]:
        """What the pilot turned out to have. Its `nodes` are empty until its agents have reported.

        The other keys are `cores`, `cores_per_node`, `memory` (bytes), `gpus`, `slots_per_gpu`, `job`, `time_left`
        (seconds), and `cores_requested`, which is known from the start, and None if nothing set it.
        """
        record = self._record
        nodes = [
            {name: getattr(node, name) for name in ("host", "pid", "cores", "memory", "python")}
            | {"gpus": list(node.gpus), "gpu_memory": list(node.gpu_memory)}
            for node in record.nodes
        ]
        total = capacity(record)
        return {
            "nodes": nodes,
            "cores": total.cores,
            "cores_per_node": max((node.cores for node in record.nodes), default=None),
            "memory": total.memory,
            "gpus": total.gpus,
            "slots_per_gpu": record.spec.slots_per_gpu,
            "job": record.job,
            "time_left": time_left(record),
            "cores_requested": record.spec.cores,
        }

    @property
    def reason(self) -> str | None:
        """Why it waits or has ended, in words. None if there is nothing to explain."""
        return self._record.reason

    @property
    def start_time(self) -> datetime | None:
        """When it became Active, in UTC. None until then."""
        return moment(self._record.active_at)

    @property
    def sandbox(self) -> str | None:
        """The folder, on the pilot's host, that holds its units' sandboxes."""
        return self._record.root

    @property
    def stderr(self) -> str:
        """The end of what its agents and set-up lines printed."""
        record = self._record
        return record.log if record.state in FINAL else live_log(staging.launch_of(self._connection, record))

    @property
    def stdout(self) -> str:
        """The same as `stderr`: a pilot has one log."""
        return self.stderr

    @property
    def log(self) -> list[Logentry]:
        """The lines of `stderr`, followed by its `reason`. Their `timestamp` is its `stop_time`, or else now."""
        lines = self.stderr.splitlines() + ([self.reason] if self.reason else [])
        return [Logentry(line, self.stop_time) for line in lines]

    @property
    def logfile(self) -> str:
        """The same as `stderr`: the text of the log, and not its path."""
        return self.stderr

    @property
    def pilot_manager(self) -> Any:
        """The PilotManager that started it, or None if there is none. Raises IncorrectState once disconnected."""
        self._connection.require_open()
        session, uid = self._connection.session(), self._record.manager
        return session.get_pilot_managers(uid) if session and uid in session.list_pilot_managers() else None

    def cancel(self) -> None:
        """Ask it to stop, and do not wait. Its units go back to their manager."""
        self._connection.request(messages.CancelPilots([self.uid]))

    def stage_in(self, directives: Directives) -> None:
        """Put files on the pilot's host, for units to link or copy from `staging:///`.

        This waits for the pilot's folder, and returns once the files are there. Relative targets lie in `staging:///`.
        Raises DoesNotExist for a missing source, IncorrectState if the pilot has ended, or StagingError.
        """
        staging.stage_in(self, directives)

    def as_dict(self) -> dict[str, Any]:
        """Return its uid, name, state, reason, times, sandbox, `resource` and `resource_detail` as a dict."""
        return self._summary("resource", "resource_detail")

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        since = time.monotonic()
        return lambda pilots: stalls.stalled_pilots(self._connection, pilots, since)
