"""The commands that start work: run, retry and add."""

import json
import os
import re
import secrets
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pilot.model.errors import BadParameter
from pilot.model.states import FINAL, UNIT_STATES, State

from .options import Detach, Json, PilotOptions, Quiet, SessionName, UnitNames, UnitOptions, option
from .resuming import identity, pair
from .store import Store, pilots_of
from .sweep import Sweep, require_program
from .terminal import Exit, command_text, counted, plain, print_json, say

if TYPE_CHECKING:
    from pilot import ComputePilot, ComputeUnit, Session, UnitManager


def run(
    sweep: Sweep,
    needs: UnitOptions,
    place: PilotOptions,
    store: Store,
    command: Annotated[
        list[str] | None,
        Argument(metavar="COMMAND", help="A program and its arguments. No shell reads them.", show_default=False),
    ] = None,
    name: Annotated[str | None, option(None, "NAME", "Name the Session, to find it later.", "--name", "-n")] = None,
    resume: Annotated[bool, Option("--resume", help="Skip what the Session --name has done already.")] = False,
    detach: Detach = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the commands and run nothing.")] = False,
    keep_order: Annotated[bool, Option("--keep-order", "-k", help="Print output in the order of the input.")] = False,
    quiet: Quiet = False,
    as_json: Annotated[bool, Option("--json", help="Print a summary as JSON, in place of the output.")] = False,
) -> None:
    """Run a command for each number, line or table row.

    pilot run --range 1-1000 -- ./simulate --seed {}
    ls *.log | pilot run --lines - -- gzip {}
    pilot run --lines files.txt -- bash -c 'sort {} > {.}.sorted'
    pilot run --table runs.csv --gpus 1 -- python train.py {model} {rate}
    pilot run --commands jobs.txt --on slurm --nodes 4 --runtime 2h --detach
    """
    if resume and name is None:
        raise BadParameter("--resume needs --name, by which it finds the earlier run. `pilot sessions` lists names.")
    shared, pilot = needs.fields() | {"cwd": os.getcwd()}, place.fields()
    descriptions = [own | shared for own in sweep.descriptions(command or [])]
    if not descriptions:
        raise BadParameter("There is nothing to run: the input has no values.")
    if dry_run:
        _print_plan(_not_done(store, name, descriptions) if resume and name else descriptions, as_json)
        return
    if pilot.get("resource", "localhost") == "localhost":
        require_program(descriptions)
    is_new = name not in store.names()
    if not (is_new or resume):
        raise BadParameter(
            f"A Session named {name!r} exists already. Add --resume to carry on with it, choose another name, "
            f"or delete it: {store.hint('rm', name or '')}"
        )

    from pilot import Session, UnitManager

    from .watching import Batch, Watch, stopping_on_interrupt

    session = Session(store.db, store.db_name, name=name or _new_name(sweep, command), resume=resume)
    try:
        with stopping_on_interrupt(store, session):
            try:
                manager = UnitManager(session)
                units, done = _submit(session, manager, descriptions, needs.fields(defaults_too=True), place)
            except BadParameter:
                if is_new:  # leave no pilot in a queue, and the name free for the corrected command
                    session.close(cleanup=True)
                raise
            skipped = f", {len(done):,} of them done earlier" if done else ""
            if detach:
                _leave(store, session, f"{counted(len(units), 'unit')} submitted{skipped}", as_json)
                return
            if not (quiet or as_json):
                say(f"{session.uid}: {counted(len(units), 'unit')}{skipped}")
            watch = Watch(store, session, [Batch(manager, units)], quiet or as_json)
            watch.follow(not as_json, keep_order, done)
            status = watch.conclude(as_json)
            if _is_finished(session):
                session.close()
    finally:
        session.detach()
    sys.exit(status)


