"""Tells the user how to carry on when a wait stalls or is interrupted."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pilot import FINAL, DoesNotExist, Stalled

from .exit_status import Exit
from .output.formats import counted, tally
from .output.terminal import discard_stdout, say
from .output.wording import for_command_line
from .pilots import live_pilots, pilots_of
from .store import Store

if TYPE_CHECKING:
    from pilot import Session

_STOP_TIMEOUT = 10.0
_LOCAL = ("localhost", "local.localhost", "allocation")


@contextlib.contextmanager
def explain_stalls(store: Store, session: "Session") -> Iterator[None]:
    try:
        yield
    except Stalled as stalled:
        say(f"pilot: {for_command_line(stalled)}")
        say(f"The units are kept. To carry on: {store.hint('retry', session.uid)}")
        sys.exit(Exit.STUCK)


@contextlib.contextmanager
def stop_on_interrupt(store: Store, session: "Session") -> Iterator[None]:
    """On Ctrl-C, SIGTERM or a closed pipe, stop the local pilots that the block started. Cancel no unit."""
    earlier = {pilot.uid for pilot in pilots_of(session)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with explain_stalls(store, session):
            yield
    except (KeyboardInterrupt, BrokenPipeError) as error:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends the command at once.
        local = _stop_local_pilots(session, earlier)
        status, hint = session.status(), store.hint
        going = sum(each["state"] not in FINAL and each["uid"] not in local for each in status["pilots"])
        say(f"{session.uid}: interrupted, with {tally(status['units'])}. Nothing is lost.")
        if going:
            say(f"Still at work:  {counted(going, 'pilot')}. To watch: {hint('wait', session.uid)}")
        else:
            say(f"Carry on:  {hint('retry', session.uid)}")
        say(f"Give up:   {hint('cancel', session.uid)}")
        if isinstance(error, BrokenPipeError):
            discard_stdout()
        sys.exit(Exit.INTERRUPTED if isinstance(error, KeyboardInterrupt) else 128 + signal.SIGPIPE)


def _stop_local_pilots(session: "Session", spared: set[str]) -> set[str]:
    def is_local(resource: str) -> bool:
        with contextlib.suppress(DoesNotExist):
            resource = session.get_resource_config(resource).get("resource", "localhost")
        return resource in _LOCAL

    for manager in session.get_unit_managers():
        if (rules := manager.scheduler_details["autoscale"]) and all(is_local(rule["resource"]) for rule in rules):
            manager.autoscale(None)
    local = [pilot for pilot in live_pilots(session) if pilot.uid not in spared and is_local(pilot.resource)]
    for pilot in local:
        pilot.cancel()
    for pilot in local:
        pilot.wait(timeout=_STOP_TIMEOUT)
    return {pilot.uid for pilot in local}
