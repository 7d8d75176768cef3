"""The files that say where the managed MongoDB runs. `pilot.model.holding` has the rules for changing them."""

import contextlib
import os
import re
import shutil
import socket
import ssl
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from pilot.model.holding import Holder, Lease, Phase, Wish
from pilot.system.state_folder import private_folder, write_private

LOOPBACK = "127.0.0.1"
NOBODY = Holder("nobody", "")
_LEASE_NAME = re.compile(rf"lease\.(\w+)\.(\d+)\.({'|'.join(Phase)})")
_CONNECT_TIMEOUT = 1.5
_OFFER_AGE = 10.0

revivers: dict[Path, Callable[[], object]] = {}
"""By folder: what this process does, again and again, while it cannot reach that store. Agents have none."""


class LeaseFiles:
    """`holder/` in the store's folder has the lease, a description of its holder, and others' wishes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = folder / "holder"

    def create(self) -> None:
        """Make the first lease. A folder cannot be renamed onto one that has files, so only one process succeeds."""
        if not self._names():
            draft = Path(tempfile.mkdtemp(dir=private_folder(self.folder), prefix=".draft-"))
            (draft / _name(Lease(NOBODY.uid, 0, Phase.STOPPED))).touch(0o600)
            try:
                draft.rename(self._files)
            except OSError:
                shutil.rmtree(draft)

    def read(self) -> tuple[Lease, Holder] | None:
        """The lease and its holder. None if there is no lease yet."""
        for _ in range(3):  # A listing may miss a file that is being renamed.
            found = [_parse(match) for match in map(_LEASE_NAME.fullmatch, self._names()) if match]
            if (lease := max(found, key=lambda each: each.renewals, default=None)) is None:
                continue
            with contextlib.suppress(OSError, msgspec.DecodeError):
                return lease, msgspec.json.decode((self._files / lease.holder).read_bytes(), type=Holder)
            if not lease.phase.is_held:
                return lease, NOBODY
        return None

    def is_stale_offer(self, lease: Lease) -> bool:
        """Whether jobs have had time to take this lease. A wrong clock only changes who gets it."""
        with contextlib.suppress(OSError):
            path = self._files / _name(lease)
            return lease.phase is Phase.OFFERED and time.time() - path.stat().st_ctime > _OFFER_AGE
        return False

    def rename(self, old: Lease, new: Lease) -> bool:
        try:
            os.rename(self._files / _name(old), self._files / _name(new))
        except FileNotFoundError:
            return (self._files / _name(new)).exists()  # NFS may repeat a rename whose reply was lost.
        return True

    def describe(self, holder: Holder) -> None:
        write_private(self._files / holder.uid, msgspec.json.encode(holder))

    def ask(self, holder: str, wish: Wish) -> None:
        (self._files / f"{holder}.{wish}").touch(0o600)

    def wishes(self, holder: str) -> list[Wish]:
        names = self._names()
        return [wish for wish in Wish if f"{holder}.{wish}" in names]

    def forget(self, holder: str) -> None:
        """Remove the files of a process that does not hold the lease."""
        for name in self._names():
            if name.partition(".")[0] == holder:
                (self._files / name).unlink(missing_ok=True)

    def route_to(self, holder: Holder, handshake_timeout: float = 5.0) -> str | None:
        """The first of the holder's addresses at which its server answers from here.

        An address may mean another machine on this host's networks, so the server must show its certificate.
        """
        with contextlib.suppress(OSError):
            context = ssl.create_default_context(cafile=self.folder / "ca.pem")
            context.check_hostname = False
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            for address in (LOOPBACK,) if holder.host == socket.gethostname() else holder.addresses:
                with (
                    contextlib.suppress(OSError, UnicodeError),
                    socket.create_connection((address, holder.port), _CONNECT_TIMEOUT) as plain,
                ):
                    plain.settimeout(handshake_timeout)
                    context.wrap_socket(plain).close()
                    return address
        return None

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._files)
        except FileNotFoundError:
            return []


def where(holder: Holder) -> str:
    """The holder's place, for a message."""
    return f"the host {holder.host!r}" + (f", in the job {holder.job}" if holder.job else "")


def with_server(url: str, host: str, port: int) -> str:
    """A managed store's URL, for its server at another place."""
    url = re.sub(r"@[^@/]*/", f"@[{host}]:{port}/" if ":" in host else f"@{host}:{port}/", url, count=1)
    # The authority signed one certificate, so there is nothing for a check of the name to add.
    any_name = "&tlsAllowInvalidHostnames=true"
    return url.replace(any_name, "") + ("" if host == LOOPBACK else any_name)


def _name(lease: Lease) -> str:
    return f"lease.{lease.holder}.{lease.renewals}.{lease.phase}"


def _parse(match: re.Match[str]) -> Lease:
    return Lease(match[1], int(match[2]), Phase(match[3]))
