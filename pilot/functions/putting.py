"""Stores a value once, for many calls."""

from typing import TypeVar

from pilot.client.api.session import Session, session_named, state_of
from pilot.client.connection.connection import Connection
from pilot.client.submit.stored_value import StoredValue, store_value

from .context import default_target

T = TypeVar("T")


def put(value: T, /, session: Session | None = None) -> StoredValue[T]:
    """Store a copy of `value`, and return a handle that any number of calls can take as an argument.

    It is on disk when this returns. It goes to `session`, by default the one that tasks go to.
    """
    connection = default_target()[0] if session is None else state_of(session).connection
    connection.require_open()
    return store_value(value, connection, connection_named)


def connection_named(session: str) -> Connection:
    """Stored pickles name this function."""
    return state_of(session_named(session)).connection
