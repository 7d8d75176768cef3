"""Which store a URL means."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from pilot.model.errors import BadParameter
from pilot.model.phrases import Phrased, argument_at_fault
from pilot.store.address import SQLITE_PREFIX, Address
from pilot.system.exposure import warn_if_exposed
from pilot.system.state_folder import home

_MONGO = ("mongodb://", "mongodb+srv://")


def resolve_address(database_url: str | None = None, database_name: str | None = None) -> Address:
    """The store that a URL means. `"managed"` starts the managed MongoDB if it is not running."""
    url = database_url if database_url is not None else os.environ.get("PILOT_DB_URL") or None
    if url is None:
        url = f"{SQLITE_PREFIX}{home() / 'pilot.db'}"
    if not isinstance(url, str):
        raise BadParameter(f"database_url must be text such as 'sqlite:///pilot.db', not a {type(url).__name__}.")
    if url.startswith(SQLITE_PREFIX) and url not in (SQLITE_PREFIX, SQLITE_PREFIX + ":memory:"):
        path = Path(url.removeprefix(SQLITE_PREFIX)).expanduser().resolve()
        warn_if_exposed(path.parent, "The store's folder")
        warn_if_exposed(path, "The store")
        return Address(f"{SQLITE_PREFIX}{path}")
    if managed := url == "managed":
        from pilot.managed_db import control  # It loads PyMongo, which SQLite users never need.

        url = control.start()
    if not url.startswith(_MONGO):
        problem = (
            f"{str(Address(url))!r} is not understood. Use mongodb://HOST/DATABASE, mongodb+srv://..., "
            "sqlite:///relative/path, sqlite:////absolute/path or 'managed'."
        )
        raise BadParameter(Phrased(argument_at_fault("database_url"), problem))
    named = unquote(url.partition("://")[2].rpartition("@")[2].partition("?")[0].partition("/")[2])
    database = database_name if database_name is not None else named or "pilot"
    if not isinstance(database, str) or not re.fullmatch(r'[^/\\. "$\0]{1,63}', database):
        problem = f'{database!r} must have 1 to 63 characters, and no space or /\\."$.'
        raise BadParameter(Phrased(argument_at_fault("database_name"), problem))
    address = Address(url, database, managed)
    if (folder := address.managed_folder) is not None:
        from pilot.managed_db.seeking import revive_when_lost

        revive_when_lost(folder)
    return address


def url_unless_default(address: Address) -> str | None:
    """Return the URL, without its password, that another command needs to find this store. None for the default."""
    if address.managed:
        return None if os.environ.get("PILOT_DB_URL") == "managed" else "managed"
    with contextlib.suppress(BadParameter):
        if os.environ.get("PILOT_DB_URL") != "managed" and address == resolve_address():
            return None
    if address.path is not None:
        return address.url
    return re.sub(r"(://(?:.*@)?[^/?]*)[^?]*", lambda url: f"{url[1]}/{quote(address.database or '')}", str(address))
