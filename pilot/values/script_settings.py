"""The settings of the script's interpreter that change what a call does, and how a worker takes them on."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from . import library_settings
from .own_modules import is_installed

_Filter = tuple[str, str, str, str, int]  # The parts are the action, message, category, module and line.


class ScriptSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """Part of the stored format: a new field has a default."""

    argv: list[bytes]
    path_before: list[bytes]  # These folders of the user's come before the standard library in `sys.path`.
    path_after: list[bytes]
    recursion_limit: int
    warning_filters: list[_Filter]
    log_levels: dict[str, int] = {}  # The keys are loggers' names, and the root's is empty.
    log_formats: dict[str, str] = {}  # Only the loggers that have a handler are here.
    decimal: tuple[int, str] | None = None  # The parts are the precision and the rounding.
    float_errors: dict[str, str] = {}  # This is `numpy.geterr()`, or empty for NumPy's default.
    private: bytes | None = None  # This file has the script's environment, which never enters the store.
    libraries: dict[str, library_settings.Changes] = {}


_NUMPY_DEFAULT = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# Comparing `os.environ` itself would decode every item.
raw_environment: dict[bytes, bytes] = vars(os.environ)["_data"]


class SettingsWatch:
    """Tells in a few microseconds whether the settings, or the environment, have changed since it was made."""

    def __init__(self) -> None:
        self._copies = sys.argv.copy(), sys.path.copy(), list(warnings.filters), raw_environment.copy()
        self._numbers = len(sys.modules), sys.getrecursionlimit()
        self._others: list[tuple[Callable[[], object], object]] = [
            (look, look()) for name, look in (("decimal", _decimal), ("numpy", _float_errors)) if name in sys.modules
        ]
        if library_settings.any_loaded():
            self._others.append((library_settings.changed_settings, library_settings.changed_settings()))
        # Setting any logger's level empties the root's cache of levels, so the loggers need not be walked.
        self._root: Any = getattr(sys.modules.get("logging"), "root", None)
        self._levels = {} if self._root is None else vars(self._root)["_cache"]
        self._mark, self._handlers = self._levels.setdefault(-1, object()), list(getattr(self._root, "handlers", ()))

    def holds(self) -> bool:
        """False too once a module has been imported, which may have brought settings of its own."""
        if self._copies != (sys.argv, sys.path, warnings.filters, raw_environment):
            return False
        if self._numbers != (len(sys.modules), sys.getrecursionlimit()) or self._levels.get(-1) is not self._mark:
            return False
        for look, seen in self._others:
            if look() != seen:
                return False
        return self._root is None or self._root.handlers == self._handlers


def capture(argv: list[str], private: bytes | None) -> ScriptSettings:
    """This interpreter's settings."""
    levels, formats = _logging()
    return ScriptSettings(
        list(map(os.fsencode, argv)),
        *own_path(),
        sys.getrecursionlimit(),
        [
            (action, _pattern(message), f"{kind.__module__}.{kind.__qualname__}", _pattern(module), line)
            for action, message, kinds, module, line in warnings.filters
            for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        ],
        levels,
        formats,
        _decimal(),
        _float_errors(),
        private,
        library_settings.changed_settings(),
    )


def affecting_results() -> dict[str, object]:
    """The settings that can change a call's outcome whatever its code says, where they are not Python's defaults."""
    raising = sorted(name for name, action in _float_errors().items() if action == "raise")
    found = {"optimize": sys.flags.optimize, "decimal": _decimal(), "float_errors": raising}
    return {name: value for name, value in [*found.items(), *library_settings.changed_settings().items()] if value}


def own_path() -> tuple[list[bytes], list[bytes]]:
    """The user's folders in `sys.path`, before and after the standard library. The other side has its own libraries."""
    before: list[bytes] = []
    after: list[bytes] = []
    side = before
    for entry in (os.path.abspath(each) for each in sys.path if isinstance(each, str)):
        if entry == os.path.dirname(os.__file__):
            side = after
        elif not is_installed(entry) and os.path.exists(entry):
            side.append(os.fsencode(entry))
    return before, after


def _pattern(given: re.Pattern[str] | str | None) -> str:
    return f"{re.escape(given)}\\Z" if isinstance(given, str) else "" if given is None else given.pattern


def _logging() -> tuple[dict[str, int], dict[str, str]]:
    levels: dict[str, int] = {}
    formats: dict[str, str] = {}
    if (logging := sys.modules.get("logging")) is not None:
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.copy().items()]:
            if level := getattr(logger, "level", 0):
                levels[name] = level
            for handler in getattr(logger, "handlers", ()):
                if not isinstance(handler, logging.NullHandler):
                    percent_style = type(style := getattr(handler.formatter, "_style", None)) is logging.PercentStyle
                    formats.setdefault(name, vars(style)["_fmt"] if percent_style else "%(message)s")
        levels[""] = logging.root.level
    # A library's logger gets its handler when the library is imported, so it needs none from here.
    installed = [name for name in formats if is_installed(getattr(sys.modules.get(name), "__file__", None) or "")]
    return levels, {name: text for name, text in formats.items() if name not in installed}


