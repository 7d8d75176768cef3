"""The object that an actor's worker holds from its constructor until the worker exits."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from pilot.values import worker_state

from .protocol import CONSTRUCTOR
from .script import Script

if TYPE_CHECKING:
    import asyncio


class Instance:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._object: object = None
        self._loop: asyncio.Runner | None = None
        # The actor's other threads may wait across calls, when there would be no call to take the cores back for.
        lend, main = worker_state.lender, threading.main_thread()
        worker_state.lender = lambda: lend() if threading.current_thread() is main else contextlib.nullcontext()

    def callable(self, method: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for a unit. `function` is the one that came with it, which for the constructor is the class."""
        return partial(self._construct, function) if method == CONSTRUCTOR else partial(self._call, method)

    def close(self) -> None:
        """Drop the object while the modules that its `__del__` may use are still whole."""
        if self._loop is not None:
            self._loop.close()
        self._object = None

    def _construct(self, kind: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self._script.construct(lambda: setattr(self, "_object", kind(*args, **kwargs)))

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        value = getattr(self._object, method)(*args, **kwargs)
        if not isinstance(value, CoroutineType):
            return value
        if self._loop is None:  # One loop serves all calls, since connections and locks belong to their loop.
            import asyncio

            self._loop = asyncio.Runner()
        return self._loop.run(value)
