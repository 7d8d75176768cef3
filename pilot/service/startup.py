"""How a client starts a Session's service, and how that process finds its Session."""

import gc
import logging
import subprocess
import sys
from pathlib import Path

import msgspec

from pilot.home import open_private_log, write_private
from pilot.launchers.environment import Origin
from pilot.store.address import Address


class Ticket(msgspec.Struct):
    """Kept in a private file, since the address may hold a password."""

    address: Address
    session: str
    bell: str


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
            env=Origin.here().environment | {"PILOT_DETACH": "1"},
            start_new_session=True,
            check=False,
        )


def serve(folder: str) -> None:
    from .loop import Service

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    gc.set_threshold(50_000, 20, 100)  # a large batch would otherwise set off collection after collection
    ticket = msgspec.msgpack.decode(Path(folder, "service.ticket").read_bytes(), type=Ticket)
    Service(ticket.address, ticket.session, Path(folder), ticket.bell).run()
