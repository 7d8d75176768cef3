"""Fills a command's placeholders. A value stays one argument, and no shell ever parses it."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pilot import BadParameter

from .shell_scripts import NON_POSIX_SHELLS, shell_scripts, variable_reference
from .tables import column_key, columns_named
from .values import Row, for_programs

_BRACES = re.compile(r"\{\{([^{}]*)\}\}|(?<!\$)\{([^{}]*)\}")
_NAME = re.compile(r"[^\W\d][\w.-]*")
_UNIT = re.compile(r"_[(\[].*")  # This is the "(mg)" of a column "dose (mg)", as `column_key` spells it.
_AWK = frozenset({"print", "next", "nextfile", "exit", "getline", "break", "continue"})
_PARTS: dict[str, Callable[[str], str]] = {  # These parts of a path are written as in GNU parallel.
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": os.path.basename,
    "//": lambda path: os.path.dirname(path) or ".",
    "/.": lambda path: os.path.splitext(os.path.basename(path))[0],
}
# Wherever bash takes a value for a number or a variable's name, it runs the commands in a subscript: a[$(command)].
_EVALUATES = re.compile(r"\(\(|\[\[|[\w$]\[|\$\{[^}]*[:!]|-v\b|\b(?:let|declare|typeset|local|read|unset|wait)\b")
_SHELL_FIELDS = ("pre_exec", "post_exec")
_SUBSCRIPT = re.compile(r"\w\[.*[$`]", re.DOTALL)


class Placeholder(NamedTuple):
    """A placeholder for a part of a column's value. If `column` is None, it stands for the unit's number."""

    column: str | None
    part: str = ""

    def value(self, row: Row, number: int) -> str:
        return str(number) if self.column is None else for_programs(_PARTS[self.part](row.values[self.column]))


Pieces = list[str | Placeholder]


def names_in(words: Sequence[str]) -> list[str]:
    """The names in single braces, each of which may be a column."""
    return [match[2] for word in words for match in _BRACES.finditer(word) if match[2] and match[2] not in _PARTS]


def texts_in(value: Any) -> list[str]:
    """The texts in a field's value, at any depth."""
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts_in(each)]
    return [value] if isinstance(value, str) else []


def _changes(text: str, pieces: Pieces) -> bool:
    return "".join(each if isinstance(each, str) else "\0" for each in pieces) != text


class Template:
    """A command, its environment and other fields, with placeholders. `columns` is None for a list or range."""

    def __init__(
        self, words: Sequence[str], environment: dict[str, str], columns: list[str] | None, fields: Mapping[str, Any]
    ) -> None:
        self._columns = columns
        self._words = [self._parse(word) for word in words]
        self._environment = {name: self._parse(value) for name, value in environment.items()}
        self._texts = {(name, text): self._parse(text) for name, value in fields.items() for text in texts_in(value)}
        self._fields = {name: fields[name] for (name, text), pieces in self._texts.items() if _changes(text, pieces)}
        parsed = (*self._words, *self._environment.values(), *self._texts.values())
        every = [piece for pieces in parsed for piece in pieces]
        self._placeholders = list(dict.fromkeys(each for each in every if isinstance(each, Placeholder)))
        self.used = list(dict.fromkeys(each.column for each in self._placeholders if each.column is not None))
        self._numeric: list[Placeholder] = []
        self._evaluated = any(_EVALUATES.search(words[index]) for _, index in shell_scripts(words))
        self._variables: dict[Placeholder, str] = {}
        for shell, index in shell_scripts(words):
            self._words[index] = self._through_variables(shell, self._words[index])
        for (name, text), pieces in self._texts.items():
            if name in _SHELL_FIELDS and name in self._fields:
                self._evaluated |= bool(_EVALUATES.search(text))
                self._texts[name, text] = self._through_variables("bash", pieces)

    def fill(self, row: Row, number: int) -> dict[str, Any]:
        """The command and environment of a unit's description, and those other fields that have placeholders."""

        def join(pieces: Pieces) -> str:
            return "".join(piece if isinstance(piece, str) else piece.value(row, number) for piece in pieces)

        def filled(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: filled(name, each) for key, each in value.items()}
            if isinstance(value, list):
                return [filled(name, each) for each in value]
            return join(self._texts[name, value]) if isinstance(value, str) else value

        for placeholder in self._numeric:
            if not re.fullmatch(r"[-+]?[0-9]+", value := placeholder.value(row, number)):
                raise BadParameter(f"{value!r} is not a whole number, so it cannot stand in the shell's arithmetic.")
        for placeholder in self._placeholders if self._evaluated else ():
            if _SUBSCRIPT.search(value := placeholder.value(row, number)):
                raise BadParameter(f"This script's shell could run a part of {value!r} as code. Remove that value.")
        executable, *arguments = map(join, self._words)
        environment = {name: join(pieces) for name, pieces in self._environment.items()}
        fields = {name: filled(name, value) for name, value in self._fields.items()}
        return {"executable": executable, "arguments": arguments, "environment": environment} | fields

    def _parse(self, word: str) -> Pieces:
        pieces: Pieces = []
        position = 0
        for match in _BRACES.finditer(word):
            if match[2] is not None:
                found: str | Placeholder = self._placeholder(match[2]) or match[0]
            else:
                found = f"{{{match[1]}}}" if self._is_placeholder(match[1]) else match[0]
            pieces += [word[position : match.start()], found]
            position = match.end()
        return [*pieces, word[position:]]

    def _is_placeholder(self, name: str) -> bool:
        columns = self._columns or []
        if name == "#" or name in _PARTS or columns_named(name, columns):
            return True
        # Words with spaces or brackets are taken for code, such as awk's {print x}, unless they nearly match a column.
        if re.search(r"[ (\[/%]", name) and re.fullmatch(r"\w[\w .,()\[\]/%°^-]*", name):
            key, keys = column_key(name), list(map(column_key, columns))
            has_other_unit = any(_UNIT.sub("", key) == _UNIT.sub("", each) for each in keys)
            return has_other_unit or bool(difflib.get_close_matches(key, keys, cutoff=0.85))
        return bool(_NAME.fullmatch(name)) and name not in _AWK and not name.endswith("--") and ".." not in name

    def _placeholder(self, name: str) -> Placeholder | None:
        if not self._is_placeholder(name):
            return None
        if name == "#":
            return Placeholder(None)
        escape = f"For the braces themselves, write {{{{{name}}}}}."
        if self._columns is None:
            if name in _PARTS:
                return Placeholder("", name)
            raise BadParameter(f"{{{name}}} names a column, and only --table has columns. Use {{}}. {escape}")
        if found := columns_named(name, self._columns):
            return Placeholder(found[0])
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
            if shell in NON_POSIX_SHELLS:
                raise BadParameter(f"{shell} would read a value in its script as code. Use bash, or --env 'NAME={{}}'.")
            if re.search(r"(?<!<)<<-?\s*['\"\\]", text):
                raise BadParameter("A value cannot stand after a quoted here-document's start. Use --env 'NAME={}'.")
            name = variables.setdefault(piece, f"PILOT_VALUE_{len(variables) + 1}" if variables else "PILOT_VALUE")
            self._environment[name] = [piece]
            if text.count("((") > text.count("))"):  # In arithmetic, bash evaluates a variable's content.
                self._numeric.append(piece)
                text += f"${{{name}}}"
            else:
                text += variable_reference(name, text)
        return [text]
