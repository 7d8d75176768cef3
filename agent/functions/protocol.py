"""What an agent and a worker say to each other: a length, then that much MessagePack."""

import struct
from collections.abc import Iterator

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

HEADER = struct.Struct("<Q")
DESCRIPTOR = 3  # of the socket, in the worker
TRAIL = 4  # of a pipe that wakes nobody, for the replies after which the worker goes on to a follower


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Call(_Message):
    uid: str
    number: int  # of the try
    folder: bytes
    key: str  # of the function
    function: bytes | None  # None if the worker has it
    forget: bool  # all earlier functions
    arguments: bytes
    inputs: tuple[bytes | None, ...]
    followers: list[tuple[str, bytes]] = []  # the uids and arguments of further calls
    until: float = 0.0  # when the last of them may start


class Resume(_Message):
    """The unit has its cores again."""


class Lend(_Message):
    pass


class Reclaim(_Message):
    pass


class Skipped(_Message):
    """The follower after the last reply on the trail was too late, and has not started."""


class Reply(_Message):
    value: bytes | None  # the pickled result or, after a failure, exception
    failure: str | None = None
    cpu_time: float = 0.0
    peak_memory: int = 0
    spent: bool = False  # the worker is not fit for another call
    ended: float = 0.0


Answer = Reply | Lend | Reclaim | Skipped
decode_order = Decoder(Call | Resume).decode
_decode_answer = Decoder(Answer).decode


def frame(message: _Message) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body


def answers_in(received: bytearray) -> Iterator[Answer]:
    """Takes the whole frames out."""
    while len(received) >= HEADER.size and len(received) >= (end := HEADER.size + HEADER.unpack_from(received)[0]):
        answer = _decode_answer(memoryview(received)[HEADER.size : end])
        del received[:end]
        yield answer
