"""How a pilot is started, asked about and stopped. Launchers are plug-ins, in the group `pilot.launchers`."""

from pilot.system import plugins

from . import joined
from .base import JobState, JobStatus, Launch, Launcher, TryLater

__all__ = ["JobState", "JobStatus", "Launch", "Launcher", "TryLater", "launcher_class", "launcher_for"]


def launcher_class(resource: str) -> type[Launcher]:
    """The launcher for a resource such as "localhost" or "ssh://host"."""
    if resource.startswith(f"{joined.SCHEME}://"):  # It is no plug-in, since users cannot submit such a pilot.
        return joined.JoinedLauncher
    found: type[Launcher] = plugins.load("launcher", resource.partition("://")[0])
    return found


def launcher_for(launch: Launch) -> Launcher:
    return launcher_class(launch.spec.resource)(launch)
