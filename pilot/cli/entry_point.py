"""Runs the `pilot` command, and turns errors into messages and exit statuses."""

import atexit
import gc
import signal
import sys
import warnings

from pilot import BadParameter, PilotException

from .commands.submit import submit
from .exit_status import Exit
from .options import with_groups
from .output.terminal import discard_stdout, say
from .output.wording import for_command_line
from .quick_parser import parse_plainly


def main() -> None:
    # A brief command would otherwise spend much of its time on collecting garbage, among its imports and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_: say(f"pilot: warning: {for_command_line(message)}")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            _run(sys.argv[1:])
        finally:
            _skip_pymongo_exit_wait()
            sys.stdout.flush()
    except PilotException as error:
        say(f"pilot: {for_command_line(error)}")
        sys.exit(Exit.REFUSED if isinstance(error, BadParameter) else Exit.STUCK)
    except BrokenPipeError:
        discard_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        say(f"pilot: {error}")
        sys.exit(Exit.STUCK)


def _run(words: list[str]) -> None:
    if words[:1] == ["submit"] and (given := parse_plainly(command := with_groups(submit), words[1:])) is not None:
        try:
            command(**given)
        except KeyboardInterrupt:
            sys.exit(Exit.INTERRUPTED)
    else:
        from .app import app  # It loads every command.

        app(prog_name="pilot")


def _skip_pymongo_exit_wait() -> None:
    """At exit PyMongo waits half a second for its daemon threads to wake, and has no setting to prevent that."""
    if wait := getattr(sys.modules.get("pymongo.synchronous.monitor"), "_shutdown_resources", None):
        atexit.unregister(wait)
