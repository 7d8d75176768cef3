"""Wakes a process on this host when there is something for it in the store. A hint only: polling suffices."""

import contextlib
import hashlib
import math
import os
import select
import socket
import struct

from .linux import socket_name

_NUMBER, _CREDENTIALS = struct.Struct("<Q"), struct.Struct("iII")  # The second has a process, a user and a group.


class Wakeup:
    """One listener's socket, named after its uid. It can also wake any other listener."""

    def __init__(self, uid: str | None = None) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._uid = uid
        self.number = 0  # the highest that has come with a wake-up from this process's own user
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        if uid is not None:
            try:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                self._socket.bind(socket_name(uid))
            except OSError:
                self._socket.close()
                raise

    def wake(self, uid: str | None = None, number: int = 0) -> bool:
        """Wake a listener (this one by default), and say whether it exists on this host."""
        name = socket_name(uid or self._uid or "")
        try:
            self._socket.sendto(_NUMBER.pack(number) if number else b"!", name)
        except BlockingIOError:
            # Either the listener's queue is full, or a paused listener's unread wake-ups fill this socket's buffer.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as fresh:
                if fresh.connect_ex(name):
                    return False
                with contextlib.suppress(OSError):
                    fresh.send(b"!")
        except OSError:
            return False
        return True

    def wait(self, seconds: float) -> bool:
        """Whether a wake-up came within that time."""
        if not self._poll.poll(math.ceil(1000 * max(0.0, seconds))):
            return False
        with contextlib.suppress(OSError):
            while True:
                data, senders, _, _ = self._socket.recvmsg(_NUMBER.size, socket.CMSG_SPACE(_CREDENTIALS.size))
                if len(data) == _NUMBER.size and senders and _CREDENTIALS.unpack(senders[0][2])[1] == os.getuid():
                    self.number = max(self.number, *_NUMBER.unpack(data))
        return True

    def close(self) -> None:
        self._socket.close()


def is_listening(uid: str) -> bool:
    """Whether a process on this host listens on that uid. It is not woken."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(socket_name(uid)) == 0


def service_wakeup(session: str, created: float) -> str:
    """The uid that a Session's service listens on, whichever process that is."""
    return hashlib.blake2b(f"{session}\n{created!r}".encode(), digest_size=12).hexdigest()


class Backoff:
    """How long to wait before polling again: briefly after news, longer while there is none."""

    def __init__(self, longest: float) -> None:
        self._longest, self._wait = longest, 0.0

    def after(self, news: bool) -> float:
        self._wait = 0.002 if news else min(self._longest, max(0.002, self._wait * 1.5))
        return self._wait
