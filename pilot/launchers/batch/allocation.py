"""A pilot on the nodes of the Slurm job that the script runs in."""

from pilot.launchers.base import JobStatus
from pilot.launchers.environment import SubmitEnvironment
from pilot.launchers.local import LocalLauncher
from pilot.launchers.ssh import routes
from pilot.model.errors import PilotException

from .slurm import AGENT_STEP, PROLOGUE


class AllocationLauncher(LocalLauncher):
    """A local pilot whose process is the `srun` that holds the agents."""

    local = False
    batch = True

    def launch(self) -> str:
        if "SLURM_JOB_ID" not in self.origin().environment:
            raise PilotException(
                "resource='allocation' needs a script that runs inside a Slurm job (sbatch or salloc). "
                "Use resource='slurm' to have one submitted."
            )
        self.request = self.request._replace(address=routes.for_nodes(self.request.address))
        return super().launch()

    def status(self, job: str) -> JobStatus:
        status = super().status(job)
        return status._replace(crashed=status.reason is not None)  # srun exits with its agents' worst code

    def origin(self) -> SubmitEnvironment:
        return super().origin()._replace(affinity=[])  # the script's CPU affinity does not apply to other nodes

    def bootstrap(self, ticket: str, prologue: str = "", prefix: str = "", python: str | None = None) -> str:
        return super().bootstrap(ticket, PROLOGUE, AGENT_STEP)
