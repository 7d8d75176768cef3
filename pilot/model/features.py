"""What a version of Pilot can do, as agents and services tell it to the processes around them.

An earlier version ignores the fields that it does not know. So a unit that depends on a newer field names the field's
feature in `Profile.requires`, and is kept away from processes that do not list that feature.
"""

from collections.abc import Collection, Iterable
from enum import StrEnum


class Feature(StrEnum):
    """An ability that earlier versions lack. Records hold the plain strings, so a reader survives unknown ones."""

    FEATURE_CHECKS = "feature_checks"
    """The process lists its features and, if it is a service, honours `Profile.requires`."""

    CODE_SNAPSHOTS = "snapshots"
    """A function comes with the source of the user's modules and the script's settings."""

    GRACE = "grace"
    """A unit sets its own time between SIGTERM and SIGKILL."""

    FILES = "files"
    """A unit's `inputs` and `outputs` order it, are checked, and count for the cache."""

    MEMORY_GROWTH = "memory_growth"
    """A unit gets more memory after a try that ran out of it."""

    DEDICATED_WORKERS = "dedicated_workers"
    """An Executor's calls run on workers of their own, which have an initializer or a limit on their calls."""

    JOINED_PILOTS = "joined_pilots"
    """A service follows a pilot that `pilot join` has started."""

    OWN_ENVIRONMENT = "own_environment"
    """A command starts in the environment of the terminal that submitted it."""

    ACTORS = "actors"
    """A unit may be an actor's replica, or a call that runs in one."""

    READS_HOSTS = "reads_hosts"
    """An agent reads its pilot's hosts from the record when a unit spans nodes, so its Grant need not list them."""

    NOTICES = "notices"
    """A service sends notices of their orders to agents on other hosts, which then need not poll."""

    CONTAINERS = "containers"
    """A unit runs in an Apptainer image."""

    SCRATCH = "scratch"
    """A unit runs in a folder on its node's own disk."""

    WORKER_PRE_EXEC = "worker_pre_exec"
    """A function's `pre_exec` lines run before its worker starts."""

    WILDCARDS = "wildcards"
    """A source of `output_staging` may stand for several files."""

    EARLY_ORDERS = "early_orders"
    """An agent takes a child's order ahead of its parents' results, and fills those in."""


SUPPORTED: tuple[str, ...] = tuple(feature.value for feature in Feature)
"""The features that this version's agents and services list."""


def missing_features(required: Iterable[str], listed: Collection[str]) -> list[str]:
    """The required features that are not among those that a process has listed, in alphabetical order."""
    return sorted({str(feature) for feature in required if feature not in listed})
