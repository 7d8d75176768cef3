"""A back end whose calls all pass through one function, so that no caller has to."""

from collections.abc import Callable
from typing import Any, cast

from pilot.store.backends.base import Backend

Runner = Callable[[Callable[[], Any]], Any]


class _Proxy:
    def __init__(self, backend: Backend, run: Runner) -> None:
        self._backend, self._run = backend, run

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._backend, name)
        return lambda *arguments, **options: self._run(lambda: method(*arguments, **options))


def calling_through(backend: Backend, run: Runner) -> Backend:
    """`run` is given each call as a function without arguments, and returns its result."""
    return cast(Backend, _Proxy(backend, run))