def _decimal() -> tuple[int, str] | None:
    try:
        context = sys.modules["decimal"].getcontext()
    except (KeyError, AttributeError):
        return None
    return None if context.prec == 28 and context.rounding == "ROUND_HALF_EVEN" else (context.prec, context.rounding)


def _float_errors() -> dict[str, str]:
    found = numpy.geterr() if hasattr(numpy := sys.modules.get("numpy"), "geterr") and numpy else _NUMPY_DEFAULT
    return {} if found == _NUMPY_DEFAULT else found


def changeable_by_imports() -> dict[str, object]:
    """The present state of the settings that a module may change while it is imported."""
    levels = {f"level of {name}": level for name, level in _logging()[0].items()}
    numerical = {"decimal": _decimal(), "numpy": _float_errors(), "libraries": library_settings.changed_settings()}
    return {"warnings": list(warnings.filters), **numerical, **levels}


class SettingsFollower:
    """Gives a worker the script's settings. What a call has changed lasts until the script changes that setting."""

    def __init__(self) -> None:
        self._path = sys.path.copy()
        self._early = self._late = ScriptSettings([], [], [], sys.getrecursionlimit(), [], {"": 30})
        self._handlers: dict[str, Any] = {}

    def before_imports(self, new: ScriptSettings) -> None:
        """Take on the settings that importing the user's modules depends on."""
        old, self._early = self._early, new
        if new.argv != old.argv:
            sys.argv[:] = map(os.fsdecode, new.argv)
        if (new.path_before, new.path_after) != (old.path_before, old.path_after):
            sys.path[:] = *map(os.fsdecode, new.path_before), *self._path, *map(os.fsdecode, new.path_after)
        if new.recursion_limit != old.recursion_limit:
            sys.setrecursionlimit(max(new.recursion_limit, 100))  # The worker itself needs some frames.

    def after_imports(self, new: ScriptSettings, before: dict[str, object] | None) -> None:
        """Take on the other settings. As in the script, they overrule what a module has set while it was imported.

        `before` is what `changeable_by_imports` gave, or None if nothing was imported since.
        """
        old, self._late = self._late, new
        after = {} if before is None else changeable_by_imports()
        changed = {name for name, value in after.items() if before and before.get(name, 0) != value}
        if "warnings" in changed or new.warning_filters != old.warning_filters:
            warnings.resetwarnings()
            for action, message, kind, module, line in new.warning_filters:
                warnings.filterwarnings(action, message, _Named(kind, (Warning,), {}), module, line, append=True)  # type: ignore[arg-type]
        if new.log_levels and (new.log_levels, new.log_formats) != (old.log_levels, old.log_formats):
            self._follow_logging(old, new)
        for name, level in new.log_levels.items() if changed else ():
            if f"level of {name}" in changed:
                sys.modules["logging"].getLogger(name).setLevel(level)
        if new.decimal != old.decimal or "decimal" in changed:
            import decimal

            decimal.getcontext().prec, decimal.getcontext().rounding = new.decimal or (28, decimal.ROUND_HALF_EVEN)
        if new.float_errors != old.float_errors or "numpy" in changed:
            __import__("numpy").seterr(**(new.float_errors or _NUMPY_DEFAULT))
        if new.libraries != old.libraries or "libraries" in changed:
            library_settings.take_on(new.libraries)

    def _follow_logging(self, old: ScriptSettings, new: ScriptSettings) -> None:
        import logging  # Most workers never need it, and start sooner without it.

        for name in old.log_levels.keys() | new.log_levels.keys():
            logging.getLogger(name).setLevel(new.log_levels.get(name, logging.NOTSET))
        for name, handler in self._handlers.items():
            logging.getLogger(name).removeHandler(handler)
        self._handlers = {name: logging.StreamHandler() for name in new.log_formats}
        for name, handler in self._handlers.items():
            handler.setFormatter(logging.Formatter(new.log_formats[name], validate=False))
            handler.addFilter(partial(_lacks_own_console, logging.getLogger(name)))
            logging.getLogger(name).addHandler(handler)


def _lacks_own_console(logger: Any, record: object) -> bool:
    """A module may give a logger a console handler when it is imported, and then each line would show twice."""
    return sum(getattr(each, "stream", None) in (sys.stdout, sys.stderr) for each in logger.handlers) < 2


class _Named(type):
    """Stands for the warning category of its name, so that a filter need not import the library that defines it."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(f"{each.__module__}.{each.__qualname__}" == cls.__name__ for each in subclass.__mro__)
