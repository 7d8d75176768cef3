"""Reads the values of `--set` and `--pilot-set`, which give any description field as FIELD=VALUE."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pilot import BadParameter
from pilot.frontend import suggest

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOT_OPTIONS = ("executable", "arguments", "command", "function", "args", "kwargs")


def assigned(
    flag: str, texts: Iterable[str], defaults: Mapping[str, Any], by_flags: Mapping[str, Any]
) -> dict[str, Any]:
    """The unchecked fields of `texts`, and those in `by_flags`. `defaults` tells which fields hold lists or dicts."""
    fields = dict(by_flags)
    for text in texts:
        given, equals, value = text.partition("=")
        if not (equals and (name := given.strip().replace("-", "_"))):
            raise BadParameter(f"{flag} takes FIELD=VALUE, not {text!r}.")
        if name not in defaults:
            choices = [each for each in defaults if each not in _NOT_OPTIONS]
            raise BadParameter(f"{flag}: there is no field {name!r}. {suggest(name, choices)}")
        if name in _NOT_OPTIONS:
            raise BadParameter(f"{flag} cannot set {name}. Write the command after the options.")
        default, found = defaults[name], _value(f"{flag} {name}", value, defaults[name], name == "gpus")
        if name in by_flags or (name in fields and not isinstance(default, list | dict)):
            raise BadParameter(f"{flag} {name} is given twice, or has an option of its own too. Keep one.")
        if isinstance(default, list):
            fields[name] = [*fields.get(name, ()), *found]
        else:
            fields[name] = fields.get(name, {}) | found if isinstance(default, dict) else found
    return fields


def _value(what: str, text: str, default: Any, may_be_list: bool) -> Any:
    if isinstance(default, bool):
        return _TRUTHS.get(text.lower(), text)
    found: Any = text
    if (may_be_list or isinstance(default, list | dict)) and text.startswith(("[", '{"')):
        with contextlib.suppress(ValueError):  # A shell line may begin with a bracket too.
            found = json.loads(text)
    if isinstance(default, list):
        return found if isinstance(found, list) else [found]
    if isinstance(default, dict) and not isinstance(found, dict):
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise BadParameter(f"{what} takes NAME=VALUE or a JSON object, not {text!r}.")
        return {key: value}
    return found
