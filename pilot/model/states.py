"""States and the other named constants."""

from enum import StrEnum


class _Constant(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


# A new state also needs a code in history.py and its moves in transitions.py.
class State(_Constant):
    """The state of a unit or pilot. Each member equals its name in camel case, such as "PendingActive".

    The members are in the order of passage: first a pilot's, then a unit's, and then the final states of both.
    """

    PENDING_LAUNCH = "PendingLaunch"
    """The pilot has been submitted."""
    LAUNCHING = "Launching"
    """The pilot's launcher is starting its job."""
    PENDING_ACTIVE = "PendingActive"
    """The pilot's job is queued or starting, and not all of its agents have reported."""
    ACTIVE = "Active"
    """The pilot runs units."""
    SCHEDULING = "Scheduling"
    """The unit has been submitted, or is offered to the scheduler again."""
    UNSCHEDULED = "Unscheduled"
    """The unit waits for its dependencies, or for the scheduler to choose a pilot."""
    PENDING_INPUT_STAGING = "PendingInputStaging"
    """The unit has a pilot, and waits for its input files to be transferred."""
    STAGING_INPUT = "StagingInput"
    """The unit's input files are being transferred."""
    PENDING_EXECUTION = "PendingExecution"
    """The unit waits for free slots on a pilot."""
    ALLOCATING = "Allocating"
    """The unit has been given its slots. Executing follows at once."""
    EXECUTING = "Executing"
    """The unit is running."""
    PENDING_OUTPUT_STAGING = "PendingOutputStaging"
    """The unit has run, and waits for its output files to be transferred."""
    STAGING_OUTPUT = "StagingOutput"
    """The unit's output files are being transferred."""
    DONE = "Done"
    """The unit succeeded, or the pilot ended in good order."""
    FAILED = "Failed"
    """The unit failed and has no retry left, or the pilot could not start or was lost."""
    CANCELED = "Canceled"
    """The unit or pilot was cancelled, or a dependency of the unit can never be met."""


STATES = tuple(State)
POSITION = {state: position for position, state in enumerate(STATES)}
FINAL = (State.DONE, State.FAILED, State.CANCELED)
"""The states in which a unit or pilot has ended."""
PILOT_STATES = (*STATES[: POSITION[State.SCHEDULING]], *FINAL)
UNIT_STATES = STATES[POSITION[State.SCHEDULING] :]
UNFINISHED = tuple(state for state in STATES if state not in FINAL)


class Metric(_Constant):
    """What a callback on a UnitManager is told about."""

    UNIT_STATE = "UNIT_STATE"
    """Each state that one of the manager's units enters."""
    WAIT_QUEUE_SIZE = "WAIT_QUEUE_SIZE"
    """The number of unfinished units that are bound to no pilot, whenever it changes."""


class Action(_Constant):
    """How a staging directive moves a file."""

    TRANSFER = "Transfer"
    """The service copies the file, between hosts if necessary."""
    COPY = "Copy"
    """The agent copies the file on the pilot's host."""
    LINK = "Link"
    """The agent makes a link to the file on the pilot's host."""
    MOVE = "Move"
    """The agent moves the file on the pilot's host."""


SCHED_ROUND_ROBIN = "round_robin"
"""The scheduler that binds each unit at once, to the pilots in turn."""
SCHED_BACKFILLING = SCHED_DEFAULT = "backfilling"
"""The default scheduler, which binds a unit only when a pilot can start it."""
SCHED_DIRECT = SCHED_DIRECT_SUBMISSION = "direct_submission"
"""The scheduler that binds each unit at once to the manager's only pilot."""

SIZE_FIELDS = ("cores", "memory", "gpus", "gpu_slots", "gpu_memory", "gpu_optional", "mpi")
"""The fields of a unit that decide how large a batch job must be for it."""
