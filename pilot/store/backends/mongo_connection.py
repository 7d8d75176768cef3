"""A connection to MongoDB whose readers never act on a write that a crash of the server could undo."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ServerSelectionTimeoutError
from pymongo.read_concern import ReadConcern

from pilot.model.errors import BadParameter
from pilot.model.phrases import Phrased, argument_at_fault
from pilot.store.address import Address
from pilot.store.lease import LeaseFiles, revivers, where, with_server
from pilot.system import forks

T = TypeVar("T")
Document = dict[str, Any]
ClientMaker = Callable[..., MongoClient[Document]]
_FOLLOW_TIMEOUT = 5.0
# A server tells the driver of a change at once, and a failed call has it look again. By default, each process would
# also ask twice in ten seconds.
_MONITOR_MS = 120_000


class MongoConnection:
    """It connects at first use, and again after `close`. It follows a managed server from host to host."""

    def __init__(self, address: Address, make_client: ClientMaker) -> None:
        self._address, self._make_client = address, make_client
        self._opening = forks.ForkSafeLock()
        self._database: Database[Document] | None = None
        self._is_standalone = False
        self._url, self._in_doubt = address.url, True
        self._leases = None if (folder := address.managed_folder) is None else LeaseFiles(folder)
        forks.reset_in_child(self, MongoConnection._forget_client)

    def _forget_client(self) -> None:
        """Closing the parent's client would end its sessions on the server."""
        self._inherited, self._database = self._database, None

    @property
    def database(self) -> Database[Document]:
        if self._in_doubt and self._leases is not None:
            self._follow(self._leases)
        with self._opening:
            if self._database is None:
                client = self._connect()
                try:
                    self._database = self._choose(client)
                except BaseException:
                    client.close()
                    raise
            return self._database

    def note_failure(self) -> bool:
        """Have the next call look where the server is. Return whether it is a managed one, which may have moved."""
        self._in_doubt = True
        return self._leases is not None

    def _follow(self, leases: LeaseFiles) -> None:
        """Wait until the managed server answers, and turn to the place where it does."""
        deadline = time.monotonic() + _FOLLOW_TIMEOUT
        while (found := leases.read()) is not None:
            lease, holder = found
            if not lease.phase.is_held and os.path.lexists(leases.folder / "host"):
                break  # The first release runs the server, with no lease.
            if (
                lease.phase.admits(holder.host == socket.gethostname())
                and (route := leases.route_to(holder)) is not None
            ):
                self._turn_to(with_server(self._address.url, route, holder.port))
                break
            revivers.get(leases.folder, lambda: None)()
            if time.monotonic() > deadline:
                raise ServerSelectionTimeoutError(
                    f"its server on {where(holder)} does not answer"
                    if lease.phase.is_held
                    else "no host runs its server now; `pilot db start` starts it"
                )
            time.sleep(0.2)
        self._in_doubt = False

    def _turn_to(self, url: str) -> None:
        with self._opening:
            if url != self._url:
                self._url, old, self._database = url, self._database, None
                if old is not None:  # Closing it waits for its server, which is gone.
                    with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
                        threading.Thread(target=old.client.close, daemon=True).start()

    def _connect(self) -> MongoClient[Document]:
        try:
            return self._make_client(
                self._url,
                serverSelectionTimeoutMS=5000,
                connectTimeoutMS=4000,
                socketTimeoutMS=15000,
                heartbeatFrequencyMS=_MONITOR_MS,
            )
        except (ConfigurationError, ValueError, OSError) as error:
            found = self._address.conceal(str(error))
            raise BadParameter(
                Phrased(argument_at_fault("database_url"), f"{self._address} cannot be used: {found}")
            ) from None

    def _choose(self, client: MongoClient[Document]) -> Database[Document]:
        hello = client.admin.command("hello")
        self._is_standalone = "setName" not in hello and hello.get("msg") != "isdbgrid"
        # Asked for a majority, a server leaves the wait for its disk to replication. A standalone one then
        # answers before the flush, whatever `j` says.
        return client.get_database(
            self._address.database,
            write_concern=WriteConcern(w=1 if self._is_standalone else "majority", j=True, wtimeout=10000),
            read_concern=ReadConcern("majority"),
            read_preference=ReadPreference.PRIMARY,
        )

    def await_durable(self) -> None:
        """Wait until all earlier writes meet the write concern. Even a write of nothing does that."""
        self.database.meta.delete_one({"_id": "nothing"})

    def read_durable(self, read: Callable[[], list[T]], is_flushed: Callable[[T], bool] = lambda _: False) -> list[T]:
        """What `read` finds, once that is on disk. A standalone server shows a write before it has flushed it.

        There is no wait if the last item `is_flushed` by what was known before the read.
        """
        database = self.database
        if not self._is_standalone:
            return read()
        while True:
            process = _server_process(database)
            if not (found := read()) or is_flushed(found[-1]):
                return found
            self.await_durable()
            if database is not self.database:  # The server has moved.
                database = self.database
            elif _server_process(database) == process:  # a restarted server may have lost what was read
                return found

    def close(self) -> None:
        with self._opening:
            if self._database is not None:
                self._database.client.close()
                self._database = None


def _server_process(database: Database[Document]) -> list[object]:
    """The id of the server's process, as the driver last heard it. This costs no request."""
    servers = database.client.topology_description.known_servers
    return [(server.topology_version or {}).get("processId") for server in servers]
