"""Holds the descriptions of a sweep compactly. As dicts, a million would take over a gigabyte."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

PART = 10_000


class Descriptions:
    """Descriptions in parts of `PART`. Each pass over them makes new dicts."""

    def __init__(self, descriptions: Iterable[dict[str, Any]]) -> None:
        self._parts: list[bytes] = []
        self._length, rest = 0, iter(descriptions)
        while part := list(islice(rest, PART)):
            self._parts.append(pickle.dumps(part))
            self._length += len(part)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> dict[str, Any]:
        found: dict[str, Any] = pickle.loads(self._parts[position // PART])[position % PART]
        return found

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (each for part in self.parts() for each in part)

    def parts(self) -> Iterator[list[dict[str, Any]]]:
        return map(pickle.loads, self._parts)
