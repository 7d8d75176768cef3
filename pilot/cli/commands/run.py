"""`pilot run`."""

import json
import os
import re
import secrets
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import pilot as library
from pilot import FINAL, BadParameter, State
from pilot.cli.exit_status import Exit
from pilot.cli.interruptions import stop_on_interrupt
from pilot.cli.monitor import Monitor, Selection, announce_detached, is_finished
from pilot.cli.options import Command, Detach, PilotOptions, Quiet, UnitOptions, option
from pilot.cli.output.formats import command_text, counted
from pilot.cli.output.terminal import plain, say
from pilot.cli.pilots import ensure_pilot
from pilot.cli.remote_folder import fit_to_host
from pilot.cli.resume import changes, identity, pair
from pilot.cli.store import Store
from pilot.cli.sweep import PART, Descriptions, Sweep, in_this_folder, require_program
from pilot.frontend import SIZE_FIELDS

if TYPE_CHECKING:
    from pilot import ComputeUnit, Session, UnitManager


def run(
    sweep: Sweep,
    needs: UnitOptions,
    place: PilotOptions,
    store: Store,
    command: Command = None,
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
    pilot = place.fields()
    descriptions = Descriptions(map(in_this_folder, sweep.descriptions(command or [], needs.given())))
    if descriptions and (resume or not dry_run):
        descriptions = fit_to_host(descriptions, pilot, chose_folder="cwd" in needs.given())
    if not descriptions:
        raise BadParameter("There is nothing to run: the input has no values.")
    _warn_of_shared_streams(descriptions)
    if dry_run:
        _print_plan(_not_done(store, name, descriptions) if resume and name else descriptions, as_json)
        return
    if pilot.get("resource", "localhost") == "localhost":
        require_program(descriptions)
    elif "container" in descriptions[0]:  # The units are checked only after their job is queued.
        from pilot import hosts  # It loads the whole client.

        hosts.require_image(pilot, descriptions[0])
    if "resource" not in pilot and (nodes := os.environ.get("SLURM_JOB_NUM_NODES", "1")) != "1" and not place.resource:
        options = "--on allocation --db managed" if store.is_sqlite else "--on allocation"
        say(f"This Slurm job has {nodes} nodes, and only this one will work. To use them all, add: {options}")
    is_new = name not in store.names()
    if not (is_new or resume):
        raise BadParameter(
            f"A Session named {name!r} exists already. Add --resume to carry on with it, choose another name, "
            f"or delete it: {store.hint('rm', name or '')}"
        )

    session = library.Session(store.db, store.db_name, name=name or _new_name(sweep, command), resume=resume)
    try:
        with stop_on_interrupt(store, session):
            try:
                manager = library.UnitManager(session)
                if is_new and len(descriptions) > PART:
                    units, done = None, frozenset[str]()
                    _submit_parts(session, manager, descriptions, place)
                else:
                    units, done = _submit(session, manager, list(descriptions), place)
            except BadParameter:
                if is_new:  # Deleting it withdraws queued pilots and frees the name for a corrected command.
                    session.close(cleanup=True)
                raise
            skipped = f", {len(done):,} of them done earlier" if done else ""
            if detach:
                announce_detached(store, session, f"{counted(len(descriptions), 'unit')} submitted{skipped}", as_json)
                return
            if not (quiet or as_json):
                say(f"{session.uid}: {counted(len(descriptions), 'unit')}{skipped}")
            monitor = Monitor(store, session, [Selection(manager, units)], quiet or as_json)
            monitor.follow(not as_json, keep_order, done)
            status = monitor.summarise(as_json)
            if is_finished(session):
                session.close()
    finally:
        session.detach()
    sys.exit(status)


def _warn_of_shared_streams(descriptions: Descriptions) -> None:
    for stream in (name for name in ("stdout", "stderr") if name in descriptions[0]):
        paths = Counter(os.path.join(each["cwd"], each[stream]) for each in descriptions if "cwd" in each)
        for path, count in paths.most_common(1):
            if count > 1 and not path.startswith("/dev/"):
                say(f"{count:,} units write their {stream} to {path}, and overwrite it. Put {{#}} into its name.")


def _submit_parts(session: "Session", manager: "UnitManager", descriptions: Descriptions, place: PilotOptions) -> None:
    """Submit a large sweep to a new Session, and keep no handles.

    The pilot comes last, so that nothing has run if a part is refused. If all units are of one size, it comes before
    the last unit, which is then refused if that size does not fit.
    """
    sizes = {tuple(each.get(name) for name in SIZE_FIELDS) for each in descriptions}
    first, last = 1, []
    try:
        for part in descriptions.parts():
            end = first + len(part)
            try:
                if len(sizes) == 1 and end > len(descriptions):
                    last = [library.ComputeUnitDescription(part.pop())]
                manager.submit_units(part)
            except BadParameter as error:
                raise BadParameter(f"Among the values {first:,} to {end - 1:,}: {error}") from None
            first = end
        ensure_pilot(session, [manager], place, {}, descriptions)
        manager.submit_units(last)
    except KeyboardInterrupt:
        say(f"{session.uid}: interrupted while submitting, so it is being deleted.")
        session.close(cleanup=True)
        sys.exit(Exit.INTERRUPTED)


def _submit(
    session: "Session",
    manager: "UnitManager",
    descriptions: list[dict[str, Any]],
    place: PilotOptions,
) -> tuple[list["ComputeUnit"], frozenset[str]]:
    """Submit or retry what is not Done. Return a unit for each description, and the uids of those Done earlier."""
    paired, others = _pair(manager, descriptions)
    done = frozenset(unit.uid for unit in paired if unit and unit.state is State.DONE)
    rows = ((each["metadata"], unit) for each, unit in zip(descriptions, paired, strict=True) if "metadata" in each)
    if outdated := sum(unit is not None and unit.description.metadata != row for row, unit in rows):
        say(
            f"{session.uid}: the table has changed for {counted(outdated, 'earlier unit')}, in columns that the "
            "command does not use. `pilot export` shows the old values. For the new ones, choose another --name."
        )
    if len(done) == len(descriptions):
        return list(filter(None, paired)), done
    changed = {
        unit: changes(library.ComputeUnitDescription(each).chosen(), unit.description.chosen())
        for each, unit in zip(descriptions, paired, strict=True)
        if unit and unit.uid not in done
    }
    if all(pilot.state in FINAL for pilot in manager.get_pilots()):
        # No pilot is live, so it is safe to cancel earlier units that this run drops or gives other options.
        if dropped := [unit for unit in others if unit.state not in FINAL]:
            say(f"{session.uid}: cancelling {counted(len(dropped), 'earlier unit')} that this run does not have")
        stale = [unit for unit, fields in changed.items() if fields and unit.state not in FINAL]
        if dropped or stale:
            manager.cancel_units(dropped + stale)
            manager.wait_units(dropped + stale)
    ensure_pilot(session, [manager], place, {}, descriptions)
    new = iter(manager.submit_units([each for each, unit in zip(descriptions, paired, strict=True) if unit is None]))
    again: defaultdict[str, list[ComputeUnit]] = defaultdict(list)
    for unit, fields in changed.items():
        if unit.state in (State.FAILED, State.CANCELED):
            again[repr(fields)].append(unit)
    for alike in again.values():
        manager.retry_units(alike, **changed[alike[0]])
    return [unit or next(new) for unit in paired], done


def _pair(
    manager: "UnitManager", descriptions: Iterable[dict[str, Any]]
) -> tuple[list["ComputeUnit | None"], list["ComputeUnit"]]:
    earlier = [(identity(unit.description.chosen()), unit) for unit in manager.get_units()]
    return pair(map(identity, descriptions), earlier)


def _not_done(store: Store, name: str, descriptions: Descriptions) -> Iterable[dict[str, Any]]:
    if name not in store.names():
        return descriptions
    with store.open(name) as session:
        for manager in session.get_unit_managers()[:1]:
            paired = zip(descriptions, _pair(manager, descriptions)[0], strict=True)
            return [each for each, unit in paired if unit is None or unit.state is not State.DONE]
    return descriptions


def _print_plan(descriptions: Iterable[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print("[\n" + ",\n".join(map(json.dumps, descriptions)) + "\n]")
    elif sys.stdout.isatty():
        sys.stdout.writelines(plain(command_text(each)) + "\n" for each in descriptions)
    else:  # These are the bytes that the programs would get, whatever the locale.
        sys.stdout.buffer.writelines(os.fsencode(command_text(each)) + b"\n" for each in descriptions)


def _new_name(sweep: Sweep, command: list[str] | None) -> str:
    stem = os.path.splitext(os.path.basename(command[0] if command else sweep.commands or ""))[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:20] or 'run'}-{secrets.token_hex(3)}"
