"""Sets an agent up: looks at the machine, reaches the store, and runs the loop."""

import gc
import logging
import os
import select
import signal
import tempfile
import time
from pathlib import Path

import msgspec

from pilot.launchers.base import AgentTicket
from pilot.model.errors import DatabaseError, PilotException, StoreLost
from pilot.store import connect
from pilot.store.session_store import SessionStore
from pilot.system import linux
from pilot.system.heartbeat import LEASE

from . import temporary
from .node.allocation import find_allocation
from .node.machine import survey
from .runner import Runner
from .scratch import ScratchDisk

log = logging.getLogger(__name__)
_MOVING_STORE_TIMEOUT = 240.0  # A standby may have to wait for a lease to lapse, and for the server to recover.


def run(ticket_path: str, supervisor_gone: int) -> int:
    began, ticket_path = linux.steady_time(), os.path.abspath(ticket_path)
    for number in linux.STOP_SIGNALS:  # These signals end the process until the loop handles them.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # All threads inherit this, as the reactor needs.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000, 20, 100)
    ticket = msgspec.msgpack.decode(Path(ticket_path).read_bytes(), type=AgentTicket)
    linux.adopt_orphans()
    if ticket.affinity:
        linux.pin(ticket.affinity)
    try:
        _check_root(ticket.root)
        if ticket.spec.scratch is not None:
            temporary.remove_tree(ScratchDisk(ticket.spec.scratch).folder())
        allocation = find_allocation(ticket.spec, began)
        machine = survey(ticket.spec, allocation)
        store = _reach_store(ticket)
    except PilotException as error:
        log.error("The pilot cannot start: %s", error)
        return 1
    os.chdir("/")
    code = Runner(ticket, ticket_path, allocation, machine, store).run(supervisor_gone)
    store.files.trim_cache(0)
    if select.select([supervisor_gone], [], [], 0)[0]:
        temporary.remove_all()
    return code


def _check_root(root: str) -> None:
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise PilotException(
            f"its sandbox folder {root} is not writable ({error}). Set `sandbox` to another."
        ) from None


def _reach_store(ticket: AgentTicket) -> SessionStore:
    deadline = time.monotonic() + (LEASE if ticket.address.managed_folder is None else _MOVING_STORE_TIMEOUT)
    while True:
        try:
            return SessionStore(connect(ticket.address, create=False), ticket.session, ticket.root)
        except StoreLost:
            raise
        except DatabaseError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