def retry(
    name: SessionName,
    needs: UnitOptions,
    place: PilotOptions,
    store: Store,
    units: UnitNames = None,
    detach: Detach = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Run failed units again, and carry on with unfinished ones.

    New options apply to the failed ones. If no pilot is running, one like the last is started.
    """
    from .watching import Batch, Watch, stopping_on_interrupt

    changes = needs.fields()
    place.fields()
    with store.open(name) as session:
        was_closed = session.closed
        named = store.find_units(session, units) if units else None
    with store.open(name, reopen=was_closed) as session, stopping_on_interrupt(store, session):
        # First, since the units may no longer fit the pilots that there are.
        started = _provide_pilot(session, session.get_unit_managers(), place, {}) if place.are_given else None
        batches = []
        for manager in session.get_unit_managers():
            if named is None:
                left = manager.get_units(state=[state for state in UNIT_STATES if state not in FINAL])
                if left and changes:
                    say(f"{name}: the new options do not apply to {counted(len(left), 'unfinished unit')}")
                left += manager.retry_units(**changes)
            else:
                left = manager.retry_units([unit.uid for unit in named.get(manager.uid, ())], **changes)
            if left:
                batches.append(Batch(manager, left))
        if not place.are_given:
            last = next((pilot.description.chosen() for pilot in reversed(pilots_of(session))), {})
            started = _provide_pilot(session, [batch.manager for batch in batches], place, last)
        count = counted(sum(len(batch.units or ()) for batch in batches), "unit")
        if detach and batches:
            _leave(store, session, f"{count} queued", as_json)
            return
        status = Exit.OK
        if batches or as_json:
            if not (quiet or as_json):
                say(f"{name}: {count} to run")
            watch = Watch(store, session, batches, quiet or as_json)
            watch.follow(not as_json)
            status = watch.conclude(as_json)
        else:
            say(f"{name}: no unit has failed or is unfinished. To run others again, name them.")
        if _is_finished(session):
            if was_closed:
                session.close()
            elif started is not None:
                started.cancel()
    sys.exit(status)


def add(name: SessionName, place: PilotOptions, store: Store, as_json: Json = False) -> None:
    """Add a pilot to a Session."""
    fields = place.fields()
    with store.open(name) as session:
        if session.closed:
            raise BadParameter(f"{name} is closed, so a pilot would find no work. Use: {store.hint('retry', name)}")
        if not (managers := session.get_unit_managers()):
            raise BadParameter(f"{name} has no UnitManager yet, so a pilot would find no work.")
        pilot = _start_pilot(session, managers, fields, place.max_pilots)
        if as_json:
            print_json(pilot and pilot.as_dict())
        elif pilot is None:
            say(f"{name}: up to {counted(place.max_pilots or 0, 'pilot')} will come while units wait")
        else:
            print(pilot.uid)


def _submit(
    session: "Session",
    manager: "UnitManager",
    descriptions: list[dict[str, Any]],
    changes: dict[str, Any],
    place: PilotOptions,
) -> tuple[list["ComputeUnit"], frozenset[str]]:
    """A unit for each description, and the uids of those that were Done before."""
    paired, others = _pair(manager, descriptions)
    done = frozenset(unit.uid for unit in paired if unit and unit.state is State.DONE)
    if len(done) == len(descriptions):
        return list(filter(None, paired)), done
    if all(pilot.state in FINAL for pilot in manager.get_pilots()):
        # Nothing is at work on the earlier run's queue, so it can be brought into line with this run.
        if dropped := [unit for unit in others if unit.state not in FINAL]:
            say(f"{session.uid}: cancelling {counted(len(dropped), 'earlier unit')} that this run does not have")
        queued = [unit for unit in paired if unit and unit.state not in FINAL]
        stale = [unit for unit in queued if any(unit.description[name] != new for name, new in changes.items())]
        if dropped or stale:
            manager.cancel_units(dropped + stale)
            manager.wait_units(dropped + stale)
    _provide_pilot(session, [manager], place, {})
    new = iter(manager.submit_units([each for each, unit in zip(descriptions, paired, strict=True) if unit is None]))
    if again := [unit for unit in paired if unit and unit.state in (State.FAILED, State.CANCELED)]:
        manager.retry_units(again, **changes)
    return [unit or next(new) for unit in paired], done


def _pair(
    manager: "UnitManager", descriptions: list[dict[str, Any]]
) -> tuple[list["ComputeUnit | None"], list["ComputeUnit"]]:
    earlier = [(identity(unit.description.chosen()), unit) for unit in manager.get_units()]
    return pair(map(identity, descriptions), earlier)


def _not_done(store: Store, name: str, descriptions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if name not in store.names():
        return descriptions
    with store.open(name) as session:
        for manager in session.get_unit_managers()[:1]:
            paired = zip(descriptions, _pair(manager, descriptions)[0], strict=True)
            return [each for each, unit in paired if unit is None or unit.state is not State.DONE]
    return descriptions


def _print_plan(descriptions: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print("[\n" + ",\n".join(map(json.dumps, descriptions)) + "\n]")
    else:
        show = plain if sys.stdout.isatty() else str
        sys.stdout.writelines(show(command_text(each)) + "\n" for each in descriptions)


def _provide_pilot(
    session: "Session", managers: list["UnitManager"], place: PilotOptions, default: dict[str, Any]
) -> "ComputePilot | None":
    """Start a pilot unless such a one is running. Without options, any running pilot will do."""
    wanted = place.fields() if place.are_given else default

    def is_served(manager: "UnitManager") -> bool:
        live = [pilot for pilot in manager.get_pilots() if pilot.state not in FINAL]
        if place.are_given:
            return not place.max_pilots and any(pilot.description.chosen() == wanted for pilot in live)
        return bool(live) or any(not rule["stopped"] for rule in manager.scheduler_details["autoscale"])

    unserved = [manager for manager in managers if not is_served(manager)]
    return _start_pilot(session, unserved, wanted, place.max_pilots) if unserved else None


def _start_pilot(
    session: "Session", managers: list["UnitManager"], fields: dict[str, Any], max_pilots: int | None
) -> "ComputePilot | None":
    from pilot import PilotManager

    if max_pilots is not None:
        for manager in managers:
            manager.autoscale(fields, max_pilots)
        return None
    launcher = next(iter(session.get_pilot_managers()), None) or PilotManager(session)
    pilot: ComputePilot = launcher.submit_pilots(fields)
    for manager in managers:
        manager.add_pilots(pilot)
    return pilot


def _leave(store: Store, session: "Session", news: str, as_json: bool) -> None:
    if as_json:
        print_json(session.status())
    else:
        print(session.uid, flush=True)
        say(f"{news}. Later: {store.hint('status', session.uid)}")


def _is_finished(session: "Session") -> bool:
    return all(state in FINAL or not count for state, count in session.status()["units"].items())


def _new_name(sweep: Sweep, command: list[str] | None) -> str:
    stem = os.path.splitext(os.path.basename(command[0] if command else sweep.commands or ""))[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:20] or 'run'}-{secrets.token_hex(3)}"
