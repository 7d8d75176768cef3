"""Fills a command's placeholders. A value stays one argument, and no shell ever parses it."""

import difflib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pilot.model.errors import BadParameter

from .inputs import Row, for_programs
from .table import column_key, columns_named

_BRACES = re.compile(r"\{\{([^{}]*)\}\}|(?<!\$)\{([^{}]*)\}")
_NAME = re.compile(r"[^\W\d][\w.-]*")
_AWK = frozenset({"print", "next", "nextfile", "exit", "getline", "break", "continue"})
_PARTS: dict[str, Callable[[str], str]] = {  # as in GNU parallel
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": os.path.basename,
    "//": lambda path: os.path.dirname(path) or ".",
    "/.": lambda path: os.path.splitext(os.path.basename(path))[0],
}
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "ash"})
_OTHER_SHELLS = frozenset({"csh", "tcsh", "fish"})
# Wherever bash takes a value for a number or a variable's name, it runs the commands in a subscript: a[$(command)].
_EVALUATES = re.compile(r"\(\(|\[\[|[\w$]\[|\$\{[^}]*[:!]|-v\b|\b(?:let|declare|typeset|local|read|unset|wait)\b")
_SUBSCRIPT = re.compile(r"\w\[.*[$`]", re.DOTALL)


class Slot(NamedTuple):
    column: str | None  # None for the unit's number
    part: str = ""

    def value(self, row: Row, number: int) -> str:
        return str(number) if self.column is None else for_programs(_PARTS[self.part](row.values[self.column]))


Pieces = list[str | Slot]


def names_in(words: Sequence[str]) -> list[str]:
    """Whatever stands in single braces, and so may be a column."""
    return [match[2] for word in words for match in _BRACES.finditer(word) if match[2] and match[2] not in _PARTS]


