"""How the service and the client reach a pilot's files."""

import contextlib
import socket
from urllib.parse import urlsplit

from pilot.model.errors import StagingError
from pilot.staging.local import appears
from pilot.staging.remote import LOCAL, FileSystem

from . import Launch, joined, launcher_for


def file_system_of(launch: Launch) -> FileSystem:
    """The file system that holds a pilot's sandboxes: this host's, or one that its launcher logs in to."""
    if launch.spec.local:
        return LOCAL
    if joined.is_joined(launch.spec):
        _require_shared(launch)
        return LOCAL
    with contextlib.closing(launcher_for(launch)) as launcher:
        if (shell := launcher.shell()) is None:
            return LOCAL
        return FileSystem(urlsplit(launch.spec.resource).netloc, tuple(shell), launcher.origin().environment)


def _require_shared(launch: Launch) -> None:
    """Otherwise a copy would succeed, into a folder of the same name on the wrong host."""
    here, marker = socket.gethostname(), joined.marker(launch.spec, launch.pilot)
    if (launch.folder.parent.parent / joined.AWAY).exists():
        raise StagingError(
            f"{here} has only joined this Session, and lacks the files of the host that made it. Keep the Session's "
            "service on that host, with a script or `pilot wait`."
        )
    if not appears(marker.exists, str(marker)):
        raise StagingError(
            f"{launch.spec.resource} does not share {marker.parent} with {here}, and files reach a joined pilot only "
            "that way. Give `pilot join` a shared folder with --pilot-set sandbox=FOLDER, or use ssh://."
        )
