"""One question to a batch system serves all the pilots that a process watches there."""

import threading
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from pilot.launchers.base import JobStatus


class Answer(NamedTuple):
    asked: frozenset[str]
    states: dict[str, JobStatus]
    problem: str | None = None  # Why the system could not be asked.


class Listing:
    """Asks the batch system only for a launcher that has had the latest answer, or whose job that answer lacks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: set[str] = set()
        self._latest = Answer(frozenset(), {})

    def answer(self, job: str, previous: Answer | None, ask: Callable[[Collection[str]], Answer]) -> Answer:
        self._jobs.add(job)
        with self._lock:
            if self._latest is previous or job not in self._latest.asked or previous is None:
                self._latest = ask(sorted(self._jobs.copy()))
            return self._latest

    def forget(self, job: str) -> None:
        self._jobs.discard(job)


_listings: dict[Hashable, Listing] = {}


def listing_for(cluster: Hashable) -> Listing:
    return _listings.setdefault(cluster, Listing())
