"""The `pilot` command. It loads the client only when a command needs it."""

import atexit
import os
import signal
import sys
import warnings


def main() -> None:
    from pilot.model.errors import BadParameter, PilotException

    from .app import app
    from .terminal import Exit, say
    from .wording import for_command_line

    warnings.showwarning = lambda message, *_: say(f"pilot: warning: {for_command_line(str(message))}")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="pilot")
        finally:
            _hasten_exit()
            sys.stdout.flush()
    except PilotException as error:
        say(f"pilot: {for_command_line(str(error))}")
        sys.exit(Exit.REFUSED if isinstance(error, BadParameter) else Exit.STUCK)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        say(f"pilot: {error}")
        sys.exit(Exit.STUCK)


def _hasten_exit() -> None:
    """At exit PyMongo waits half a second for its daemon threads to wake, and has no setting to prevent that."""
    if wait := getattr(sys.modules.get("pymongo.synchronous.monitor"), "_shutdown_resources", None):
        atexit.unregister(wait)
