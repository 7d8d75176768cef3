"""Lets IPython's autoreload update a task as it updates a function."""

import sys
from typing import Any


def follow_reloads(task_type: type) -> None:
    """Add a rule for tasks, if autoreload is in use. Without it, `from module import a_task` keeps the old code."""
    extension: Any = sys.modules.get("IPython.extensions.autoreload")
    rules = getattr(extension, "UPDATE_RULES", None)
    if rules is not None and not any(update is _update for _, update in rules):
        rules.append((lambda old, new: isinstance(old, task_type) and isinstance(new, task_type), _update))


def _update(old: Any, new: Any) -> None:
    # Copies that `with_options` has made still hold the old function.
    sys.modules["IPython.extensions.autoreload"].update_generic(old.function, new.function)
    vars(old).update(vars(new))
