"""Expands the variables in a path, as a shell would, but refuses those that are not set."""

import os
import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)(?::-([^}]*))?\})", re.ASCII)


def variables_in(path: str) -> list[str]:
    return [match[1] or match[2] for match in _VARIABLE.finditer(path)]


def expand_variables(path: str, environment: Mapping[str, str]) -> str:
    """Replace `~`, `$NAME`, `${NAME}` and `${NAME:-default}`. Raises ValueError if a variable is unset or empty."""

    def value(match: re.Match[str]) -> str:
        if found := environment.get(name := match[1] or match[2]):
            return found
        if match[3] is None:
            raise ValueError(f"${name} is not set")
        return expand_variables(match[3], environment)

    return _VARIABLE.sub(value, os.path.expanduser(path))
