"""Carries the user's code to another interpreter."""

import os
import sys
from typing import Any

import msgspec

from pilot.model.errors import PilotException


class Packed(msgspec.Struct, array_like=True):
    python: str
    path: list[bytes]  # so that modules beside the user's script import
    pickle: bytes


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def pack(code: object) -> bytes:
    import cloudpickle

    own = tuple({sys.prefix + os.sep, sys.base_prefix + os.sep})  # the other side has its own installation
    path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path if not str(entry).startswith(own)]
    return msgspec.msgpack.encode(Packed(python_version(), path, cloudpickle.dumps(code)))


def unpack(data: bytes) -> Any:
    import pickle

    packed = msgspec.msgpack.decode(data, type=Packed)
    if packed.python != python_version():  # bytecode of another version can crash the interpreter
        raise PilotException(
            f"The code was submitted from Python {packed.python}, and cannot be loaded into Python {python_version()} "
            f"({sys.executable}). Use the same minor version on both sides; a pilot's is set by its `python` field."
        )
    sys.path[:0] = [entry for entry in map(os.fsdecode, packed.path) if entry not in sys.path]
    return pickle.loads(packed.pickle)
