"""`pilot join`."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from pilot import BadParameter, State
from pilot.cli.exit_status import Exit
from pilot.cli.options import Json, PilotOptions, SessionName, option
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import print_json, say
from pilot.cli.output.wording import for_command_line
from pilot.cli.store import Store

if TYPE_CHECKING:
    from pilot.hosts import Joined

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def join(
    name: SessionName,
    place: PilotOptions,
    store: Store,
    idle_timeout: Annotated[
        str | None, option("The pilot", "TIME", "End after this long without work (default: 60s).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make this host, or the batch job around this command, a pilot of a Session until it is idle."""
    from pilot import hosts  # It loads the whole client.

    _take_password_off_command_line(store)
    if place.max_pilots is not None:
        raise BadParameter("--max-pilots does not apply: each `pilot join` is one pilot.")
    fields = place.fields() | ({"resource": place.resource} if place.resource else {})
    fields |= {} if idle_timeout is None else {"idle_timeout": idle_timeout}
    store.require(name)
    signals = _note_stop_signals()

    def announce(pilot: "Joined") -> None:
        say(f"{name}: joined as {pilot.uid}, with {counted(pilot.cores, 'core')} on {', '.join(pilot.hosts)}")

    pilot = hosts.join(name, fields, store.db, store.db_name, should_stop=lambda: bool(signals), on_active=announce)
    if signal.SIGHUP not in signals:  # The terminal has gone.
        say(f"{name}: {pilot.uid} is {pilot.state}: {for_command_line(pilot.reason or 'it has ended')}")
        if as_json:
            print_json(pilot._asdict())
    sys.exit(Exit.INTERRUPTED if signals else Exit.STUCK if pilot.state is State.FAILED else Exit.OK)


def _note_stop_signals() -> list[int]:
    """The list gains each signal that arrives. After the first, Ctrl-C ends the command at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # Under `nohup` it stays ignored.
            signal.signal(number, note)
    return received


def _take_password_off_command_line(store: Store) -> None:
    """Restart with the URL in the environment: other users can read a command line, and this one may run for days."""
    try:
        if store.db is None or not urlsplit(store.db).password:
            return
    except ValueError:
        return
    words = list(sys.orig_argv)
    for index in reversed(range(len(words))):
        if words[index : index + 2] == ["--db", store.db]:
            del words[index : index + 2]
        elif words[index] == f"--db={store.db}":
            del words[index]
    if words != sys.orig_argv:
        say("pilot: warning: other users could see the password in --db for a moment. Put the URL in $PILOT_DB_URL.")
        os.execve(sys.executable, words, os.environ | {"PILOT_DB_URL": store.db})
