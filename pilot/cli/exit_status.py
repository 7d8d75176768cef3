"""The command's exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1  # A unit failed or was cancelled.
    REFUSED = 2  # The input was bad, and nothing was changed.
    STUCK = 3  # The store cannot be used, or no pilot can run the remaining units.
    TIMEOUT = 124
    INTERRUPTED = 130
