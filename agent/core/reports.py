"""Builds the reports on a try."""

from pilot.model import messages as m

from .execution import Execution, Result
from .limits import ran_out_of_memory, was_killed


def started(execution: Execution, ready: bool = False) -> m.Started:
    """`ready` says that an actor's constructor has returned."""
    waits = execution.blocked_by and _printable(f"waits for {execution.blocked_by}")
    return m.Started(*execution.key, execution.started, execution.booking.place, waits, ready=ready)


def ended(execution: Execution, cause: m.Cause, reason: str | None, result: Result, time: float) -> m.Ended:
    reason, outcome = reason and _printable(reason), result.outcome
    report = m.Ended(*execution.key, execution.started, time, execution.booking.place, cause, outcome, reason)
    if cause is m.Cause.FAILED or (cause is m.Cause.INTERRUPTED and execution.profile.actor is not None):
        report.crashed = result.crashed
        report.out_of_memory = ran_out_of_memory(execution, reason, outcome.exit_code)
        if reason and was_killed(execution, outcome.exit_code):
            report.reason = f"{reason} (probably out of memory)"
    report.reused = result.reused
    return report


def _printable(text: str) -> str:
    """A file name in the text may not be UTF-8, which a report must be."""
    return text.encode(errors="backslashreplace").decode()
