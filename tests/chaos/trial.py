"""One chaos run on one store."""

import contextlib
import os
import time
from collections import Counter

from pilot import ACTIVE, CANCELED, DONE, FAILED, Session
from tests.chaos.audit import Audit, Evidence, Stored
from tests.chaos.faults import Chaos, read_log
from tests.chaos.plan import LEASE, SESSION
from tests.chaos.work import blocked
from tests.servers import kill_all
from tests.servers.mongo import Mongod
from tests.support import processes_of


class Trial:
    def __init__(self, plan, store):
        self.plan, self.store = plan, store
        self.evidence, self.faults, self.seconds = None, Counter(), 0

    def run(self):
        """Return the problems that the run shows. This sets Pilot's variables in the environment."""
        folder = self.plan.folder
        home = folder / "home"
        (folder / "log").touch()
        with Mongod(folder / "mongod") if self.store == "mongo" else contextlib.nullcontext() as mongod:
            url = f"{mongod.url}/chaos" if mongod else f"sqlite:///{home}/pilot.db"
            os.environ.update(PILOT_HOME=str(home), PILOT_DB_URL=url, PILOT_LEASE=str(LEASE), PYTHONWARNINGS="ignore")

            def left():
                return [each.pid for each in processes_of(home) if not mongod or each.pid != mongod.pid]

            try:
                if problems := self._work(mongod):
                    return problems
                deadline = time.monotonic() + 30
                while left() and time.monotonic() < deadline:
                    time.sleep(0.2)
                problems += [f"process {pid} is left" for pid in left()]
            finally:
                kill_all(left)
        if self.faults.total() < self.plan.faults:
            problems.append(f"only {self.faults.total()} faults were dealt")
        return [*Audit(self.plan, self.evidence).problems(), *problems]

    def _work(self, mongod):
        """Run the script under faults, gather the evidence, and close the Session."""
        folder, began = self.plan.folder, time.monotonic()
        chaos, pipes = Chaos(self.plan, mongod), blocked.OtherEnds(self.plan)
        pipes.start()
        try:
            if problems := chaos.run():
                return problems
        finally:
            pipes.stop()
        self.faults, self.seconds = chaos.faults, time.monotonic() - began
        if mongod:
            mongod.wait_until_listening()
        session = Session(uid=SESSION)
        manager = session.get_unit_managers()[0]
        self.evidence = Evidence(
            units=[Stored.of(unit) for unit in manager.get_units()],
            pilots={pilot.uid: pilot.state for pilot in manager.get_pilots()},
            log=read_log(folder),
            acknowledged=(folder / "acknowledged").read_text().split(),
            opened=pipes.opened,
            received=pipes.received,
            still_read=[pipe.name for pipe in folder.glob("pipes/*") if blocked.has_reader(pipe)],
        )
        session.close()
        return []

    def summary(self):
        audit, units = Audit(self.plan, self.evidence), self.evidence.units
        pilots = Counter(self.evidence.pilots.values())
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
                _listed("kills and pauses", self.faults),
                _listed("blocked units", Counter(opened=opened, cancelled=cancelled)),
            ]
        )


def _listed(what, counts):
    return f"{counts.total()} {what}: " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
