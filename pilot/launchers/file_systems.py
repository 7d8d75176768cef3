"""How the service and the client reach a pilot's files."""

import contextlib
from urllib.parse import urlsplit

from pilot.staging.remote import LOCAL, FileSystem

from . import Launch, launcher_for


def file_system_of(launch: Launch) -> FileSystem:
    """The file system that holds a pilot's sandboxes: this host's, or one that its launcher logs in to."""
    if launch.spec.local:
        return LOCAL
    with contextlib.closing(launcher_for(launch)) as launcher:
        if (shell := launcher.shell()) is None:
            return LOCAL
        return FileSystem(urlsplit(launch.spec.resource).netloc, tuple(shell), launcher.origin().environment)
