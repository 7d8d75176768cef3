"""How a client starts a Session's service, and how that process finds its Session."""

import errno
import gc
import logging
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from pilot.launchers.environment import SubmitEnvironment
from pilot.store.address import Address
from pilot.system.state_folder import open_private_log, write_private
from pilot.system.wakeups import Wakeup

_HANDOVER = 2.0  # for a service that is just leaving


class Ticket(msgspec.Struct):
    """Kept in a private file, since the address may hold a password."""

    address: Address
    session: str
    wakeup: str = msgspec.field(name="bell")  # a released supervisor may restart the service with its own ticket


def start(folder: Path, ticket: Ticket) -> None:
    """Start the service, detached. If one is running on this host, the new one leaves again."""
    write_private(folder / "service.ticket", msgspec.msgpack.encode(ticket))
    with open_private_log(folder / "service.log") as log:
        subprocess.run(
            [sys.executable, "-P", "-m", "pilot.service", str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=SubmitEnvironment.capture(ticket.address).environment | {"PILOT_DETACH": "1"},
            start_new_session=True,
            check=False,
        )


def failure(folder: Path, since: float) -> str | None:
    """Why the service does no work, if its parent has seen it crash again and again since that time."""
    try:
        if (folder / "service.failing").stat().st_mtime < since:
            return None
        with open(log := folder / "service.log", "rb") as file:
            file.seek(max(0, log.stat().st_size - 4096))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    said = next((line for line in reversed(lines) if not line.endswith("restarting it")), "")
    return f"the Session's service keeps crashing ({said[:200]}). Nothing is lost; see {log}"


def serve(folder: str) -> None:
    ticket = msgspec.msgpack.decode(Path(folder, "service.ticket").read_bytes(), type=Ticket)
    if (wakeup := _claim(ticket.wakeup)) is None:
        return
    from .runtime.loop import Service

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    gc.set_threshold(50_000, 20, 100)  # a large batch would otherwise set off collection after collection
    Service(ticket.address, ticket.session, Path(folder), wakeup).run()


def _claim(uid: str) -> Wakeup | None:
    """The bell is the lock too. The service holds it itself, so a paused parent cannot keep a successor out."""
    deadline = time.monotonic() + _HANDOVER
    while time.monotonic() < deadline:
        try:
            return Wakeup(uid)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.02)
    return None
