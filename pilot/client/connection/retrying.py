"""A back end whose calls are retried through a short outage, so that no caller has to handle one."""

from collections.abc import Callable
from typing import Any, cast

from pilot.store.backends.base import Backend


class _Retrying:
    def __init__(self, backend: Backend, retry: Callable[[Callable[[], Any]], Any]) -> None:
        self._backend, self._retry = backend, retry

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._backend, name)
        return lambda *arguments, **options: self._retry(lambda: method(*arguments, **options))


def retrying(backend: Backend, retry: Callable[[Callable[[], Any]], Any]) -> Backend:
    """Send every call through `retry`. That is safe because all store calls of an open Session are idempotent."""
    return cast(Backend, _Retrying(backend, retry))
