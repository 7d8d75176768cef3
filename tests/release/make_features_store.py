"""Like `make_store.py`, for what the first release cannot write: value files, the user's modules and actors."""

import os
import sys
from pathlib import Path

from make_store import main, pause_service

import pilot

MODULE = """
FACTOR = 1

def lengths(*values):
    return [FACTOR * len(each) for each in values]
"""


class Odd(Exception):
    def __init__(self, number):
        super().__init__("too odd")
        self.number = number


@pilot.task(name="raised")
def fail():
    raise Odd(7)


@pilot.actor(name="counter", cores=0.5)
class Counter:
    def __init__(self, total):
        self.total = total

    def add(self, amount):
        self.total += amount
        return self.total


def fill(session):
    Path("measuring.py").write_text(MODULE)
    sys.path.insert(0, os.getcwd())
    import measuring

    measuring.FACTOR = 3
    manager, pilots = pilot.UnitManager(session), pilot.PilotManager(session)
    manager.add_pilots(pilots.submit_pilots({"cores": 1}))
    stored = pilot.put(b"c" * 270_000)
    large = pilot.task(lambda: b"ab" * 140_000, name="large").distribute()
    pilot.task(lambda: [stored], name="stored value").distribute()
    fail.distribute()
    manager.wait_units()
    pilots.cancel_pilots()
    pilots.wait_pilots()

    manager.pause()
    pilot.task(measuring.lengths).distribute(large, stored)
    counter = Counter.start(1)
    counter.add.distribute(10)
    pilot.task(lambda handle: handle.add.distribute_and_wait(100), name="through the handle").distribute(counter)
    pool = pilot.Executor(manager, options={"name": "initialized"}, initializer=lambda: os.environ.update(NOW="set up"))
    pool.submit(os.getenv, "NOW")
    manager.get_units()
    return pause_service(session)


if __name__ == "__main__":
    main(fill)