class Template:
    """`columns` is None for a list or range."""

    def __init__(self, words: Sequence[str], environment: dict[str, str], columns: list[str] | None) -> None:
        self._columns = columns
        self._words = [self._parse(word) for word in words]
        self._environment = {name: self._parse(value) for name, value in environment.items()}
        every = [piece for pieces in (*self._words, *self._environment.values()) for piece in pieces]
        self._slots = list(dict.fromkeys(each for each in every if isinstance(each, Slot)))
        self.used = list(dict.fromkeys(each.column for each in self._slots if each.column is not None))
        self._numeric: list[Slot] = []
        self._evaluated = any(_EVALUATES.search(words[index]) for _, index in _scripts(words))
        self._variables: dict[Slot, str] = {}
        for shell, index in _scripts(words):
            self._words[index] = self._through_variables(shell, self._words[index])

    def fill(self, row: Row, number: int) -> dict[str, Any]:
        """The fields of a unit's description."""

        def join(pieces: Pieces) -> str:
            return "".join(piece if isinstance(piece, str) else piece.value(row, number) for piece in pieces)

        for slot in self._numeric:
            if not re.fullmatch(r"[-+]?[0-9]+", value := slot.value(row, number)):
                raise BadParameter(f"{value!r} is not a whole number, so it cannot stand in the shell's arithmetic.")
        for slot in self._slots if self._evaluated else ():
            if _SUBSCRIPT.search(value := slot.value(row, number)):
                raise BadParameter(f"This script's shell could run a part of {value!r} as code. Remove that value.")
        executable, *arguments = map(join, self._words)
        environment = {name: join(pieces) for name, pieces in self._environment.items()}
        return {"executable": executable, "arguments": arguments, "environment": environment}

    def _parse(self, word: str) -> Pieces:
        pieces: Pieces = []
        position = 0
        for match in _BRACES.finditer(word):
            if match[2] is not None:
                found: str | Slot = self._slot(match[2]) or match[0]
            else:
                found = f"{{{match[1]}}}" if self._is_placeholder(match[1]) else match[0]
            pieces += [word[position : match.start()], found]
            position = match.end()
        return [*pieces, word[position:]]

    def _is_placeholder(self, name: str) -> bool:
        columns = self._columns or []
        if name == "#" or name in _PARTS or columns_named(name, columns):
            return True
        if " " in name and re.fullmatch(r"\w[\w .-]*", name):  # awk's {print x}, unless it is nearly a column
            return bool(difflib.get_close_matches(column_key(name), list(map(column_key, columns)), cutoff=0.85))
        return bool(_NAME.fullmatch(name)) and name not in _AWK and not name.endswith("--") and ".." not in name

    def _slot(self, name: str) -> Slot | None:
        if not self._is_placeholder(name):
            return None
        if name == "#":
            return Slot(None)
        escape = f"For the braces themselves, write {{{{{name}}}}}."
        if self._columns is None:
            if name in _PARTS:
                return Slot("", name)
            raise BadParameter(f"{{{name}}} names a column, and only --table has columns. Use {{}}. {escape}")
        if found := columns_named(name, self._columns):
            return Slot(found[0])
        choices = ", ".join(f"{{{each}}}" for each in self._columns[:30])
        if name in _PARTS:
            raise BadParameter(f"With a table, name a column in place of {{{name}}}: {choices}. {escape}")
        raise BadParameter(f"The table has no column {{{name}}}. It has {choices}. {escape}")

    def _through_variables(self, shell: str, script: Pieces) -> Pieces:
        """The script, with each value replaced by a variable that holds it."""
        text, variables = "", self._variables
        for piece in script:
            if isinstance(piece, str):
                text += piece
                continue
            if shell in _OTHER_SHELLS:
                raise BadParameter(f"{shell} would read a value in its script as code. Use bash, or --env 'NAME={{}}'.")
            if re.search(r"(?<!<)<<-?\s*['\"\\]", text):
                raise BadParameter("A value cannot stand after a quoted here-document's start. Use --env 'NAME={}'.")
            name = variables.setdefault(piece, f"PILOT_VALUE_{len(variables) + 1}" if variables else "PILOT_VALUE")
            self._environment[name] = [piece]
            if text.count("((") > text.count("))"):  # bash evaluates what a variable holds here
                self._numeric.append(piece)
                text += f"${{{name}}}"
            else:
                text += _reference(name, text)
        return [text]


def _scripts(words: Sequence[str]) -> list[tuple[str, int]]:
    """Each shell among the words that is given a script with -c, and where that script is."""
    found = []
    for position, word in enumerate(words):
        if (shell := os.path.basename(word)) in _SHELLS | _OTHER_SHELLS:
            has_script = False
            for index in range(position + 1, len(words)):
                if words[index].startswith(("-", "+")):
                    has_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[index]))
                elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]|--rcfile", words[index - 1]):  # as in -o pipefail
                    found += [(shell, index)] * has_script
                    break
    return found


def _reference(name: str, script: str) -> str:
    """What gives the variable as one word, at the end of this script."""
    quote = _open_quote(script)
    if quote == "'":
        return f"'\"${name}\"'"
    if "`" in script or "<<" in script:  # quoting is harder to follow there, and this form suits both kinds of place
        return f'${{{name}+"${name}"}}'
    return f"${{{name}}}" if quote == '"' else f'"${name}"'


def _open_quote(script: str) -> str:
    """The innermost quote or bracket that is open at the end of the script."""
    opened = [""]
    for token in re.findall(r"(?s)\\+.?|\$\(|(?<!\S)#[^\n\"')]*(?:'\w[^\n\"')]*)*|.", script):
        if opened[-1] == "'":
            opened = opened[:-1] if token.count("'") % 2 else opened
            continue
        if token.startswith("\\"):  # an even number of backslashes escapes nothing
            token = "" if token.count("\\") % 2 else token.lstrip("\\")
        if (opened[-1], token) in (('"', '"'), ("$(", ")"), ("(", ")")):
            opened.pop()
        elif token == "$(" or (opened[-1] != '"' and token in ("'", '"', "(")):
            opened.append(token)
    return opened[-1]
