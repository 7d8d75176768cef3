"""Makes each manager's scheduler: a built-in one in this process, and any other in a process of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pilot.model.records import Manager, Value
from pilot.model.scheduler import Scheduler
from pilot.store.session_store import SessionStore
from pilot.system import plugins

if TYPE_CHECKING:
    from .scheduler_proxy import SchedulerProxy


class SchedulerPlugins:
    def __init__(self, store: SessionStore, wakeup: str, before_loading: Callable[[], None]) -> None:
        """`wakeup` is the uid on which the service listens."""
        self._store, self._wakeup, self._before_loading = store, wakeup, before_loading
        self._proxies: dict[str, tuple[tuple[str, Value | None], SchedulerProxy]] = {}  # by manager

    def make(self, manager: Manager) -> Scheduler:
        self._before_loading()
        name, code = source = manager.scheduler or "", manager.code
        earlier_source, proxy = self._proxies.get(manager.uid, (None, None))
        if proxy is not None and earlier_source != source:
            self._proxies.pop(manager.uid)[1].stop()
            proxy = None
        point = plugins.installed("scheduler").get(name)
        if code is None and point is not None and point.module.startswith("pilot.schedulers."):
            scheduler: Scheduler = point.load()()
            return scheduler
        if proxy is None:
            from .scheduler_proxy import SchedulerProxy  # It loads multiprocessing, and few Sessions need it.

            proxy = SchedulerProxy(name, None if code is None else self._store.blobs.read(code), self._wakeup)
            proxy.set_traits(False, manager.max_pilots)
            self._proxies[manager.uid] = source, proxy
        proxy.start()
        return proxy
