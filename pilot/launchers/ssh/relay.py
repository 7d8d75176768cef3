"""Passes connections from a cluster's nodes on to the tunnel, which sshd offers on loopback only.

It runs on the login node from its source, on whatever Python 3 is there, until its stdin closes. It has no threads,
since login nodes allow few. A process that runs out of descriptors forks one more, which shares its listener.
"""

# ruff: noqa: UP037 (Python before 3.9 cannot evaluate these annotations.)
import contextlib
import fcntl
import os
import resource
import select
import socket
import struct
import sys

_SPARE_DESCRIPTORS = 16
_SIOCGIFADDR = 0x8915


class Relay:
    def __init__(self, listener: socket.socket, port: int, descriptors: int) -> None:
        self._listener, self._port, self._most = listener, port, descriptors - _SPARE_DESCRIPTORS
        self._peers: "dict[int, socket.socket]" = {}  # the other end of each descriptor's connection
        self._start_afresh()

    def _start_afresh(self) -> None:
        for peer in self._peers.values():
            peer.close()
        self._peers = {}
        self._unsent: "dict[int, bytes]" = {}  # by the descriptor that it must be written to
        self._has_successor = self._accepting = False
        self._poll = select.epoll()
        self._poll.register(0, select.EPOLLIN)

    def run(self) -> None:
        while True:
            self._adjust_accepting()
            ready = dict(self._poll.poll())
            if 0 in ready and not os.read(0, 1):
                return
            for descriptor, events in ready.items():
                if descriptor in self._peers:
                    self._serve(descriptor, events)
            if self._listener.fileno() in ready:  # This comes last, since it may reuse a descriptor of `ready`.
                self._accept()

    def _adjust_accepting(self) -> None:
        if len(self._peers) >= self._most and not self._has_successor:
            with contextlib.suppress(OSError):  # New connections wait until others close, or a fork succeeds.
                self._has_successor = os.fork() != 0
                if not self._has_successor:
                    self._poll.close()
                    self._start_afresh()
        if self._accepting != (len(self._peers) < self._most):
            self._accepting = not self._accepting
            if self._accepting:
                self._poll.register(self._listener, select.EPOLLIN)
            else:
                self._poll.unregister(self._listener)

    def _accept(self) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            client = opened.enter_context(self._listener.accept()[0])
            tunnel = opened.enter_context(socket.create_connection(("127.0.0.1", self._port), 10))
            for end in (client, tunnel):
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for end, peer in ((client, tunnel), (tunnel, client)):
                self._peers[end.fileno()], self._unsent[end.fileno()] = peer, b""
                self._poll.register(end, select.EPOLLIN)
            opened.pop_all()

    def _serve(self, descriptor: int, events: int) -> None:
        """An end is read only while nothing waits to be sent to its peer, so a slow reader costs no memory."""
        other, unsent = self._peers[descriptor].fileno(), self._unsent
        pair = ((descriptor, other), (other, descriptor))
        try:
            if events & ~select.EPOLLOUT and not unsent[other]:
                unsent[other] = os.read(descriptor, 1 << 16)
                if not unsent[other]:
                    raise ConnectionResetError
            elif events & (select.EPOLLERR | select.EPOLLHUP):
                raise ConnectionResetError
            for end, _ in pair:
                with contextlib.suppress(BlockingIOError):
                    unsent[end] = unsent[end] and unsent[end][os.write(end, unsent[end]) :]
        except BlockingIOError:
            pass
        except OSError:
            for end, peer in pair:
                self._poll.unregister(peer)
                del unsent[end]
                self._peers.pop(end).close()
            return
        for end, peer in pair:
            self._poll.modify(end, (0 if unsent[peer] else select.EPOLLIN) | (select.EPOLLOUT if unsent[end] else 0))


def serve(outer: str, inner: str, ready: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", int(outer)))
    listener.listen(4096)
    listener.setblocking(False)
    print(ready, flush=True)
    Relay(listener, int(inner), most).run()


def name(own: str, submitted: str) -> None:
    """Print how nodes reach this host, given `PILOT_DB_HOST` as it is here and as the submitter had it.

    The submitter's may be meant for the submitter's own host, so it counts only if it leads here.
    """
    chosen = own or submitted
    with socket.socket() as probe:
        try:
            chosen = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(chosen)))[20:24])
        except OSError:
            try:
                probe.bind((chosen, 0))
                chosen = own if probe.getsockname()[0].startswith("127.") else chosen
            except (OSError, ValueError):
                chosen = own
    print(chosen or socket.gethostname())


if __name__ == "__main__":
    (name if sys.argv[1] == "name" else serve)(*sys.argv[2:])
