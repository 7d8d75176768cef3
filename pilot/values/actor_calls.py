"""What is stored as the function of an actor's calls. Stored pickles hold its module path and name."""

from typing import NoReturn

from pilot.model.errors import IncorrectState


def call_method(*args: object, **kwargs: object) -> NoReturn:
    """It only carries the script's settings and what the arguments refer to. The worker calls the method instead."""
    raise IncorrectState("This stands for a method of an actor, and runs only there. Call it through the actor.")
