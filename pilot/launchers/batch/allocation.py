"""A pilot on the nodes of the batch job that the script runs in."""

from collections.abc import Mapping

from pilot.launchers.environment import SubmitEnvironment
from pilot.launchers.local import LocalLauncher
from pilot.launchers.ssh import routes
from pilot.model.errors import PilotException

from . import scripts
from .lsf import Lsf
from .pbs import Pbs
from .sge import GridEngine
from .slurm import Slurm
from .system import BatchSystem

SYSTEMS = (Slurm(), Pbs(), Lsf(), GridEngine())  # Slurm comes first, since its wrappers set the others' variables.


def system_of(environment: Mapping[str, str]) -> BatchSystem | None:
    """The system in whose job a process with this environment runs."""
    return next((system for system in SYSTEMS if system.current_job(environment)), None)


class AllocationLauncher(LocalLauncher):
    """A local pilot whose process starts the agents on the job's nodes."""

    local = False
    batch = True

    def launch(self) -> str:
        self._system()
        self.request = self.request._replace(address=routes.for_nodes(self.request.address))
        return super().launch()

    def origin(self) -> SubmitEnvironment:
        return super().origin()._replace(affinity=[])  # The script's CPU affinity does not apply to other nodes.

    def bootstrap(self, ticket: str, prologue: str = "", prefix: str = "", python: str | None = None) -> str:
        system = self._system()
        prologue = scripts.for_older_pilot(system, ticket) if self.request.spec.python else ""
        return super().bootstrap(ticket, prologue, scripts.head_command(system))

    def _system(self) -> BatchSystem:
        if (system := system_of(self.origin().environment)) is None:
            raise PilotException(
                "resource='allocation' needs a script that runs inside a Slurm job, or one of PBS, LSF or Grid Engine. "
                "Use resource='slurm', 'pbs', 'lsf' or 'sge' to have one submitted."
            )
        return system
