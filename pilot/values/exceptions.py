"""Pickles an exception with its type, text, fields, causes and traceback.

Plain pickle calls the class with the exception's `args`, which fails or garbles the text for a class whose
constructor takes something else.
"""

import contextlib
from types import MemberDescriptorType
from typing import Any, cast

_CHAIN = ("__cause__", "__context__", "__suppress_context__", "__traceback__")


def reduce_exception(error: BaseException) -> tuple[Any, ...]:
    kind = type(error)
    # The cause goes before `__suppress_context__`, since setting it changes that.
    fields = {name: getattr(error, name) for name in _CHAIN}
    if _has_own_reduce(kind):
        make, args, *state = cast(tuple[Any, ...], error.__reduce_ex__(5))
        return _with_own_reduce, (make, args, state[0] if state else None), ({}, fields), None, None, _set_fields
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins" and issubclass(each, BaseException))
    group = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    fields = {"args": error.args} | _slots(error) | fields
    return _without_constructor, (base, kind, group), (vars(error), fields), None, None, _set_fields


def _has_own_reduce(kind: type) -> bool:
    ours = (each for each in kind.__mro__ if each.__module__ != "builtins")
    return any(name in vars(each) for each in ours for name in ("__reduce__", "__reduce_ex__"))


def _slots(error: BaseException) -> dict[str, Any]:
    """The fields that are not in `__dict__`, such as `errno` and `lineno`."""
    found = {}
    for kind in type(error).__mro__:
        for name in (name for name, member in vars(kind).items() if type(member) is MemberDescriptorType):
            # A built-in field reads as None when it is unset, but setting it to None would show in the text.
            if hasattr(error, name) and (getattr(error, name) is not None or kind.__module__ != "builtins"):
                found[name] = getattr(error, name)
    if isinstance(error, AttributeError):
        found.pop("obj", None)  # This is the whole object that lacked the attribute.
    return found


def _without_constructor(base: type[BaseException], kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    try:
        return base.__new__(kind, *args)
    except TypeError:  # A compiled class insists on its own `__new__`.
        return kind.__new__(kind, *args)


def _with_own_reduce(make: Any, args: tuple[Any, ...], state: Any) -> Any:
    error = make(*args)
    if state is not None:
        error.__setstate__(state)
    return error


def _set_fields(error: BaseException, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    vars(error).update(state[0])
    for name, value in state[1].items():
        with contextlib.suppress(AttributeError):  # A read-only field has been set by `__new__`.
            object.__setattr__(error, name, value)
