"""The address by which agents on other hosts reach the store."""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from pilot.store.address import Address

_MONGO_PORT = 27017


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def server_of(address: Address) -> Endpoint | None:
    """The one server that the URL names. None if it names several, which one tunnel cannot reach."""
    url = urlsplit(address.url)
    if url.scheme != "mongodb" or "," in url.netloc.rpartition("@")[2] or not url.hostname:
        return None
    return Endpoint(url.hostname, url.port or _MONGO_PORT)


def has_password(address: Address) -> bool:
    return bool(urlsplit(address.url).password)


def is_open_to_all(address: Address) -> bool:
    """Whether the URL has neither a password nor another proof of who its user is."""
    query = urlsplit(address.url).query.lower()
    return not (has_password(address) or "authmechanism=" in query or "tlscertificatekeyfile=" in query)


def rerouted(address: Address, entrance: Endpoint, **options: str) -> Address:
    """The address of the same server through `entrance`, with these URL options in place of its own."""
    url = urlsplit(address.url)
    user, at, _ = url.netloc.rpartition("@")
    options["directConnection"] = "true"  # or the driver would go on to the name that the server has for itself
    replaced = {name.lower() for name in options}
    query = [each for each in url.query.split("&") if each and each.partition("=")[0].lower() not in replaced]
    query += [f"{name}={value}" for name, value in options.items()]
    return Address(f"mongodb://{user}{at}{entrance}{url.path or '/'}?{'&'.join(query)}", address.database)


def for_nodes(address: Address) -> Address:
    """The address for hosts that share this one's files and network. A managed server is exposed for them."""
    if not address.managed:
        return address
    from pilot.managed_db import control  # loads PyMongo

    access = control.remote_access(folder=address.managed_folder)
    url = rerouted(address, Endpoint(access.host, access.port), tlsAllowInvalidHostnames="true").url
    return Address(url, address.database, managed=True)
