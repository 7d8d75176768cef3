"""Sets a service up: reads its ticket, makes sure that it is the only one on this host, and runs the loop."""

import errno
import gc
import logging
import os
import threading
import time
from pathlib import Path

import msgspec

from pilot.model.errors import StoreLost
from pilot.system.standby_folder import HOST_VARIABLE
from pilot.system.wakeups import Wakeup

from .control import TICKET_FILE, Ticket

_HANDOVER_TIMEOUT = 2.0  # seconds to wait for an earlier service that is about to exit


def serve(folder: str) -> None:
    """Run the service of the Session in `folder`. A released supervisor that outlives an upgrade calls this too."""
    ticket = msgspec.msgpack.decode(Path(folder, TICKET_FILE).read_bytes(), type=Ticket)
    if (wakeup := _bind(ticket.wakeup)) is None:
        return
    threading.excepthook = _exit_for_thread
    from .runtime.loop import Service  # heavy; clients would start more services until the socket is bound

    # In a pilot's job, the standby restarts the store.
    if (managed := ticket.address.managed_folder) is not None and HOST_VARIABLE not in os.environ:
        from pilot.managed_db.seeking import revive_when_lost  # loads PyMongo

        revive_when_lost(managed)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000, 20, 100)  # a large batch would otherwise set off one collection after another
    try:
        service = Service(ticket.address, ticket.session, Path(folder), wakeup, ticket.wakeup)
    except StoreLost as error:
        logging.error("Leaving: %s", error)
    else:
        service.run()


def _exit_for_thread(failure: threading.ExceptHookArgs) -> None:
    """Without one of its threads the service would leave units waiting for ever, so its supervisor must replace it."""
    try:
        logging.critical("A thread has died", exc_info=failure.exc_value)
    finally:
        os._exit(1)


def _bind(uid: str) -> Wakeup | None:
    """The service's wake-up socket, or None if another service has it. Its name serves as this host's lock.

    The service holds the socket itself, so that a paused supervisor cannot keep the next service out.
    """
    deadline = time.monotonic() + _HANDOVER_TIMEOUT
    while time.monotonic() < deadline:
        try:
            return Wakeup(uid)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.02)
    return None
