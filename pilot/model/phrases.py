"""The parts of errors and reasons that name something in Python, which another front end words its own way."""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import NamedTuple, Self


class Topic(StrEnum):
    """What a `Phrase` says."""

    FIELD = auto()
    """The field at fault. The subject is such as "ComputeUnitDescription.memory"."""
    ARGUMENT = auto()
    """The argument at fault. The subject is its name."""
    PILOT_CORES = auto()
    """The cores that a pilot asks for. The subject is their number."""
    NO_LIVE_PILOT = auto()
    """A cause: a UnitManager has no pilot. The subject is its uid."""
    ADD_PILOT = auto()
    """A remedy: add a pilot."""
    ASK_FOR_LESS = auto()
    """A remedy for a unit that fits no pilot."""
    USE_MONGODB = auto()
    """A remedy: use a store that other hosts can reach."""
    LIST_SESSIONS = auto()
    """A remedy: list the store's Sessions."""
    TIMEDELTA = auto()
    """The `timedelta` among the ways to write a duration."""


class Phrase(NamedTuple):
    """A part of a message: its `topic`, its `text` for a Python user, and the `subject` that it is about."""

    topic: Topic
    text: str
    subject: str = ""

    def __str__(self) -> str:
        return self.text


Wording = Callable[[Phrase], str]

# Messages lose their parts when they cross from the service or pass through Pydantic. These phrases have no subject,
# so they are still known by their text. Released services send that same text, so it must not change.
ADD_PILOT = Phrase(Topic.ADD_PILOT, "Add one with add_pilots()")
ASK_FOR_LESS = Phrase(
    Topic.ASK_FOR_LESS,
    "Ask for less, add a pilot that fits, or let such units wait with UnitManager(raise_insufficient=False).",
)
USE_MONGODB = Phrase(Topic.USE_MONGODB, 'Use Session("managed"), or a MongoDB URL')
LIST_SESSIONS = Phrase(Topic.LIST_SESSIONS, "list_sessions() names those that it has.")
TIMEDELTA = Phrase(Topic.TIMEDELTA, " a timedelta,")
_FIXED = (ADD_PILOT, ASK_FOR_LESS, USE_MONGODB, LIST_SESSIONS, TIMEDELTA)


class Phrased(str):
    """A message for Python users that remembers the parts from which it was joined."""

    parts: tuple[str | Phrase, ...]

    def __new__(cls, *parts: str | Phrase) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle it as plain text, which every release can load."""
        return str, (str(self),)


def field_at_fault(description: str, name: str) -> Phrase:
    return Phrase(Topic.FIELD, f"{description}.{name}", f"{description}.{name}")


def argument_at_fault(name: str, suffix: str = " ") -> Phrase:
    """The argument's name, with the `suffix` that parts it from its value."""
    return Phrase(Topic.ARGUMENT, name + suffix, name)


def reword(message: str | BaseException, wording: Wording = str) -> str:
    """The text of an error, warning or reason, with each `Phrase` in it as `wording` puts it."""
    if isinstance(message, BaseException):
        message = next((each for each in message.args if isinstance(each, Phrased)), str(message))
    if isinstance(message, Phrased):
        return "".join(wording(part) if isinstance(part, Phrase) else reword(part, wording) for part in message.parts)
    for phrase in _FIXED:
        if phrase.text in message:
            message = message.replace(phrase.text, wording(phrase))
    return message
