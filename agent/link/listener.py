"""Waits for the service's notices on a thread, so that an agent on another host need not poll for its orders."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec import DecodeError

from pilot.model.errors import DatabaseError, StoreLost
from pilot.store.notices import Notice, listen
from pilot.store.session_store import SessionStore

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, store: SessionStore, agent: str, seconds: float, wake: Callable[[], object]) -> None:
        """One read blocks for `seconds`. `wake` is called when there is news."""
        self.is_open = False  # While it is False, the agent must poll.
        self.stopped = False
        self.notices: deque[Notice | None] = deque()  # None says that notices may have been missed.
        self._store, self._agent, self._seconds, self._wake = store, agent, seconds, wake
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start to listen, unless that has been done."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="notices", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        pause = 0.1
        while not self.stopped:
            try:
                for notice in listen(self._store.backend, self._store.uid, self._agent, self._seconds):
                    if self.stopped:
                        return
                    self.notices.append(notice)
                    self.is_open, pause = True, pause if notice is None else 0.1
                    self._wake()
            except (StoreLost, DecodeError):  # The agent's own reads of the journal will meet the cause.
                return
            except DatabaseError as error:
                log.debug("%s", error)
            finally:
                self.is_open = False
                self._wake()
            time.sleep(pause := min(2 * pause, self._seconds))
