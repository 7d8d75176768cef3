"""States and the other named constants."""

from enum import StrEnum


class _Constant(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class State(_Constant):
    """A unit's or pilot's state, in the order of passage. A new one needs a code in `history` too."""

    PENDING_LAUNCH = "PendingLaunch"
    LAUNCHING = "Launching"
    PENDING_ACTIVE = "PendingActive"
    ACTIVE = "Active"
    SCHEDULING = "Scheduling"
    UNSCHEDULED = "Unscheduled"
    PENDING_INPUT_STAGING = "PendingInputStaging"
    STAGING_INPUT = "StagingInput"
    PENDING_EXECUTION = "PendingExecution"
    ALLOCATING = "Allocating"
    EXECUTING = "Executing"
    PENDING_OUTPUT_STAGING = "PendingOutputStaging"
    STAGING_OUTPUT = "StagingOutput"
    DONE = "Done"
    FAILED = "Failed"
    CANCELED = "Canceled"


STATES = tuple(State)
POSITION = {state: position for position, state in enumerate(STATES)}
FINAL = (State.DONE, State.FAILED, State.CANCELED)
PILOT_STATES = (*STATES[: POSITION[State.SCHEDULING]], *FINAL)
UNIT_STATES = STATES[POSITION[State.SCHEDULING] :]
UNFINISHED = tuple(state for state in STATES if state not in FINAL)


class Metric(_Constant):
    UNIT_STATE = "UNIT_STATE"
    WAIT_QUEUE_SIZE = "WAIT_QUEUE_SIZE"


class Action(_Constant):
    """How a staging directive moves a file."""

    TRANSFER = "Transfer"
    COPY = "Copy"
    LINK = "Link"
    MOVE = "Move"


SCHED_ROUND_ROBIN = "round_robin"
SCHED_BACKFILLING = SCHED_DEFAULT = "backfilling"
SCHED_DIRECT = SCHED_DIRECT_SUBMISSION = "direct_submission"
