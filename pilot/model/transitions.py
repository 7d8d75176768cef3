"""The legal moves between states. The service checks every change of a unit's or pilot's state against these tables."""

from collections.abc import Mapping
from typing import TypeAlias

from msgspec.structs import asdict

from . import history
from .records import Pilot, Unit
from .states import State

Transitions: TypeAlias = Mapping[State | None, frozenset[State]]
"""The states that may follow each state. The key None stands for a record that is new."""

_ABORTED = (State.FAILED, State.CANCELED)
_BOUND = (State.PENDING_INPUT_STAGING, State.PENDING_EXECUTION)

# A unit can fail in any state in which it waits: the service may learn late that an earlier try lost a node. It can be
# Done without running if it takes the outcome of a cached unit. It returns to Scheduling when it leaves its pilot.
UNIT_TRANSITIONS: Transitions = {
    None: frozenset({State.SCHEDULING}),
    State.SCHEDULING: frozenset({State.UNSCHEDULED, *_BOUND, State.DONE, *_ABORTED}),
    State.UNSCHEDULED: frozenset({*_BOUND, State.DONE, *_ABORTED}),
    State.PENDING_INPUT_STAGING: frozenset({State.STAGING_INPUT, State.SCHEDULING, *_ABORTED}),
    State.STAGING_INPUT: frozenset({State.PENDING_EXECUTION, State.SCHEDULING, *_ABORTED}),
    # A unit that an agent hands back keeps this state while it is unbound, so it too can take a cached outcome.
    State.PENDING_EXECUTION: frozenset({State.ALLOCATING, State.SCHEDULING, State.DONE, *_ABORTED}),
    State.ALLOCATING: frozenset({State.EXECUTING}),
    State.EXECUTING: frozenset({State.PENDING_OUTPUT_STAGING, State.SCHEDULING, State.DONE, *_ABORTED}),
    State.PENDING_OUTPUT_STAGING: frozenset({State.STAGING_OUTPUT, *_ABORTED}),
    State.STAGING_OUTPUT: frozenset({State.SCHEDULING, State.DONE, *_ABORTED}),
    # A unit that has ended moves again only if it is retried or submitted again.
    State.DONE: frozenset({State.SCHEDULING}),
    State.FAILED: frozenset({State.SCHEDULING}),
    State.CANCELED: frozenset({State.SCHEDULING}),
}

# A pilot can be Done before it is Active, since its agents may report and leave before its launcher has answered.
PILOT_TRANSITIONS: Transitions = {
    None: frozenset({State.PENDING_LAUNCH}),
    State.PENDING_LAUNCH: frozenset({State.LAUNCHING}),
    State.LAUNCHING: frozenset({State.PENDING_ACTIVE, State.DONE, *_ABORTED}),
    State.PENDING_ACTIVE: frozenset({State.ACTIVE, State.DONE, *_ABORTED}),
    State.ACTIVE: frozenset({State.DONE, *_ABORTED}),
    State.DONE: frozenset(),
    State.FAILED: frozenset(),
    State.CANCELED: frozenset(),
}

_NOT_SHOWN = ("history", "work", "outcome", "spec")  # The last three are large, and may hold a user's secrets.


class IllegalTransition(RuntimeError):
    """The service tried a move that the tables forbid, which is a bug in Pilot.

    It is not a PilotException, because the service treats those as refused requests that have changed nothing.
    """

    def __init__(self, record: Unit | Pilot, old: State | None, new: State) -> None:
        fields = ", ".join(f"{name}={value!r}" for name, value in asdict(record).items() if name not in _NOT_SHOWN)
        steps = [f"\n  {state} at {time:.3f} (entry {entry})" for state, time, entry in history.steps(record.history)]
        super().__init__(
            f"{record.uid} cannot move from {old or 'being new'} to {new}. This is a bug in Pilot.\n"
            f"Record: {type(record).__name__}({fields})\n"
            f"History:{''.join(steps) or ' none'}"
        )
