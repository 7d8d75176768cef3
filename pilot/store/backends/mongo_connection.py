"""A connection to MongoDB whose readers never act on a write that a crash of the server could undo."""

from collections.abc import Callable
from typing import Any, TypeVar

from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import ConfigurationError
from pymongo.read_concern import ReadConcern

from pilot.model.errors import BadParameter
from pilot.model.phrases import Phrased, argument_at_fault
from pilot.store.address import Address
from pilot.system import forks

T = TypeVar("T")
Document = dict[str, Any]
ClientMaker = Callable[..., MongoClient[Document]]


class MongoConnection:
    """It connects at first use, and again after `close`."""

    def __init__(self, address: Address, make_client: ClientMaker) -> None:
        self._address, self._make_client = address, make_client
        self._opening = forks.ForkSafeLock()
        self._database: Database[Document] | None = None
        self._is_standalone = False
        forks.reset_in_child(self, MongoConnection._forget_client)

    def _forget_client(self) -> None:
        """Closing the parent's client would end its sessions on the server."""
        self._inherited, self._database = self._database, None

    @property
    def database(self) -> Database[Document]:
        with self._opening:
            if self._database is None:
                client = self._connect()
                try:
                    self._database = self._choose(client)
                except BaseException:
                    client.close()
                    raise
            return self._database

    def _connect(self) -> MongoClient[Document]:
        try:
            return self._make_client(
                self._address.url, serverSelectionTimeoutMS=5000, connectTimeoutMS=4000, socketTimeoutMS=15000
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

    def read_durable(self, read: Callable[[], list[T]]) -> list[T]:
        """What `read` finds, once that is on disk. A standalone server shows a write before it has flushed it."""
        database = self.database
        if not self._is_standalone:
            return read()
        while True:
            process = _server_process(database)
            if not (found := read()):
                return found
            database.meta.delete_one({"_id": "nothing"})  # even a write of nothing waits for all earlier ones
            if _server_process(database) == process:  # a restarted server may have lost what was read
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
