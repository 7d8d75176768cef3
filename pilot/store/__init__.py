"""The inbox, the journal, records and blobs, written once over two small back ends."""

from pilot.model.errors import DatabaseError
from pilot.model.records import FORMAT_VERSION

from .address import Address
from .backends.base import Backend


def connect(address: Address) -> Backend:
    """Open a store, setting it up if it is new. Only the driver that it needs is imported."""
    backend: Backend
    if address.path is not None:
        from .backends.sqlite import SqliteBackend

        backend = SqliteBackend(address.path)
    else:
        from .backends.mongo import MongoBackend

        backend = MongoBackend(address)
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
