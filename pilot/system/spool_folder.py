"""The spool: a folder through which a pilot's agents and its service reach each other without the store.

The service makes the folder, so an agent that can write there knows that its files will be read. Supervisors import
this module, so it imports little.
"""

import os

NAME = "spool"  # within the pilot's folder
BATCH = ".batch"  # reports that the store has not taken
STOP = ".stop"  # The service asks a supervisor to stop its agent.
ENDED = ".ended"  # A supervisor's agent and all its units have ended. The file holds the agent's exit code.


def beside(ticket: str) -> str:
    """The spool of the pilot that has this ticket file."""
    return os.path.join(os.path.dirname(os.path.abspath(ticket)), NAME)


def supervisor_name(pid: int) -> str:
    """What the files of a supervisor on this host are named after."""
    return f"{os.uname().nodename}.{pid}"


def host_of(supervisor: str) -> str:
    return supervisor.rpartition(".")[0]


def write(path: str, data: bytes) -> None:
    """Make a private, synced file in one step. This raises if the folder is missing."""
    draft = f"{path}.draft"
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
