"""The scheduler for a manager with a single pilot."""

from .round_robin import RoundRobin


class DirectSubmission(RoundRobin):
    """Binds each unit at once to the manager's only pilot."""

    max_pilots = 1
