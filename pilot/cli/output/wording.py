"""The command line's words for the remedies and fields that the library names in Python's terms."""

from pilot.cli.options import flag_of
from pilot.frontend import Phrase, Topic, reword

_FIXED = {
    Topic.NO_LIVE_PILOT: "no pilot is running",
    Topic.ADD_PILOT: "Start one with `pilot add`",
    Topic.ASK_FOR_LESS: "Ask for less, or for a larger pilot.",
    Topic.USE_MONGODB: "Add --db managed, or --db with a MongoDB URL",
    Topic.LIST_SESSIONS: "`pilot sessions` names those that it has.",
    Topic.TIMEDELTA: "",
}
# Any other field or argument has the option of its own name, or is given with --set or --pilot-set.
_OPTIONS = {
    "ComputePilotDescription.resource": "--on",
    "ComputePilotDescription.cores": "--pilot-cores",
    "ComputePilotDescription.memory": "--pilot-memory",
    "ComputePilotDescription.gpus": "--pilot-gpus",
    "database_url": "--db",
    "database_name": "--db-name",
}


def for_command_line(message: str | BaseException) -> str:
    """The text of an error or warning, with commands and options in place of Python calls and fields."""
    return reword(message, in_commands)


def in_commands(phrase: Phrase) -> str:
    match phrase.topic:
        case Topic.FIELD:
            return _option(phrase.subject)
        case Topic.ARGUMENT:
            return f"{_option(phrase.subject)} "
        case Topic.PILOT_CORES:
            return f"--pilot-cores {phrase.subject}"
    return _FIXED.get(phrase.topic, phrase.text)


def _option(subject: str) -> str:
    owner, _, name = subject.rpartition(".")
    return _OPTIONS.get(subject) or flag_of(owner, name) or "--" + name.replace("_", "-")
