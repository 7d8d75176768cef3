"""What has gone wrong in the background of one connection, kept until the script can be told."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from pilot.model.errors import DatabaseError, IncorrectState, PilotException, StoreLost

log = logging.getLogger("pilot")
REMINDER_INTERVAL = 60.0
_RESTART_SECONDS = 4.0


class Health:
    """An outage is only logged. The loss of the store or of a thread is final, and `check` raises it from then on."""

    def __init__(self, session: str, restarts: bool = False) -> None:
        """With `restarts`, a short outage is routine, as when a managed server opens its port to other hosts."""
        self._session, self._quiet_seconds = session, _RESTART_SECONDS if restarts else 0.0
        self.wake_waits: Callable[[], None] = lambda: None
        self.failure: PilotException | None = None
        self.reported = False  # Whether a call has raised the failure.
        self._outage_began: float | None = None
        self._reminded_at: float | None = None

    def check(self) -> None:
        if (failure := self.failure) is not None:
            self.reported = True
            raise type(failure)(*failure.args) from failure.__cause__

    def raise_lost(self, error: StoreLost) -> NoReturn:
        """For a call that finds the store lost before any background thread does."""
        self.failure, self.reported = self.failure or error, True
        raise error

    def start_thread(self, name: str, run: Callable[[], None]) -> threading.Thread:
        """Start a daemon thread whose death becomes the failure."""

        def guarded() -> None:
            try:
                run()
            except BaseException as error:
                self.fail(error)

        (thread := threading.Thread(target=guarded, name=name, daemon=True)).start()
        return thread

    def fail(self, error: BaseException) -> PilotException:
        """Record the error that ends the current thread, and return what calls will raise."""
        if self.failure is None:
            if isinstance(error, StoreLost):
                self.failure = error
            else:
                advice = "If Pilot was reinstalled meanwhile, restart the script. " * isinstance(error, ImportError)
                failure = IncorrectState(
                    f"The background thread {threading.current_thread().name} has died of {type(error).__name__}: "
                    f"{error}. {advice}What was stored goes on; Session(uid={self._session!r}) reconnects to it."
                )
                failure.__cause__, self.failure = error, failure
            log.error("%s", self.failure, exc_info=self.failure.__cause__)
        self.wake_waits()
        return self.failure

    def note_outage(self, error: DatabaseError) -> None:
        """Say that the store cannot be used: once, and then every minute."""
        now = time.monotonic()
        if (began := self._outage_began) is None:
            began = self._outage_began = now
        if (reminded_at := self._reminded_at) is None:
            if now - began >= self._quiet_seconds:
                self._reminded_at = now
                log.warning("%s Still trying.", error)
        elif now - reminded_at >= REMINDER_INTERVAL:
            self._reminded_at = reminded_at + (now - reminded_at) // REMINDER_INTERVAL * REMINDER_INTERVAL
            log.warning("%s Still trying, after %.0f s.", error, now - began)

    def note_recovery(self) -> None:
        began, was_told = self._outage_began, self._reminded_at is not None
        self._outage_began = self._reminded_at = None
        if began is not None and was_told:
            log.warning("The store can be used again, after %.0f s.", time.monotonic() - began)
