"""When an execution has passed its timeout or memory limit, must checkpoint, or is due for a memory sample."""

import re

from pilot.model.fit import checkpoint_notice, format_size

from .execution import Execution

_FAST_SAMPLING = 0.2  # This interval holds while any execution has a memory limit or has not been sampled.
_SLOW_SAMPLING = 2.0
_SIGKILL_EXIT_CODES = (-9, 128 + 9)
# A failure's reason ends in the exception, or in the last line of stderr. PyTorch's OutOfMemoryError is about a GPU.
_NO_MEMORY = re.compile(
    r"above its memory_limit|(raised|:) [\w.]*(?<!OutOf)MemoryError(:|$)|java\.lang\.OutOfMemoryError|std::bad_alloc"
    r"|(Cannot|cannot|can't) allocate (memory|vector)"
)


class Limits:
    def __init__(self, began: float, ends: float | None) -> None:
        """The agent runs units from `began` until `ends`, which is None without a wall time."""
        self._began, self._ends = began, ends
        self._sampled = began

    def checkpoint_due(self, execution: Execution, now: float) -> bool:
        ends = self._ends
        return ends is not None and now >= ends - checkpoint_notice(execution.profile, ends - self._began)

    def take_sample(self, alive: list[Execution], now: float) -> list[Execution]:
        """Return `alive` if their memory is to be sampled now, and otherwise nothing."""
        limited = any(each.settings.memory_limit for each in alive)
        unsampled = any(not each.peak_memory and now - each.started > _FAST_SAMPLING for each in alive)
        if not alive or now - self._sampled < (_FAST_SAMPLING if limited or unsampled else _SLOW_SAMPLING):
            return []
        self._sampled = now
        return alive


def over_timeout(execution: Execution, now: float) -> str | None:
    """The reason to stop it, if it has run for too long."""
    timeout = execution.settings.timeout
    if timeout is not None and now - execution.started > timeout:
        return f"it ran longer than its timeout of {timeout:g} s"
    return None


def over_memory_limit(execution: Execution, used: int) -> str | None:
    """The reason to stop it, if it uses too much memory."""
    limit = execution.settings.memory_limit
    if limit is not None and used > limit:
        return f"it used {format_size(used)}, above its memory_limit of {format_size(limit)}"
    return None


def was_killed(execution: Execution, exit_code: int | None) -> bool:
    """The OOM killer, the machine's or a cgroup's, shows only as a SIGKILL that the agent did not send."""
    return execution.stopped_for is None and exit_code in _SIGKILL_EXIT_CODES


def ran_out_of_memory(execution: Execution, reason: str | None, exit_code: int | None) -> bool:
    """Whether a try failed for lack of memory."""
    return was_killed(execution, exit_code) or _NO_MEMORY.search(reason or "") is not None
