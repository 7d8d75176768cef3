"""Classes that travel by value. Loading one never changes a class that this process has defined itself."""

import hashlib
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from .scope import scope


class _Identity(NamedTuple):
    """What tells a class from others in every process that has a copy of it."""

    token: str
    name: str | None  # Only a class at the top of the script has one.
    shape: bytes


_identities: WeakKeyDictionary[type, _Identity] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_empty: WeakSet[type] = WeakSet()  # made by a load that has yet to give them their members
_kept: WeakSet[type] = WeakSet()  # their members no longer follow the script


def keep_members() -> None:
    """Let no later call reset the classes that this worker has loaded so far."""
    _kept.update(_classes.values())


def reduce_class(kind: type, reduced: tuple[Any, ...], in_call: bool) -> tuple[Any, ...]:
    """Wrap cloudpickle's way to make a class and then fill it, which on its own would overwrite the original."""
    make, args, members, _, _, fill = reduced
    if (identity := _identities.get(kind)) is None:
        name = kind.__name__ if _in_script(kind.__name__) is kind else None
        identity = _remember(kind, _Identity(os.urandom(12).hex(), name, _shape(kind)))
    return _find_or_make, (tuple(identity), in_call, make, args), (fill, members, in_call), None, None, _fill


def _find_or_make(fields: tuple[Any, ...], in_call: bool, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    identity = _Identity(*fields)
    if (known := _classes.get(identity.token)) is not None:
        return _latest_definition(known, identity) if scope.cached else known
    # A result of an earlier run of the script, such as a cached one, is of this run's class if that is the same.
    if not in_call and isinstance(own := _in_script(identity.name), type) and _shape(own) == identity.shape:
        return own
    _remember(made := make(*args), identity)
    _empty.add(made)
    return made


def _latest_definition(known: type, identity: _Identity) -> type:
    """A cell that is run again makes an equal class, and a plain call would now return objects of that one."""
    own = _in_script(identity.name)
    if own is known or not isinstance(own, type) or _shape(own) != identity.shape:
        return known
    old, new = ({name: it for name, it in vars(each).items() if type(it) in _PRINTABLE} for each in (known, own))
    return own if old == new else known


def _fill(kind: type, state: tuple[Callable[[type, Any], object], Any, bool]) -> None:
    fill, members, in_call = state
    if kind in _kept:
        return
    if in_call and scope.class_fills is not None:  # a worker's copy follows the script, whose class may have changed
        scope.class_fills.append(lambda: fill(kind, members))
    elif kind not in _empty:
        return
    _empty.discard(kind)
    fill(kind, members)


def _remember(kind: type, identity: _Identity) -> _Identity:
    _identities[kind], _classes[identity.token] = identity, kind
    return identity


def _in_script(name: str | None) -> object:
    return vars(sys.modules["__main__"]).get(name or "")


def _shape(kind: type) -> bytes:
    """A digest of a class's bases, member names and methods' code, which is the same in every run of a script."""
    parts: list[object] = [[base.__qualname__ for base in kind.__bases__], list(vars(kind).get("__annotations__", ()))]
    for name, member in sorted(vars(kind).items()):
        if isinstance(function := getattr(member, "__func__", member), FunctionType):
            code = function.__code__
            parts.append((name, code.co_code, code.co_names, [it for it in code.co_consts if type(it) in _PRINTABLE]))
        elif not name.startswith("_"):
            parts.append(name)
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).digest()


_PRINTABLE = (int, float, str, bytes)
