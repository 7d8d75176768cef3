"""Lets workers use the script's `multiprocessing` queues, locks and values, which only a child process can inherit.

A thread of the script serves them, and a worker gets a proxy. So they work on the script's host, while the script runs.
"""

import ctypes
import functools
import operator
import os
import threading
from multiprocessing.managers import BaseManager, BaseProxy, Token
from typing import Any, Self

_MODULES = frozenset(f"multiprocessing.{name}" for name in ("queues", "synchronize", "sharedctypes"))
# `get_obj` is left out, since a write to the copy that it would return would be lost.
_METHODS = (
    *("put", "put_nowait", "get", "get_nowait", "qsize", "empty", "full", "task_done", "join"),
    *("acquire", "release", "get_value", "set", "clear", "is_set", "wait", "notify", "notify_all", "reset", "abort"),
)


class SharedObject(BaseProxy):
    """Stands for an object of the script. Each thread has its own connection, so locks keep their owners."""

    _exposed_ = (*_METHODS, "__getattribute__", "__setattr__", "__getitem__", "__setitem__", "__len__")

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"A worker's proxy for a multiprocessing object has no {name!r}.")
        return lambda *args, **kwargs: self._call(name, *args, **kwargs)

    def __enter__(self) -> Any:
        return self._call("acquire")

    def __exit__(self, *details: object) -> None:
        self._call("release")

    def __getitem__(self, index: object) -> Any:
        return self._call("__getitem__", index)

    def __setitem__(self, index: object, value: object) -> None:
        self._call("__setitem__", index, value)

    def __len__(self) -> int:
        return int(self._call("__len__"))

    def __bool__(self) -> bool:
        return True

    @property
    def value(self) -> Any:
        return self._call("__getattribute__", "value")

    @value.setter
    def value(self, value: object) -> None:
        self._call("__setattr__", "value", value)

    def get_lock(self) -> Self:
        return self

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._callmethod(name, args, kwargs)


class _Owner(BaseManager):
    pass


_Owner.register("shared", lambda value: value, SharedObject)


def with_proxies(value: Any) -> Any:
    """`value`, with a proxy for each such object that it is or that its tuples, lists and dicts hold."""
    if (kind := type(value)).__module__ in _MODULES and not isinstance(value, ctypes.Array):
        server = _server(os.getpid())
        uid, _ = server.create(None, "shared", value)
        proxy = SharedObject(Token("shared", server.address, uid), "pickle")
        server.decref(None, uid)  # The proxy has counted its own reference.
        return proxy
    if kind not in (tuple, list, dict):
        return value
    old = list(value.values()) if kind is dict else value
    new = list(map(with_proxies, old))
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)


@functools.cache
def _server(pid: int) -> Any:
    """`serve_forever` would take this process for a manager's, and reset its standard streams."""
    server: Any = _Owner().get_server()
    server.stop_event = threading.Event()
    threading.Thread(target=server.accepter, name="pilot-shared-objects", daemon=True).start()
    return server
