"""The part of a unit that says what to run. The service stores it unread."""

import json
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from .records import Value
from .states import Action

TAIL_BYTES = 64 * 1024
LastWriters = dict[str, tuple[int, str]]  # by path: the `write_serial`, and the unit's uid


class Directive(Struct, frozen=True):
    """One file or folder to stage. With `unit`, the source is in that unit's sandbox."""

    source: str
    target: str
    action: Action = Action.TRANSFER
    unit: str | None = None

    @property
    def leaves_pilot(self) -> bool:
        """Whether, as an output, it goes to the submitter's host."""
        return self.action is Action.TRANSFER and not self.target.startswith("staging:")


class Settings(Struct, frozen=True):
    """How to run a unit. Apart from `folder` and `environment_file`, the fields are those of its description."""

    folder: str = ""  # the submitter's working directory
    executable: str | None = None
    arguments: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    expand: bool = False
    command: str | None = None
    isolate: bool = False
    pre_exec: tuple[str, ...] = ()
    post_exec: tuple[str, ...] = ()
    memory_limit: int | None = None
    timeout: float | None = None
    cwd: str | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    cleanup: bool = False
    input_staging: tuple[Directive, ...] = ()
    output_staging: tuple[Directive, ...] = ()
    cache: bool | str = False
    inputs: tuple[str, ...] = ()  # These and `outputs` are absolute paths.
    outputs: tuple[str, ...] = ()
    environment_file: str | None = None  # a private file with the environment to start from, in place of the pilot's
    container: str | None = None  # an absolute path, or one that starts with ~
    scratch: bool = False


class Work(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A unit's settings and, if it is a function call, the pickled function and arguments."""

    settings: bytes  # Settings in ASCII JSON, which unlike MessagePack carries file names that are not UTF-8
    function: Value | None = None
    call: bytes = b""  # the pickled arguments


_is_plain = re.compile(r"\w[\w.]*", re.ASCII).fullmatch
_to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
decode_work = msgspec.msgpack.Decoder(Work).decode


def encode_settings(fields: dict[str, Any]) -> bytes:
    """Encode fields of Settings so that equal values give equal bytes."""
    return _to_json(fields).encode()


@lru_cache(maxsize=256)
def settings_of(encoded: bytes) -> Settings:
    """Decode `Work.settings`. The result is cached, since many units share their settings."""
    return msgspec.convert(json.loads(encoded), Settings)


def file_name(text: str) -> str:
    """`text` as one harmless path component."""
    if _is_plain(text):
        return text
    name = quote(text, safe="[],")
    return "%2E" + name[1:] if name.startswith(".") else name


def folders_of(name: str) -> list[str]:
    """The folders around an absolute path, without the root."""
    return [name[:end] for end in range(1, len(name)) if name[end] == "/"] if name.startswith("/") else []


def write_serial(entry: int, position: int) -> int:
    """A number for an item of `Entry.outputs` that is higher for each later one."""
    return entry << 28 | position


def sandbox_path(root: str, uid: str, order: int) -> str:
    """A unit's sandbox. A folder holds a thousand at most, since file systems slow down on huge ones."""
    return f"{root}/{order // 1000:04d}/{file_name(uid)}"
