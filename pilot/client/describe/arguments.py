"""Arguments that take one item or many: one item gives one result, and an iterable or None gives a list."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pilot.model.errors import BadParameter

T = TypeVar("T")


def is_single(given: object) -> bool:
    """Whether this is one item. Text, dicts and descriptions count as one, although they are iterable."""
    described = isinstance(given, str | bytes | Mapping) or hasattr(given, "model_fields_set")
    return given is not None and (described or not isinstance(given, Iterable))


def as_list(given: Any) -> list[Any]:
    """The items as a list. None counts as one item."""
    return [given] if is_single(given) or given is None else list(given)


def uids_of(given: object, kind: str) -> list[str]:
    """The uids of one or many handles or uids. `kind` names what was expected, for the error."""
    uids = [getattr(each, "uid", each) for each in as_list(given)]
    if wrong := [uid for uid in uids if not (isinstance(uid, str) and (uid.isascii() or uid.isprintable()))]:
        raise BadParameter(f"Expected a {kind} or its uid, not {wrong[0]!r:.80}.")
    return uids


def like(given: object, found: list[T]) -> Any:
    """The only result if `given` was one item, or else the list."""
    return found[0] if is_single(given) else found
