"""One chaos run on one store."""

import contextlib
import os
import time
from collections import Counter

from pilot import ACTIVE, CANCELED, DONE, FAILED
from tests.chaos.audit import Audit, Evidence
from tests.chaos.faults import ProcessChaos, read_log
from tests.chaos.plan import LEASE
from tests.chaos.stored import read_and_close
from tests.chaos.work import blocked
from tests.servers import kill_all
from tests.servers.mongo import Mongod
from tests.support import processes_of


class Trial:
    """A subclass has `run`, which returns the problems that it finds, and `settle`, `read_store` and `processes`."""

    def __init__(self, plan, store):
        self.plan, self.store = plan, store
        self.evidence, self.faults, self.seconds = None, Counter(), 0

    def work(self, chaos):
        """Run the script under faults, gather the evidence, and close the Session."""
        folder, began = self.plan.folder, time.monotonic()
        pipes = blocked.OtherEnds(self.plan)
        pipes.start()
        try:
            if problems := chaos.run():
                return problems
        finally:
            pipes.stop()
        self.faults, self.seconds = chaos.faults, time.monotonic() - began
        still_read = [pipe.name for pipe in folder.glob("pipes/*") if blocked.has_reader(pipe)]
        problems = self.settle()
        units, pilots = self.read_store()
        self.evidence = Evidence(
            units=units,
            pilots=pilots,
            struck=chaos.struck,
            log=read_log(folder),
            acknowledged=(folder / "acknowledged").read_text().split(),
            opened=pipes.opened,
            received=pipes.received,
            still_read=still_read,
        )
        return problems

    def await_no_processes(self):
        deadline = time.monotonic() + 30
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.2)
        return [f"process {pid} is left" for pid in self.processes()]

    def audit(self):
        yield from Audit(self.plan, self.evidence).problems()
        if self.faults.total() < self.plan.faults:
            yield f"only {self.faults.total()} faults were dealt"

    def summary(self):
        audit, units = Audit(self.plan, self.evidence), self.evidence.units
        pilots = Counter(pilot.state for pilot in self.evidence.pilots.values())
        done = Counter(unit.name.partition("/")[0] for unit in units if unit.finals[-1:] == [DONE])
        repeated = Counter(unit.name.partition("/")[0] for unit in units for _ in audit.tries[unit.uid][1:])
        children = sum(bool(unit.spawner) and unit.finals == [CANCELED] for unit in units)
        opened, cancelled = audit.blocked_counts()
        return "\n  ".join(
            [
                f"{self.store}: {len(units)} units in {self.seconds:.0f} s, {children} nested units Canceled, "
                f"{pilots[FAILED]} pilots lost ({pilots[ACTIVE]} Active at the end)",
                _listed("units Done", done),
                _listed("tries repeated", repeated),
                _listed("faults", self.faults),
                _listed("blocked units", Counter(opened=opened, cancelled=cancelled)),
            ]
        )


class LocalTrial(Trial):
    mongod = None

    def run(self):
        """This sets Pilot's variables in the environment."""
        folder = self.plan.folder
        home = folder / "home"
        (folder / "log").touch()
        with Mongod(folder / "mongod") if self.store == "mongo" else contextlib.nullcontext() as self.mongod:
            url = f"{self.mongod.url}/chaos" if self.mongod else f"sqlite:///{home}/pilot.db"
            os.environ.update(PILOT_HOME=str(home), PILOT_DB_URL=url, PILOT_LEASE=str(LEASE), PYTHONWARNINGS="ignore")
            try:
                if problems := self.work(ProcessChaos(self.plan, self.mongod)):
                    return problems
                problems = self.await_no_processes()
            finally:
                kill_all(self.processes)
        return [*self.audit(), *problems]

    def settle(self):
        if self.mongod:
            self.mongod.wait_until_listening()
        return []

    def read_store(self):
        return read_and_close()

    def processes(self):
        found = processes_of(self.plan.folder / "home")
        return [each.pid for each in found if not self.mongod or each.pid != self.mongod.pid]


def _listed(what, counts):
    return f"{counts.total()} {what}: " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
