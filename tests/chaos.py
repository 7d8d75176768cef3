"""Runs a large graph while processes are killed and paused, then holds the store against the units' own log."""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from pilot import ACTIVE, DONE, FAILED, FINAL, DatabaseError, Session, UnitManager
from tests.faults.victims import roles
from tests.servers import kill_all
from tests.servers.mongo import Mongod
from tests.support import processes_of

NAME = "chaos"
PILOTS, CORES, WAVE, LEASE = 4, 4, 500, 6
LONG_EVERY, LONG = 100, 15  # one unit in so many takes so many times as long, to be caught in the act
PROVEN = 60  # lines in the log, by which the service knows that a pilot has run units
STUCK_AFTER = 120  # seconds without a line in the log
# A try's tag is its pilot, its number and its process. Appends are atomic, so the log is in the order of events.
UNIT = (
    'tag="$PILOT_ID/$PILOT_ATTEMPT/$$"; echo "start $1 $tag" >>"$0"; sleep $2; echo "end $1 $tag" >>"$0"; echo "$tag"'
)


def parents_of(number, seed):
    """Up to three earlier units, of the wave before."""
    rng = random.Random(f"{seed}/{number}")
    before = range(max(0, number - number % WAVE - WAVE), number - number % WAVE)
    return rng.sample(before, min(len(before), rng.randrange(4)))


def script(options):
    """The user's script, which is simply run again whenever it has been killed."""
    folder = Path(options.script)
    session = None
    while session is None:
        with contextlib.suppress(DatabaseError):  # only an open Session waits for an absent store
            session = Session(name=NAME, resume=True)
    manager = UnitManager(session)
    if not manager.scheduler_details["autoscale"]:
        manager.autoscale({"cores": CORES}, PILOTS, PILOTS)
    # The work lasts as long as the faults do, so that every fault meets running units.
    seconds = options.faults * options.every * PILOTS * CORES / options.units / (1 + LONG / LONG_EVERY)
    uids = manager.list_units()
    while len(uids) < options.units:
        if len(uids) >= 2 * WAVE:
            manager.wait_units(uids[-2 * WAVE : -WAVE])
        wave = [
            {
                "name": str(n),
                "executable": "sh",
                "arguments": ["-c", UNIT, folder / "log", n, f"{seconds * (1 if n % LONG_EVERY else LONG):.3f}"],
                "depends_on": [uids[parent] for parent in parents_of(n, options.seed)],
            }
            for n in range(len(uids), min(options.units, len(uids) + WAVE))
        ]
        uids += [unit.uid for unit in manager.submit_units(wave)]
        with open(folder / "acknowledged", "a") as file:
            print(uids[-1], file=file)
    manager.wait_units()


class Chaos:
    def __init__(self, options, folder, mongod):
        self.options, self.folder, self.mongod = options, folder, mongod
        self.rng = random.Random(options.seed)
        self.faults = Counter()
        self.mending = {}  # by victim: the timer that resumes or restarts it
        self.start_script()

    def start_script(self):
        with open(self.folder / "script.log", "ab") as log:
            command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--script", self.folder]
            self.script = subprocess.Popen(command, stdout=log, stderr=log)

    def run(self):
        """Strike until the script has seen every unit end."""
        size, grew = 0, time.monotonic()
        try:
            while self.script.poll() in (None, -9):
                time.sleep(self.options.every * self.rng.uniform(0.2, 1.8))
                if size:
                    self.strike()
                if size != (size := (self.folder / "log").stat().st_size):
                    grew = time.monotonic()
                elif time.monotonic() - grew > STUCK_AFTER:
                    return [f"no unit has run for {STUCK_AFTER} s"]
        finally:
            for timer in self.mending.values():
                timer.join()
        return [f"the script failed: {(self.folder / 'script.log').read_text()[-2000:]}"] if self.script.poll() else []

    def strike(self):
        found = roles(self.folder / "home")
        # A new pilot is spared: after three in a row that ran nothing the autoscaler rightly gives up.
        log = (self.folder / "log").read_text()
        for role in ("agent", "supervisor"):
            found[role] = [each for each in found[role] if log.count(f" {_pilot_of(each)}/") > PROVEN]
        found["script"] = [psutil.Process(self.script.pid)] if self.script.poll() is None else []
        found["mongod"] = [psutil.Process(self.mongod.pid)] if self.mongod and self.mongod.running else []
        self.mending = {victim: timer for victim, timer in self.mending.items() if timer.is_alive()}
        found = {role: free for role in sorted(found) if (free := [p for p in found[role] if p not in self.mending])}
        if not found:
            return
        role, verb = self.rng.choice(list(found)), self.rng.choice(["kill", "pause"])
        victim, seconds = self.rng.choice(found[role]), self.rng.triangular(0.2, 1.5 * LEASE, 0.2)
        with contextlib.suppress(psutil.NoSuchProcess):
            if verb == "pause":
                victim.suspend()
                self.mend(victim, seconds, lambda: _resume(victim))
            else:
                victim.kill()
                if role in ("script", "mongod"):
                    self.mend(victim, seconds / 2, self.start_script if role == "script" else self.mongod.launch)
            self.faults[f"{verb} {role}"] += 1
            with open(self.folder / "faults.log", "a") as log:
                print(time.strftime("%X"), verb, role, victim.pid, f"{seconds:.1f}", file=log)

    def mend(self, victim, seconds, action):
        self.mending[victim] = threading.Timer(seconds, action)
        self.mending[victim].start()


