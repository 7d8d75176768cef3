"""A unit's command as one shell line."""

import re
import shlex
from collections.abc import Mapping, Sequence

# `pilot run` passes a sweep's values to a shell script in these variables, and refers to them in these two ways.
_VARIABLE = re.compile(r"PILOT_VALUE(?:_\d+)?")
_REFERENCE = re.compile(rf'(?<!\+)"\$({_VARIABLE.pattern})"|\$\{{({_VARIABLE.pattern})\}}')


def command_line(words: Sequence[str], environment: Mapping[str, str]) -> str:
    """The words, quoted for a shell, with a sweep's values in place of the variables that carry them."""

    def filled(reference: re.Match[str]) -> str:
        if (value := environment.get(reference[1] or reference[2])) is None:
            return reference[0]
        escaped = re.sub(r'[\\"$`]', r"\\\g<0>", value)
        return f'"{escaped}"' if reference[1] and shlex.quote(value) != value else escaped

    line = shlex.join(_REFERENCE.sub(filled, word) for word in words)
    left = [name for name in dict.fromkeys(_VARIABLE.findall(line)) if name in environment]
    return "".join(f"{name}={shlex.quote(environment[name])} " for name in left) + line
