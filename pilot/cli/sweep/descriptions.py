"""Turns the input and command of `pilot run` into the descriptions of its units."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pilot import BadParameter
from pilot.cli.options import checked_unit_fields, option

from .packed import Descriptions
from .placeholders import Template, names_in, texts_in
from .tables import read_table
from .values import MAX_VALUES, Row, Source, for_programs, read_commands, read_lines, read_null_separated, read_range

_PANEL = "What to sweep over"
# These programs give {} a meaning of their own.
_OWN_BRACES = ("find", "xargs", "parallel", "fd")
# With one of these fields, a program may be found where it runs though it is not found here.
_FINDS_PROGRAMS = {"container", "pre_exec", "input_staging", "expand"}
_WAITS = {"depends_on", "after_any", "after_failure", "after_start"}
_NAME_LENGTH = 200
_NOTE_LENGTH = 1000  # A value is cut to this length in the unit's metadata, but not in its command.


@dataclass
class Sweep:
    range: Annotated[str | None, option(_PANEL, "1-100", "Numbers for {}. Also 0-100:5, 001-100 and 1,5,9.")] = None
    lines: Annotated[str | None, option(_PANEL, "FILE", "A value for {} on each line; - is standard input.")] = None
    table: Annotated[str | None, option(_PANEL, "FILE", "Rows for {column}, as CSV, TSV or JSON Lines.")] = None
    commands: Annotated[str | None, option(_PANEL, "FILE", "A shell command on each line, with no COMMAND.")] = None
    null: Annotated[bool, option(_PANEL, None, "--lines ends values with NUL, as find -print0.", "--null", "-0")] = (
        False
    )
    encoding: Annotated[str | None, option(_PANEL, "NAME", "The file's, in place of the guess: cp1251.")] = None
    env: Annotated[list[str] | None, option("Each unit", "NAME=VALUE", "Set a variable; {} is filled in.")] = None
    header: Annotated[int | None, option(_PANEL, "LINE", "The line of --table that names the columns.", min=1)] = None

    def descriptions(self, words: list[str], given: dict[str, Any] | None = None) -> Descriptions:
        """The fields of one unit for each value, line or row.

        `words` are the command's program and arguments, and `given` is what `UnitOptions.given` returns.
        """
        self._check(words)
        return Descriptions(self._described(words, dict(given or {})))

    def _described(self, words: list[str], given: dict[str, Any]) -> Iterator[dict[str, Any]]:
        environment = (
            parse_variables(self.env)
            | checked_unit_fields({"environment": given.pop("environment", {})})["environment"]
        )
        shared = None
        for number, (own, labels) in enumerate(self._commands(words, environment, given), 1):
            if number > MAX_VALUES:
                raise BadParameter(f"The input has more than {MAX_VALUES:,} values. Give each unit several.")
            if shared is None:
                filled = given.keys() & own.keys()
                shared = checked_unit_fields({name: value for name, value in given.items() if name not in filled})
            checked = checked_unit_fields({name: own[name] for name in filled}) if filled else {}
            yield _completed(labels, own | shared | checked)

    def _commands(
        self, words: list[str], environment: dict[str, str], given: dict[str, Any]
    ) -> Iterable[tuple[dict[str, Any], dict[str, Any]]]:
        """For each unit, the fields that its values have filled, and its default name and metadata."""
        columns = None
        rows: Iterable[Row]
        if self.commands is not None:
            lines = [row.values[""] for row in read_commands(Source.read(self.commands), self.encoding)]
            return (
                ({"command": for_programs(line), "environment": environment}, {"name": line[:_NAME_LENGTH]})
                for line in lines
            )
        if self.table is not None:
            wanted = names_in([*words, *environment.values(), *texts_in(given)])
            columns, rows = read_table(Source.read(self.table), wanted, self.encoding, self.header)
        elif self.lines is not None:
            source = Source.read(self.lines, b"\0" if self.null else b"\r\n")
            rows = read_null_separated(source) if self.null else read_lines(source, self.encoding)
        elif self.range is not None:
            rows = read_range(self.range)
        else:
            name = os.path.basename(words[0])[:_NAME_LENGTH]
            return [({"executable": words[0], "arguments": words[1:], "environment": environment}, {"name": name})]
        template = Template(words, environment, columns, given)
        if not template.used and columns is not None:
            choices = ", ".join(f"{{{each}}}" for each in columns[:30])
            raise BadParameter(f"The command uses none of the table's columns. Put in one of {choices}.")
        if not template.used and self.lines is not None:
            template = Template([*words, "{}"], environment, None, given)
        return (
            (
                template.fill(row, number),
                {
                    "name": " ".join(row.values[each] for each in template.used or [""])[:_NAME_LENGTH],
                    "metadata": {name or "value": value[:_NOTE_LENGTH] for name, value in row.values.items()},
                },
            )
            for number, row in enumerate(rows, 1)
        )

    def _check(self, words: list[str]) -> None:
        sources = [f"--{name}" for name in ("range", "lines", "table", "commands") if getattr(self, name) is not None]
        if len(sources) > 1:
            raise BadParameter(f"Give only one of {' and '.join(sources)}. For combinations of values, use a table.")
        if self.null and self.lines is None:
            raise BadParameter("--null goes with --lines.")
        if self.header is not None and self.table is None:
            raise BadParameter("--header goes with --table.")
        if self.commands is not None and words:
            raise BadParameter("--commands holds the commands, so give none after it. To fill in {}, use --lines.")
        if self.commands is None and not (words and words[0].strip()):
            raise BadParameter("Give a command to run, as in: pilot run --range 1-10 -- echo {}")
        require_separate_words(words)
        if not sources and ":::" in words:
            raise BadParameter("Values come from --range, --lines or --table: ls *.txt | pilot run --lines - -- wc {}")
        if not sources and "{}" in words and os.path.basename(words[0]) not in _OWN_BRACES:
            raise BadParameter("Nothing fills {}. Give --range, --lines or --table before the command.")


def require_separate_words(words: list[str]) -> None:
    if len(words) == 1 and len(words[0].split()) > 1 and not os.path.exists(words[0]):
        line = shlex.join(["bash", "-c", words[0]])
        raise BadParameter(f"The command is one quoted word, and no shell reads it. Drop the quotes, or use: {line}")


def parse_variables(texts: list[str] | None) -> dict[str, str]:
    if wrong := [each for each in texts or () if each.find("=") < 1]:
        raise BadParameter(f"--env takes NAME=VALUE, not {wrong[0]!r}.")
    return dict(each.split("=", 1) for each in texts or ())


def _completed(labels: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    whole = labels | fields
    if "metadata" in labels and "metadata" in fields:
        whole["metadata"] = labels["metadata"] | fields["metadata"]
    if "kernel" in whole and "executable" in whole:  # The kernel names the program, so all words are arguments.
        whole["arguments"] = [whole.pop("executable"), *whole["arguments"]]
    return whole


def in_this_folder(fields: dict[str, Any]) -> dict[str, Any]:
    """Have a unit run in the current folder, unless it has `cwd`, or staging or `scratch` gives it a folder."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise BadParameter("The current folder has been deleted. Change to one that exists.") from None
    if "cwd" in fields:
        return fields
    if not any(fields.get(name) for name in ("scratch", "input_staging", "output_staging")):
        return fields | {"cwd": here}
    if "/" in (program := fields.get("executable", "")) and os.path.isfile(program):
        return fields | {"executable": os.path.join(here, program.removeprefix("./"))}
    return fields


