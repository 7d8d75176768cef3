"""Passes connections from a cluster's nodes on to the tunnel, which sshd offers on loopback only.

It runs on the login node from its source, on whatever Python 3 is there, until its stdin closes.
"""

import contextlib
import os
import socket
import sys
import threading


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for data in iter(lambda: source.recv(1 << 16), b""):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _serve(client: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as tunnel:
        for end in (client, tunnel):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        replies = threading.Thread(target=_copy, args=(tunnel, client))
        replies.start()
        _copy(client, tunnel)
        replies.join()


def _end_with_stdin() -> None:
    sys.stdin.read()
    os._exit(0)


def main(outer: int, inner: int, ready: str) -> None:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", outer))
    listener.listen(socket.SOMAXCONN)
    print(ready, flush=True)
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], inner), daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
