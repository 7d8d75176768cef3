"""Runs the `pilot` command, and turns errors into messages and exit statuses."""

import atexit
import os
import signal
import sys
import warnings

from pilot import BadParameter, PilotException

from .app import app
from .exit_status import Exit
from .output.terminal import say
from .output.wording import for_command_line


def main() -> None:
    warnings.showwarning = lambda message, *_: say(f"pilot: warning: {for_command_line(message)}")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="pilot")
        finally:
            _skip_pymongo_exit_wait()
            sys.stdout.flush()
    except PilotException as error:
        say(f"pilot: {for_command_line(error)}")
        sys.exit(Exit.REFUSED if isinstance(error, BadParameter) else Exit.STUCK)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        say(f"pilot: {error}")
        sys.exit(Exit.STUCK)


def _skip_pymongo_exit_wait() -> None:
    """At exit PyMongo waits half a second for its daemon threads to wake, and has no setting to prevent that."""
    if wait := getattr(sys.modules.get("pymongo.synchronous.monitor"), "_shutdown_resources", None):
        atexit.unregister(wait)