def require_program(descriptions: Descriptions) -> None:
    """Raise BadParameter if all units share a folder or a program that cannot be found, as each of them would fail."""
    first, folders = descriptions[0], {each.get("cwd") for each in descriptions}
    if first.keys() & _WAITS:
        return
    if len(folders) == 1 and "cwd" in first and not ("input_staging" in first or os.path.isdir(first["cwd"])):
        raise BadParameter(f"--cwd {first['cwd']} is not a folder. Make it first.")
    program = first.get("executable")
    if program is None or first.keys() & _FINDS_PROGRAMS or any(each["executable"] != program for each in descriptions):
        return
    paths = [os.path.join(folder or "", program) for folder in folders]
    if any(
        shutil.which(each, path=first["environment"].get("PATH")) for each in (paths if "/" in program else [program])
    ):
        return
    if os.path.isfile(paths[0]):
        advice = f"Write ./{program}." if os.access(paths[0], os.X_OK) else "Make it executable with chmod +x."
        raise BadParameter(f"{program!r} cannot be run as it is. {advice}")
    if program.partition("=")[0].isidentifier() and "=" in program:
        raise BadParameter(f"There is no program {program!r}. To set a variable, put --env before it.")
    raise BadParameter(f"There is no program {program!r}. Check its spelling and $PATH.")
