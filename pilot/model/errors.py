"""The exceptions that Pilot raises."""

from collections.abc import Iterable
from typing import cast


class PilotException(Exception):
    """The base of every error that Pilot raises."""

    def get_message(self) -> str:
        """Return its text."""
        return str(self)

    def get_object(self) -> None:
        """Return None. Scripts for RADICAL-Pilot ask an error for the object that raised it."""

    @property
    def message(self) -> str:
        """Its text, unless a subclass has stored another value under this name."""
        return cast(str, vars(self).get("message", str(self)))

    @message.setter
    def message(self, value: str) -> None:
        vars(self)["message"] = value


class BadParameter(PilotException, ValueError):
    """An argument or field was refused, and nothing was changed."""


class DoesNotExist(BadParameter, KeyError):
    """No object has this uid."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class IncorrectState(PilotException):
    """The object cannot do this now, for example because it is closed."""


class DatabaseError(PilotException):
    """The store cannot be used. A write that raised this may or may not have happened."""

    lasting = False  # whether trying again is pointless until someone acts


class StoreLost(DatabaseError):
    """The store was deleted, replaced or damaged. Every later call raises this too, so a process should leave."""

    lasting = True

    @classmethod
    def gone(cls, store: object, how: str) -> "StoreLost":
        return cls(
            f"The store {store} is gone: {how}. Its Sessions cannot go on. Restore it from a backup and reconnect, "
            "or start a new Session."
        )

    @classmethod
    def damaged(cls, store: object, how: str) -> "StoreLost":
        return cls(
            f"The store {store} is damaged: {how}. Its Sessions cannot go on. Restore it from a backup, or remove it "
            "to start afresh, or set PILOT_DB_URL to another store."
        )


class Stalled(PilotException):
    """A wait can never end. The units stay queued."""


class UnitFailed(PilotException):
    """A result was asked of a unit that failed or was cancelled."""

    def __init__(self, message: str, unit_id: str | None = None) -> None:
        super().__init__(message)
        self.unit_id = unit_id


class InitializerFailed(PilotException):
    """A call has not run, because its worker's initializer raised the exception that is this one's cause."""


class StagingError(PilotException):
    """A file could not be moved."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest right spelling, or else the choices."""
    import difflib  # Every process loads this module, and few need a suggestion.

    known = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {known[nearest[0]]!r}?" if nearest else f"Choose from: {', '.join(known.values())}."
