"""Parses the forms of a staging directive into one."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pilot.model.errors import suggest
from pilot.model.states import Action
from pilot.staging.local import SHARED_AREA

_KEYS = ("source", "target", "action")
_IGNORED_KEYS = ("flags", "priority")  # RADICAL-Pilot's keys. Pilot always makes parent folders.


class UnitFile(NamedTuple):
    """A file in another unit's sandbox, as `unit.file(name)` gives it."""

    unit: str
    name: str


def parse_directives(value: object) -> list[dict[str, Any]]:
    """One or many directives as dicts with `source`, `target` and `action`. Raises ValueError."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | UnitFile)
    given: Any = value if several else [] if value == "" else [value]
    return [_directive(one) for each in given for one in _split_sources(each)]


def _split_sources(value: object) -> list[object]:
    """One directive for each source, if a dict lists several. It then needs as many targets, or none."""
    if not isinstance(value, Mapping) or not isinstance(sources := value.get("source"), list):
        return [value]
    targets = value.get("target") or [None] * len(sources)
    if not isinstance(targets, list) or len(targets) != len(sources):
        raise ValueError(f"a list of {len(sources)} sources needs a list of as many targets, or none")
    return [{**value, "source": source, "target": target} for source, target in zip(sources, targets, strict=True)]


def _directive(value: object) -> dict[str, Any]:
    if isinstance(value, str) and (">" in value or "<" in value):
        arrow = ">" if ">" in value else "<"
        if value.count(">") + value.count("<") != 1:
            raise ValueError(f"{value!r} has several arrows; write it as {{'source': ..., 'target': ...}}")
        source, target = [side.strip() for side in value.split(arrow)][:: 1 if arrow == ">" else -1]
        value = {"source": source, "target": target}
    fields = dict(value) if isinstance(value, Mapping) else {"source": value}
    for key in fields:
        if key not in (*_KEYS, *_IGNORED_KEYS):
            raise ValueError(f"a directive has no key {key!r}. {suggest(str(key), _KEYS)}")
    found = fields.get("source")
    origin = found if isinstance(found, UnitFile) else _path(found, "source")
    name = posixpath.basename((origin.name if isinstance(origin, UnitFile) else origin).rstrip("/"))
    if fields.get("target") is None and name in ("", "..", "staging:"):
        raise ValueError(f"{found!r} ends in no name, so it needs a target")
    destination = _path(name if fields.get("target") is None else fields["target"], "target")
    actions = {action.lower(): action for action in Action}
    if (action := actions.get(str(fields.get("action") or Action.TRANSFER).lower())) is None:
        raise ValueError(f"there is no action {fields['action']!r}. Choose from: {', '.join(Action)}")
    return {"source": origin, "target": destination, "action": action}


def _path(value: object, role: str) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)) or "\0" in text:
        raise ValueError(f"a directive's {role} must be a path, not {value!r}")
    if text.startswith("file://"):
        url = urlsplit(text)
        if url.netloc not in ("", "localhost"):
            raise ValueError(f"{text!r} names another host; write file:///absolute/path")
        return unquote(text.removeprefix(f"file://{url.netloc}"), errors="surrogateescape")
    if "://" in text and not text.startswith(SHARED_AREA):
        raise ValueError(f"{text!r} is not a path, a file:// URL or {SHARED_AREA}name")
    return text
