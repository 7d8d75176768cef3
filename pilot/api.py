"""Every public name. `pilot` loads this on first use, so that agents and workers start without it."""

from .client.api.actor_handle import ActorHandle, ActorMethod
from .client.api.handles import ComputePilot, ComputeUnit
from .client.api.retrying import retry_session
from .client.api.session import PilotManager, Session, UnitManager, compact_store, list_sessions
from .client.api.standing import enqueue
from .client.api.starting import start
from .client.describe.descriptions import ComputePilotDescription, ComputeUnitDescription
from .client.describe.hints import PilotFields, UnitFields, UnitOptions
from .client.describe.quantities import timeout_seconds
from .client.describe.resources import Context
from .client.submit.stored_value import StoredValue
from .client.views.failures import Failure, group_failures
from .client.views.overview import Overview
from .constants import (
    ACTIVE,
    ALLOCATING,
    CANCELED,
    COPY,
    DONE,
    EXECUTING,
    FAILED,
    LAUNCHING,
    LINK,
    MOVE,
    PENDING_ACTIVE,
    PENDING_EXECUTION,
    PENDING_INPUT_STAGING,
    PENDING_LAUNCH,
    PENDING_OUTPUT_STAGING,
    SCHEDULING,
    STAGING_INPUT,
    STAGING_OUTPUT,
    TRANSFER,
    UNIT_MANAGER_METRICS,
    UNIT_STATE,
    UNSCHEDULED,
    WAIT_QUEUE_SIZE,
)
from .functions.actors import actor
from .functions.context import batch, default_manager, finish, set_nesting_limit
from .functions.executor import Executor
from .functions.putting import put
from .functions.reservations import reserve
from .functions.spaces import TaskSpace
from .functions.spawning import spawn
from .functions.tasks import CallPolicy, Task, shell, task
from .model.errors import (
    BadParameter,
    DatabaseError,
    DoesNotExist,
    IncorrectState,
    PilotException,
    StagingError,
    Stalled,
    UnitFailed,
)
from .model.scheduler import Hold, PilotView, Scheduler, UnitView, WaitingUnits
from .model.states import (
    FINAL,
    SCHED_BACKFILLING,
    SCHED_DEFAULT,
    SCHED_DIRECT,
    SCHED_DIRECT_SUBMISSION,
    SCHED_ROUND_ROBIN,
    State,
)
from .values.paths import Input, Output

__all__ = [
    "ACTIVE",
    "ALLOCATING",
    "CANCELED",
    "COPY",
    "DONE",
    "EXECUTING",
    "FAILED",
    "FINAL",
    "LAUNCHING",
    "LINK",
    "MOVE",
    "PENDING_ACTIVE",
    "PENDING_EXECUTION",
    "PENDING_INPUT_STAGING",
    "PENDING_LAUNCH",
    "PENDING_OUTPUT_STAGING",
    "SCHEDULING",
    "SCHED_BACKFILLING",
    "SCHED_DEFAULT",
    "SCHED_DIRECT",
    "SCHED_DIRECT_SUBMISSION",
    "SCHED_ROUND_ROBIN",
    "STAGING_INPUT",
    "STAGING_OUTPUT",
    "TRANSFER",
    "UNIT_MANAGER_METRICS",
    "UNIT_STATE",
    "UNSCHEDULED",
    "WAIT_QUEUE_SIZE",
    "ActorHandle",
    "ActorMethod",
    "BadParameter",
    "CallPolicy",
    "ComputePilot",
    "ComputePilotDescription",
    "ComputeUnit",
    "ComputeUnitDescription",
    "Context",
    "DatabaseError",
    "DoesNotExist",
    "Executor",
    "Failure",
    "Hold",
    "IncorrectState",
    "Input",
    "Output",
    "Overview",
    "PilotException",
    "PilotFields",
    "PilotManager",
    "PilotView",
    "Scheduler",
    "Session",
    "StagingError",
    "Stalled",
    "State",
    "StoredValue",
    "Task",
    "TaskSpace",
    "UnitFailed",
    "UnitFields",
    "UnitManager",
    "UnitOptions",
    "UnitView",
    "WaitingUnits",
    "actor",
    "batch",
    "compact_store",
    "default_manager",
    "enqueue",
    "finish",
    "group_failures",
    "list_sessions",
    "put",
    "reserve",
    "retry_session",
    "set_nesting_limit",
    "shell",
    "spawn",
    "start",
    "task",
    "timeout_seconds",
]
