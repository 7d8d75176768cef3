"""A back end whose calls ride out a short outage, so that no caller has to think of it."""

from collections.abc import Callable
from typing import Any, cast

from pilot.store.backends.base import Backend


class _Retrying:
    def __init__(self, backend: Backend, persist: Callable[[Callable[[], Any]], Any]) -> None:
        self._backend, self._persist = backend, persist

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._backend, name)
        return lambda *arguments, **options: self._persist(lambda: method(*arguments, **options))


def retrying(backend: Backend, persist: Callable[[Callable[[], Any]], Any]) -> Backend:
    """Every call goes through `persist`, which may repeat it. All that an open Session does can be repeated."""
    return cast(Backend, _Retrying(backend, persist))
