"""Finds the shell scripts in a command, and quotes variables for them."""

import os
import re
from collections.abc import Sequence

_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "ash"})
NON_POSIX_SHELLS = frozenset({"csh", "tcsh", "fish"})


def shell_scripts(words: Sequence[str]) -> list[tuple[str, int]]:
    """Each shell among the words that is given a script with -c, with that script's index."""
    found = []
    for position, word in enumerate(words):
        if (shell := os.path.basename(word)) in _SHELLS | NON_POSIX_SHELLS:
            has_script = False
            for index in range(position + 1, len(words)):
                if words[index].startswith(("-", "+")):
                    has_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[index]))
                elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]|--rcfile", words[index - 1]):  # These take a value.
                    found += [(shell, index)] * has_script
                    break
    return found


def variable_reference(name: str, script: str) -> str:
    """The text to append to `script` so that the variable expands to exactly one word."""
    quote = _open_quote(script)
    if quote == "'":
        return f"'\"${name}\"'"
    # Quoting is hard to track in backticks and here-documents. This form works both inside and outside double quotes.
    if "`" in script or "<<" in script:
        return f'${{{name}+"${name}"}}'
    return f"${{{name}}}" if quote == '"' else f'"${name}"'


def _open_quote(script: str) -> str:
    """The innermost quote or bracket that is open at the end of the script."""
    opened = [""]
    for token in re.findall(r"(?s)\\+.?|\$\(|(?<!\S)#[^\n\"')]*(?:'\w[^\n\"')]*)*|.", script):
        if opened[-1] == "'":
            opened = opened[:-1] if token.count("'") % 2 else opened
            continue
        if token.startswith("\\"):  # An even number of backslashes escapes nothing.
            token = "" if token.count("\\") % 2 else token.lstrip("\\")
        if (opened[-1], token) in (('"', '"'), ("$(", ")"), ("(", ")")):
            opened.pop()
        elif token == "$(" or (opened[-1] != '"' and token in ("'", '"', "(")):
            opened.append(token)
    return opened[-1]
