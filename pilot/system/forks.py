"""What a forked child needs. The processes that fork stay tiny, so this imports next to nothing."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn


def run_and_exit(life: Callable[[], int]) -> NoReturn:
    """Exit with the status that `life` gives, or 1 if it raises, and never return into the parent's code."""
    status = 1
    try:
        status = life()
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(status)
