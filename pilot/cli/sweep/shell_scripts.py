"""Finds the shell scripts in a command, and quotes variables for them."""

import os
import re
from collections.abc import Sequence

from pilot import BadParameter

_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "ash"})
NON_POSIX_SHELLS = frozenset({"csh", "tcsh", "fish"})
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "$(": ")", "(": ")"}
# These patterns find what the shell acts on, in commands and in each other context. A comment is one token.
_SYNTAX = r"""\\.?|\$\{[^{}'"`]*\}|\$['(]|['"`()\n]|(?<!<)<<-?[ \t]*([^\s;&|()<>]+)"""
_IN_CODE = _SYNTAX + r"|(?<![^\s;&|(])#[^\n]*"
_TOKENS = {
    "'": "'",
    "$'": r"\\.?|'",
    '"': r'\\.?|\$\(|["`]',
    "<<": r"\\.?|\$\(|[`\n]",
    "`": _SYNTAX + r"|(?<![^\s;&|(`])#[^\n`]*",
}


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
    context = _open_context(script)
    if context == "\\":
        raise BadParameter("A backslash before a placeholder would keep its value out. Remove it, or write two.")
    if context in ("'", "$'"):
        return f'\'"${name}"{context}'
    # Double quotes are hard to track after these constructs. This form works both inside and outside them.
    if re.search(r"`|<<|\$\(\s*case\s", script):
        return f'${{{name}+"${name}"}}'
    return f"${{{name}}}" if context == '"' else f'"${name}"'


def _open_context(script: str) -> str:
    """The token that began the innermost quote, bracket, here-document or escape that is open at the script's end."""
    opened, position = [""], 0
    delimiters: list[str] = []  # These end the here-documents that have been announced.
    while match := re.compile(_TOKENS.get(opened[-1], _IN_CODE), re.DOTALL).search(script, position):
        token, position = match[0], match.end()
        if token == _CLOSERS.get(opened[-1]):
            opened.pop()
        elif token in _CLOSERS or token == "\\":
            opened.append(token)
        elif token.startswith("<<"):
            is_shift = script.count("((", 0, position) > script.count("))", 0, position)
            delimiters += [] if is_shift else [match[1]]
        elif token == "\n" and delimiters:
            opened += [] if "<<" in opened else ["<<"]
            line, newline, _ = script[position:].partition("\n")
            if opened[-1] == "<<" and newline and line.lstrip("\t") == delimiters[0]:
                del opened[-1], delimiters[0]
                position += len(line)
    return opened[-1]
