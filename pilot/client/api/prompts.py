"""Tells the user of a notebook or a Python prompt which units go on after an interrupt."""

import sys
from collections.abc import Callable
from typing import Any


def is_interactive() -> bool:
    """Whether this process is a notebook's kernel or has a prompt."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or _shell() is not None


def after_each_interrupt(explain: Callable[[], None]) -> None:
    """Have `explain` called whenever an interrupt ends a cell or a statement at the prompt.

    By then every `with` block inside the statement has ended, and has said what became of its own Session.
    """
    if explain in _registered or not is_interactive():
        return
    _registered.add(explain)
    if (shell := _shell()) is not None:
        from asyncio import CancelledError  # IPython has loaded it. An interrupt raises it in a cell with `await`.

        def after_cell(result: Any) -> None:
            error = result and (result.error_in_exec or result.error_before_exec)
            if isinstance(error, KeyboardInterrupt | CancelledError):
                explain()

        shell.events.register("post_run_cell", after_cell)
        return
    show = sys.excepthook

    def show_and_explain(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        show(kind, error, trace)
        if isinstance(error, KeyboardInterrupt):
            explain()

    sys.excepthook = show_and_explain


_registered: set[Callable[[], None]] = set()


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
