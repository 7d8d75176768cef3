"""`pilot pause` and `pilot resume`."""

from typing import Annotated

from typer import Option

import pilot as library
from pilot import FINAL, BadParameter
from pilot.cli.options import PilotOptions, session_argument
from pilot.cli.output.formats import tally
from pilot.cli.output.terminal import say
from pilot.cli.pilots import ensure_pilot, last_pilot_fields
from pilot.cli.store import QUEUE, Store

Name = Annotated[str | None, session_argument(f"Default: {QUEUE}, or without one, all that have work.")]
Every = Annotated[bool, Option("--all", "-a", help="All Sessions that have work.")]


def pause(store: Store, name: Name = None, every: Every = False) -> None:
    """Let running units finish, and start no more."""
    if not (names := _chosen(store, name, every)):  # The user is about to fill the queue.
        session = library.Session(store.db, store.db_name, name=QUEUE, resume=True)
        library.UnitManager(session)
        session.detach()
    for each in names or [QUEUE]:
        with store.open(each) as session:
            if not (managers := session.get_unit_managers()):
                raise BadParameter(f"{each} has no UnitManager yet, so there is nothing to pause.")
            for manager in managers:
                manager.pause()
            say(f"{each}: paused, with {tally(session.status()['units'])}. To go on: {store.hint('resume', each)}")


def resume(store: Store, name: Name = None, every: Every = False) -> None:
    """Start units again after a pause, with a new pilot if the last has ended."""
    if not (names := _chosen(store, name, every)):
        say("No Session is paused.")
    for each in names:
        with store.open(each) as session:
            paused = [manager for manager in session.get_unit_managers() if manager.paused]
            for manager in paused:
                manager.resume()
            if busy := [manager for manager in paused if any(state not in FINAL for state in manager.counts())]:
                session.restart_local_pilots()
                ensure_pilot(session, busy, PilotOptions(), last_pilot_fields(session))
            say(f"{each}: resumed" if paused else f"{each}: it is not paused")


def _chosen(store: Store, name: str | None, every: bool) -> list[str]:
    if name is not None:
        if every:
            raise BadParameter("Give a Session or --all, not both.")
        return [name]
    if not every and QUEUE in store.names():
        return [QUEUE]
    with store.overview() as overview:
        return [
            row["uid"]
            for row in overview.sessions()[::-1]
            if row["uid"] == QUEUE or row["paused"] or any(state not in FINAL for state in row["units"])
        ]