def _pilot_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("PILOT_ID")
    return None


def _resume(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def audit(units, pilots, log, acknowledged, options):
    """Each way in which the store and the units' own log disagree, or break a guarantee."""
    if [unit.name for unit in units] != [str(n) for n in range(options.units)]:
        yield f"the store holds {len(units)} units, and not each of the {options.units} once"
        return
    for uid in set(acknowledged) - {unit.uid for unit in units}:
        yield f"{uid} was acknowledged, and is lost"
    starts, ends = defaultdict(dict), {}
    for line, (event, number, tag) in enumerate(log):
        if event == "start":
            starts[int(number)][tag] = line
        else:
            ends[tag] = line
    tags = [unit.stdout.strip() for unit in units]
    for number, (unit, tag) in enumerate(zip(units, tags, strict=True)):
        finals = [entry.state for entry in unit.state_history if entry.state in FINAL]
        if finals != [DONE] or [each.reason for each in unit.attempts].count(None) != 1:
            yield f"unit {number} has not one outcome, Done: {finals}, {unit.log}"
            continue
        *earlier, last = starts[number] or [None]
        if last != tag or tag not in ends or not tag.startswith(f"{unit.pilot_id}/{len(unit.attempts)}/"):
            yield f"unit {number} is recorded as {tag} on {unit.pilot_id}, but logged {list(starts[number])}"
            continue
        for old, new in zip(earlier, [*earlier, last][1:], strict=True):
            if ends.get(old, 0) > starts[number][new]:
                yield f"unit {number} ran twice at once: {old} and {new}"
            if pilots[old.partition("/")[0]] != FAILED:
                yield f"unit {number} ran again, though the pilot of {old} was not lost"
        for parent in parents_of(number, options.seed):
            if ends.get(tags[parent], len(log)) > min(starts[number].values()):
                yield f"unit {number} started before its parent {parent} had ended"


def trial(options, store, folder):
    home = folder / "home"
    (folder / "log").touch()
    with Mongod(folder / "mongod") if store == "mongo" else contextlib.nullcontext() as mongod:
        url = f"{mongod.url}/chaos" if mongod else f"sqlite:///{home}/pilot.db"
        os.environ.update(PILOT_HOME=str(home), PILOT_DB_URL=url, PILOT_LEASE=str(LEASE), PYTHONWARNINGS="ignore")
        mongod_pids = lambda: {mongod.pid} if mongod else set()  # noqa: E731
        left = lambda: [each.pid for each in processes_of(home) if each.pid not in mongod_pids()]  # noqa: E731
        try:
            began, chaos = time.monotonic(), Chaos(options, folder, mongod)
            if problems := chaos.run():
                return problems
            took = time.monotonic() - began
            if mongod:
                mongod.wait_until_listening()
            session = Session(uid=NAME)
            manager = session.get_unit_managers()[0]
            units, pilots = manager.get_units(), {pilot.uid: pilot.state for pilot in manager.get_pilots()}
            log = [line.split() for line in (folder / "log").read_text().splitlines()]
            problems += audit(units, pilots, log, (folder / "acknowledged").read_text().split(), options)
            session.close()
            deadline = time.monotonic() + 30
            while left() and time.monotonic() < deadline:
                time.sleep(0.2)
            problems += [f"process {pid} is left" for pid in left()]
        finally:
            kill_all(left)
    if chaos.faults.total() < options.faults:
        problems.append(f"only {chaos.faults.total()} faults were dealt")
    states = Counter(pilots.values())
    print(
        f"{store}: {sum(unit.state == DONE for unit in units)} of {len(units)} units Done in {took:.0f} s, "
        f"{chaos.faults.total()} faults, {states[FAILED]} pilots lost ({states[ACTIVE]} Active at the end), "
        f"{sum(event == 'start' for event, *_ in log) - len(units)} tries repeated\n  "
        + ", ".join(f"{fault} {count}" for fault, count in sorted(chaos.faults.items()))
    )
    return problems


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "mongo"], help="default: one after the other")
    parser.add_argument("--units", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=100, help="at least so many per store")
    parser.add_argument("--every", type=float, default=2.0, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=1, help="of the graph and the dice; timing still varies")
    parser.add_argument("--script", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script:
        return script(options)
    failed = False
    for store in [options.store] if options.store else ["sqlite", "mongo"]:
        folder = Path(tempfile.mkdtemp(prefix=f"pilot-chaos-{store}-"))
        print(f"{store}: seed {options.seed}, in {folder}", flush=True)
        if problems := trial(options, store, folder):
            print(f"{store}: {len(problems)} problems; the folder is kept", *problems[:20], sep="\n  ")
            failed = True
        else:
            shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
