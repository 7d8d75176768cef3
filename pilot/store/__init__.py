"""The inbox, the journal, records and blobs, written once over two small back ends."""

from pilot.model.errors import DatabaseError
from pilot.model.records import FORMAT_VERSION

from .address import Address
from .backends.base import Backend


def connect(address: Address, create: bool = True) -> Backend:
    """Open a store. One that does not exist is set up, or without `create` raises StoreLost.

    Only the driver that the store needs is imported.
    """
    backend: Backend
    if address.path is not None:
        from .backends.sqlite import SqliteBackend

        backend = SqliteBackend(address.path, create)
    else:
        from .backends.mongo import MongoBackend

        backend = MongoBackend(address, create=create)
    try:
        if (version := backend.format_version()) > FORMAT_VERSION:
            raise DatabaseError(
                f"The store {address} has format version {version}, and this Pilot reads up to {FORMAT_VERSION}. "
                "Upgrade Pilot."
            )
    except BaseException:
        backend.close()
        raise
    return backend
