"""Which store a URL means."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from msgspec import Struct

from pilot.home import home
from pilot.model.errors import BadParameter

SECRET_VARIABLES = ("PILOT_DB_URL", "RADICAL_PILOT_DBURL", "PILOT_DB_PASSWORD")  # the last is docker-compose.yml's
_SQLITE = "sqlite:///"
_MONGO = ("mongodb://", "mongodb+srv://")
# Greedy up to the last "@", since a password that should have been escaped may hold any character.
_SECRETS = (
    re.compile(r"^(?:[^:/@]*:/+)?[^:/@]*:(?!//)(.*)@", re.DOTALL),
    re.compile(r"(?:password|token)[=:]([^&,]*)", re.IGNORECASE),
)


class Address(Struct, frozen=True):
    """A resolved store. It prints without its password."""

    url: str
    database: str | None = None
    managed: bool = False

    @classmethod
    def resolve(cls, database_url: "str | None" = None, database_name: str | None = None) -> "Address":
        url = database_url if database_url is not None else os.environ.get("PILOT_DB_URL") or None
        if url is None:
            url = f"{_SQLITE}{home() / 'pilot.db'}"
        if not isinstance(url, str):
            raise BadParameter(f"database_url must be text such as 'sqlite:///pilot.db', not a {type(url).__name__}.")
        if url.startswith(_SQLITE) and url not in (_SQLITE, _SQLITE + ":memory:"):
            return cls(f"{_SQLITE}{Path(url.removeprefix(_SQLITE)).expanduser().resolve()}")
        if managed := url == "managed":
            from . import managed as server

            url = server.start()
        if not url.startswith(_MONGO):
            raise BadParameter(
                f"database_url {str(cls(url))!r} is not understood. Use mongodb://HOST/DATABASE, mongodb+srv://..., "
                "sqlite:///relative/path, sqlite:////absolute/path or 'managed'."
            )
        named = unquote(url.partition("://")[2].rpartition("@")[2].partition("?")[0].partition("/")[2])
        database = database_name if database_name is not None else named or "pilot"
        if not isinstance(database, str) or not re.fullmatch(r'[^/\\. "$\0]{1,63}', database):
            raise BadParameter(f'database_name {database!r} must have 1 to 63 characters, and no space or /\\."$.')
        return cls(url, database, managed)

    @property
    def path(self) -> Path | None:
        """The file, if the store is SQLite."""
        return Path(self.url.removeprefix(_SQLITE)) if self.url.startswith(_SQLITE) else None

    def unless_default(self) -> str | None:
        """The URL, without its password, that leads another command here; None if that needs none."""
        if self.managed:
            return None if os.environ.get("PILOT_DB_URL") == "managed" else "managed"
        with contextlib.suppress(BadParameter):
            if os.environ.get("PILOT_DB_URL") != "managed" and self == self.resolve():
                return None
        if self.path is not None:
            return self.url
        return re.sub(r"(://(?:.*@)?[^/?]*)[^?]*", lambda url: f"{url[1]}/{quote(self.database or '')}", str(self))

    def conceal(self, text: str) -> str:
        """`text` without this URL's secrets."""
        for pattern in _SECRETS if self.path is None else ():
            for secret in filter(None, pattern.findall(self.url)):
                pieces = {secret, unquote(secret), *(piece for piece in re.split("[:/@?]", secret) if len(piece) > 2)}
                for piece in sorted(pieces, key=len, reverse=True):
                    text = text.replace(piece, "***")
        return text

    def __str__(self) -> str:
        if self.managed:
            return "managed"
        shown = self.url
        for pattern in _SECRETS if self.path is None else ():
            for match in reversed(list(pattern.finditer(shown))):
                shown = shown[: match.start(1)] + "***" + shown[match.end(1) :]
        return shown

    def __repr__(self) -> str:
        return f"Address({str(self)!r}, {self.database!r})"
