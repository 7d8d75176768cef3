"""A function as it is stored. These classes are part of the stored format: a new field goes last and has a default."""

import sys

import msgspec

from pilot.model.errors import PilotException
from pilot.model.records import Blob

from .script_settings import ScriptSettings
from .worker_state import Lineage

Path = tuple[str | int, ...]  # A module's name is followed by the attributes and positions that lead to a value.
Variable = tuple[list[Path], bytes]  # The paths hold one object, and the bytes are its pickle.


class Dedication(msgspec.Struct, frozen=True, array_like=True):
    """Says that a function runs only on the workers of one Executor."""

    executor: str
    initializer: Blob | None  # a Packed function that takes no arguments
    max_calls: int | None  # after which a worker exits


class Packed(msgspec.Struct, array_like=True):
    """With `settings`, the function is followed in `pickle` by dicts of the script's variables, and then by None."""

    python: str
    path: list[bytes]  # Without `settings`, the user's modules are imported from these folders.
    pickle: memoryview
    lineage: Lineage | None = None
    settings: ScriptSettings | None = None
    variables: list[Variable] = []  # of the user's modules
    snapshot: Blob | None = None
    assigned: list[Path] = []  # The script's source assigns to the variables that have these first paths.
    deleted: list[str] = []  # The script has deleted these variables of its own.
    dedication: Dedication | None = None
    on_import: bool = False  # The call computes module names, so a module gets its variables only if it is imported.


read_packed = msgspec.msgpack.Decoder(Packed).decode


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def check_python(packed: Packed) -> None:
    """Refuse another version's bytecode, which can crash the interpreter."""
    if packed.python != python_version():
        raise PilotException(
            f"The code was submitted from Python {packed.python}, and cannot be loaded into Python {python_version()} "
            f"({sys.executable}). Use the same minor version on both sides; a pilot's is set by its `python` field."
        )
