"""How a client starts a Session's service, and learns that it keeps crashing. This loads none of the runtime."""

import subprocess
import sys
from pathlib import Path

import msgspec

from pilot.launchers.environment import SubmitEnvironment
from pilot.store.address import Address
from pilot.system.state_folder import open_private_log, write_private

TICKET_FILE = "service.ticket"


class Ticket(msgspec.Struct):
    """All that a service needs to start. It is kept in a private file, since the address may hold a password."""

    address: Address
    session: str
    wakeup: str = msgspec.field(name="bell")  # a released supervisor may restart the service with its own ticket


def start(folder: Path, ticket: Ticket) -> None:
    """Start the service, detached. If one already runs on this host, the new one exits."""
    write_private(folder / TICKET_FILE, msgspec.msgpack.encode(ticket))
    spawn(folder, SubmitEnvironment.capture(ticket.address).environment | {"PILOT_DETACH": "1"}).wait()


def spawn(folder: Path, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Start a service's supervisor, in a process group of its own, with the ticket that is in `folder`."""
    with open_private_log(folder / "service.log") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "pilot.service", str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment,
            start_new_session=True,
        )


def failure(folder: Path, since: float) -> str | None:
    """Why the service does no work, if its supervisor has seen it crash repeatedly since that time."""
    try:
        if (folder / "service.failing").stat().st_mtime < since:
            return None
        with open(log := folder / "service.log", "rb") as file:
            file.seek(max(0, log.stat().st_size - 4096))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    error = next((line for line in reversed(lines) if not line.endswith("restarting it")), "")
    return f"the Session's service keeps crashing ({error[:200]}). Nothing is lost; see {log}"
