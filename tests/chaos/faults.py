"""Kills and pauses the processes of a Session while its script runs."""

import contextlib
import pickle
import random
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil

from tests.chaos.plan import LEASE, LOSSES, Tag
from tests.faults.victims import roles

PROVEN = 30  # After so many ends in the log, the service knows that a pilot has run units.
RECENT = 4000  # A try that started more lines ago than this has ended, though it may not have logged that.
# Faults stop while no try has ended for so many seconds. Otherwise a kill could end a hang and so hide it, and on a
# slow machine processes would be killed faster than they start.
HOLD_AFTER = 2 * LEASE


class Chaos:
    """Runs the script, and starts it again when it has been killed. A subclass has `strike` and `script_command`."""

    struck = None
    stuck_after = 120  # The run fails after so many seconds in which no try ends.

    def __init__(self, plan):
        self.plan, self.folder = plan, plan.folder
        self.rng = random.Random(plan.seed)
        self.faults = Counter()
        self.mending = {}  # by victim: the timer that resumes or restarts it
        (self.folder / "plan").write_bytes(pickle.dumps(plan))
        self.start_script()

    def start_script(self):
        with open(self.folder / "script.log", "ab") as log:
            self.script = subprocess.Popen(self.script_command(), stdout=log, stderr=log)

    def run(self):
        """Strike until the script has seen every unit end."""
        ends, grew = 0, time.monotonic()
        try:
            while self.script.poll() in (None, -9):
                time.sleep(self.plan.every * self.rng.uniform(0.2, 1.8))
                log = read_log(self.folder)
                if log and self.plan.faults and time.monotonic() - grew < HOLD_AFTER:
                    self.mending = {victim: timer for victim, timer in self.mending.items() if timer.is_alive()}
                    self.strike(log)
                if ends != (ends := sum(event == "end" for event, *_ in log)):
                    grew = time.monotonic()
                elif time.monotonic() - grew > self.stuck_after:
                    return [f"no try has ended for {self.stuck_after} s"]
        finally:
            self.finish()
        return (
            [f"the script ended with {self.script.poll()}: {(self.folder / 'script.log').read_text()[-2000:]}"]
            if self.script.poll()
            else []
        )

    def finish(self):
        for timer in self.mending.values():
            timer.join()

    def mend(self, victim, seconds, action):
        self.mending[victim] = threading.Timer(seconds, action)
        self.mending[victim].start()

    def record(self, kind, detail):
        self.faults[kind] += 1
        with open(self.folder / "faults.log", "a") as file:
            print(time.strftime("%X"), f"{kind}: {detail}", file=file)


class ProcessChaos(Chaos):
    def __init__(self, plan, mongod):
        self.mongod = mongod
        super().__init__(plan)

    def script_command(self):
        return [sys.executable, "-m", "tests.chaos.script", self.folder / "plan"]

    def start_mongod(self):
        self.mongod.kill()  # This waits for the killed server to be gone, which can take seconds.
        self.mongod.launch()

    def strike(self, log):
        found = roles(self.folder / "home")
        pilots = _pilots_to_strike(log)
        for role in ("agent", "supervisor"):
            found[role] = [each for each in found[role] if _pilot_of(each) in pilots]
        found["script"] = [psutil.Process(self.script.pid)] if self.script.poll() is None else []
        found["mongod"] = [psutil.Process(self.mongod.pid)] if self.mongod and self.mongod.running else []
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
                    self.mend(victim, seconds / 2, self.start_script if role == "script" else self.start_mongod)
            self.record(f"{verb} {role}", f"{victim.pid} for {seconds:.1f} s")


def read_log(folder):
    """The event, unit and tag of each whole line."""
    return [tuple(line.split()) for line in (folder / "log").read_text().split("\n")[:-1]]


def spared_pilots(log):
    """Those whose loss might rightly fail a unit, which has lost several already."""
    latest = {uid: (event, Tag.of(tag)) for event, uid, tag in log[-RECENT:]}
    return {tag.pilot for event, tag in latest.values() if event != "end" and int(tag.number) >= LOSSES - 1}


def _pilots_to_strike(log):
    """The autoscaler would rightly give up after three pilots in a row that ran nothing."""
    ends = Counter(Tag.of(tag).pilot for event, _, tag in log if event == "end")
    return {pilot for pilot, count in ends.items() if count > PROVEN} - spared_pilots(log)


def _pilot_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("PILOT_ID")
    return None


def _resume(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
