"""Turns the bytes of a user's file into text."""

import re
from typing import NamedTuple

# Of the encodings that fit, the lowest rank wins. The library's own ranking reads short UTF-8 files, such as one that
# holds "5°", as cp1252. It tries utf_16 and utf_32 only after a byte-order mark.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
# The library measures how unlike text a reading is. Only one that is half NULs exceeds the first limit.
_MAX_CHAOS, _MAX_CHAOS_OF_GUESS = 3.0, 0.5


class Decoded(NamedTuple):
    """A file's `text`, whose lines all end in LF. `guess` names the encoding if the bytes did not prove it."""

    text: str
    guess: str | None


def decode_text(data: bytes, encoding: str | None = None) -> Decoded | None:
    """Read Unicode or Windows-1252, or else return None. `encoding` overrules, unless there is a byte-order mark.

    Raises LookupError or UnicodeDecodeError for an `encoding` that does not exist or does not fit.
    """
    from charset_normalizer import from_bytes  # It is slow to import, and most commands read no file.

    readings = from_bytes(data, threshold=_MAX_CHAOS, cp_isolation=list(_RANKS), preemptive_behaviour=False)
    best = min(readings, key=lambda reading: _RANKS[reading.encoding], default=None)
    if encoding is not None and not (best and best.bom):
        return Decoded(_tidied(data.decode(encoding)), None)
    if best is None or (_RANKS[best.encoding] and best.chaos > _MAX_CHAOS_OF_GUESS):
        return None
    return Decoded(_tidied(str(best)), best.encoding.replace("_", "-") if _RANKS[best.encoding] else None)


def _tidied(text: str) -> str:
    # DOS ended files with Ctrl-Z, and concatenated files have byte-order marks in the middle.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text.removesuffix("\x1a"))
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
