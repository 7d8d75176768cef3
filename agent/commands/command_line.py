"""Turns a unit's settings into an argument list and an environment. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence

from pilot.model.work import Settings

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)


def expand(text: str, environment: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: environment.get(match[1] or match[2], ""), text)


def own_environment(settings: Settings, base: Mapping[str, str]) -> dict[str, str]:
    """The variables that the unit sets. With `expand`, each sees `base` and those before it."""
    if not settings.expand:
        return settings.environment
    own: dict[str, str] = {}
    for name, value in settings.environment.items():
        own[name] = expand(value, {**settings.environment, name: "", **base, **own})
    return own


def needs_shell(settings: Settings) -> bool:
    return bool(settings.command is not None or settings.pre_exec or settings.post_exec)


def keeps_shell(settings: Settings) -> bool:
    """Whether a shell may stay between the agent and the unit's program."""
    return bool(settings.command is not None or settings.post_exec)


def command_line(
    settings: Settings, environment: Mapping[str, str], launcher: Sequence[str] = (), trapped: int | None = None
) -> list[str]:
    """`launcher` goes before the program, as for MPI. A shell that stays is made to survive the signal `trapped`."""
    if settings.command is not None:
        words = ["bash", "-c", settings.command]
        if not (launcher or trapped or settings.pre_exec or settings.post_exec):
            return words
    else:
        words = [settings.executable or "", *settings.arguments]
    expanding = settings.expand and settings.command is None
    if not needs_shell(settings):
        return [*launcher, *(_expanded(word, environment) for word in words)] if expanding else [*launcher, *words]

    # The words travel as the shell's own arguments, so they are never parsed.
    lines, passed = ['_pilot_words=("$@"); set --'], [*launcher, *words]
    program = '"${_pilot_words[@]}"'
    if expanding:  # The shell expands the words, so that they see what pre_exec has exported.
        program, passed = " ".join([program, *map(_shell_word, words)]), list(launcher)
    elif settings.command is not None and not launcher:
        # The command runs in this same shell, so that it sees what pre_exec has defined.
        program, passed = 'eval "$_pilot_words"', words[2:]
    trap = f"trap : {trapped}; " if trapped else ""
    lines += pre_exec_script(settings.pre_exec)
    # With `exec` the name means a file, as it does without a shell, and never a builtin or a function.
    program = trap + program if program.startswith("eval") else f"exec -- {program}"
    if not settings.post_exec:
        lines.append(program)
    else:
        lines.append(f"{trap}({program}); _pilot_result=$?")
        keep_first = "((_pilot_result)) || _pilot_result=$_pilot_code; }"
        # This is a trap, so that a post_exec line which exits cannot hide the program's failure.
        lines.append("trap '((_pilot_result)) && exit $_pilot_result' EXIT")
        lines += [f"{_step('post_exec', line)} {keep_first}" for line in settings.post_exec]
        lines.append("exit 0")
    return ["bash", "-c", "\n".join(lines), "bash", *passed]


def pre_exec_script(lines: Sequence[str]) -> list[str]:
    """Bash lines that run these, and exit with a message at the first that fails."""
    return [f"{_step('pre_exec', line)} exit $_pilot_code; }}" for line in lines]


def _step(field: str, line: str) -> str:
    return f"eval {shlex.quote(line)} || {{ _pilot_code=$?; echo {shlex.quote(f'{field} failed: {line}')} >&2;"


def _unquoted(word: str) -> tuple[str, bool]:
    """The word without quotes around it, and whether variables in it expand."""
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" and word[0] not in word[1:-1].replace('\\"', ""):
        return (word[1:-1].replace('\\"', '"'), True) if word[0] == '"' else (word[1:-1], False)
    return word, True


def _expanded(word: str, environment: Mapping[str, str]) -> str:
    text, expands = _unquoted(word)
    return expand(text, environment) if expands else text


def _shell_word(word: str) -> str:
    text, expands = _unquoted(word)
    parts, position = [], 0
    for match in _VARIABLE.finditer(text) if expands else ():
        parts += [shlex.quote(text[position : match.start()]), f'"${{{match[1] or match[2]}}}"']
        position = match.end()
    return "".join([*parts, shlex.quote(text[position:])])
