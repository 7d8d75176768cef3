"""Reads a plain command line without Typer's parser, which loads Pydantic and would double the time of `pilot submit`.

The options come from the command's own signature. Typer gets every line that is in any way unusual, and so gives all
help and errors.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, get_args

from typer.models import OptionInfo

_NUMBERS = {int: r"-?[0-9]{1,9}", float: r"[0-9]{1,9}(\.[0-9]+)?"}


def parse_plainly(command: Callable[..., None], words: list[str]) -> dict[str, Any] | None:
    """The keywords for a command whose options all take a value and are followed by a `command`. None if unsure."""
    parameters = inspect.signature(command).parameters
    found = {name: each.default for name, each in parameters.items()}
    options: dict[str, tuple[str, Any]] = {}  # The parameter's name and type, by flag.
    for name, each in parameters.items():
        kinds, info = get_args(each.annotation)
        if isinstance(info, OptionInfo) and info.min is None:
            flags = [flag for flag in (info.default, *(info.param_decls or ())) if isinstance(flag, str)]
            options |= dict.fromkeys(flags or [f"--{name.replace('_', '-')}"], (name, (get_args(kinds) or [kinds])[0]))
    left = list(words)
    while left and left[0].startswith("-") and (word := left.pop(0)) != "--":
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if flag not in options or not (equals or left):
            return None
        (name, kind), value = options[flag], value if equals else left.pop(0)
        if kind == list[str]:
            found[name] = [*(found[name] or ()), value]
        elif kind is str or (kind in _NUMBERS and re.fullmatch(_NUMBERS[kind], value)):
            found[name] = kind(value)
        else:
            return None
    return found | {"command": left} if left else None
