"""Where a store is."""

import re
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

SECRET_VARIABLES = ("PILOT_DB_URL", "RADICAL_PILOT_DBURL", "PILOT_DB_PASSWORD")  # the last is docker-compose.yml's
SQLITE_PREFIX = "sqlite:///"
# Greedy up to the last "@", since a password that should have been escaped may hold any character.
_SECRETS = (
    re.compile(r"^(?:[^:/@]*:/+)?[^:/@]*:(?!//)(.*)@", re.DOTALL),
    re.compile(r"(?:password|token)[=:]([^&,]*)", re.IGNORECASE),
)

VALUES = "pilot-values"  # the folder of value files in that of the managed MongoDB


class Address(Struct, frozen=True):
    """A resolved store. It prints without its password."""

    url: str
    database: str | None = None
    managed: bool = False

    @property
    def path(self) -> Path | None:
        """The file, if the store is SQLite."""
        return Path(self.url.removeprefix(SQLITE_PREFIX)) if self.url.startswith(SQLITE_PREFIX) else None

    @property
    def managed_folder(self) -> Path | None:
        """The folder of a managed store, in every process that shares it. A tunnel's address has none.

        The URL names the certificate in that folder, so the tickets of earlier versions give it too.
        """
        return self.certificate_folder if self.managed else None

    @property
    def certificate_folder(self) -> Path | None:
        """The folder of the certificate that the URL names."""
        found = re.search(r"[?&]tlsCAFile=([^&]+)", self.url)
        return Path(unquote(found[1], errors="surrogateescape")).parent if found else None

    def is_same_store(self, other: "Address") -> bool:
        """The URL of a managed store changes as its server moves."""
        return (self.managed_folder or self.url, self.database) == (other.managed_folder or other.url, other.database)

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
