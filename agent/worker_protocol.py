"""What an agent and a worker say to each other: a length, then that much MessagePack."""

import struct

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

HEADER = struct.Struct("<Q")
DESCRIPTOR = 3  # of the socket, in the worker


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


class Resume(_Message):
    """The unit has its cores again."""


class Lend(_Message):
    pass


class Reclaim(_Message):
    pass


class Reply(_Message):
    value: bytes | None  # the pickled result or, after a failure, exception
    failure: str | None = None
    cpu_time: float = 0.0
    peak_memory: int = 0
    spent: bool = False  # the worker is not fit for another call


decode_order = Decoder(Call | Resume).decode
decode_answer = Decoder(Reply | Lend | Reclaim).decode


def frame(message: _Message) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body
