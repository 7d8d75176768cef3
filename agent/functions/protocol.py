"""The messages between an agent and a worker. Each is a length, followed by that many bytes of MessagePack.

An agent of an older release that still runs starts today's worker. So the class names, which are the tags, the order
of the fields and the descriptor numbers must stay as they are.
"""

import struct
from collections.abc import Iterator

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from pilot.model.records import Blob
from pilot.store.value_files import Location

HEADER = struct.Struct("<Q")
SOCKET_DESCRIPTOR = 3  # The worker's end of its socket to the agent.
# The pipe on which a worker leaves the replies within a batch. The agent does not poll it, so a write wakes nobody.
PROGRESS_DESCRIPTOR = 4
CONSTRUCTOR = "__init__"


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Call(_Message):
    """Asks the worker to call a function, and then to call it for each entry of `batch`."""

    uid: str
    number: int  # The number of the try, from 1.
    folder: bytes
    key: str  # Identifies the function.
    function: bytes | None  # None if the worker has received the function before.
    forget: bool  # Whether the worker first drops all functions that it has received.
    arguments: bytes
    inputs: tuple[bytes | None, ...]
    batch: list[tuple[str, bytes]] = []  # The uids and arguments of further calls.
    start_by: float = 0.0  # No call of the batch may start after this time.
    snapshot: bytes | None = None  # The source of the user's modules. It comes only with a worker's first call.
    initializer: bytes | None = None  # So does this.
    method: str | None = None  # For an actor: the method to call in place of the function, or CONSTRUCTOR.
    files: Location | None = None  # An agent of the first release knows nothing of value files.
    attempts: dict[str, int] = {}  # The attempt numbers by uid, where they are not 1. Drafts are named after them.


class Resume(_Message):
    """The unit has its cores again."""


class Lend(_Message):
    """The unit waits for other units, which may use its cores meanwhile."""


class Reclaim(_Message):
    """The unit has stopped waiting, and goes on when it gets a Resume."""


class Skipped(_Message):
    """The batch ran out of time, so the call after the last reply on the progress pipe has not started."""


class Reply(_Message):
    """A call has returned or raised."""

    value: bytes | None  # The pickled result or, after a failure, the pickled exception.
    failure: str | None = None
    cpu_time: float = 0.0
    peak_memory: int = 0
    last: bool = False  # The worker is not fit for another call, and exits.
    ended: float = 0.0
    file: Blob | None = None  # The value file that `value` names, as a draft.


Answer = Reply | Lend | Reclaim | Skipped
decode_order = Decoder(Call | Resume).decode
_decode_answer = Decoder(Answer).decode


def frame(message: _Message) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body


def answers_in(received: bytearray) -> Iterator[Answer]:
    """Remove the complete messages from `received`, and yield them."""
    while len(received) >= HEADER.size and len(received) >= (end := HEADER.size + HEADER.unpack_from(received)[0]):
        answer = _decode_answer(memoryview(received)[HEADER.size : end])
        del received[:end]
        yield answer
