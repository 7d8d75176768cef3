"""`python -m benchmarks.simulated_agents SESSION PILOT...`: agents that end each unit at once, until stdin closes.

Each has the real agent's link to the store, with its threads, heartbeats and batches.
"""

import os
import sys
import time

from pilot.agent.core.execution import Delivery
from pilot.agent.link.link import Link
from pilot.client.connection.addresses import resolve_address
from pilot.model.messages import Cause, Ended, Hello, Run
from pilot.model.records import Node, Outcome, Place
from pilot.store import connect
from pilot.store.session_store import SessionStore
from pilot.system.linux import steady_time


def play(store: SessionStore, pilot: str) -> None:
    def deliver(deliveries: list[Delivery]) -> None:
        now = steady_time()
        for order, _ in deliveries:
            if isinstance(order, Run):
                link.reports.add(Ended(order.uid, order.attempt, now, now, Place(0), Cause.SUCCEEDED, Outcome(0)))
        link.reports.flush()

    link = Link(store, pilot, 1 << 30, deliver, spool=os.devnull)
    node = Node(0, "simulated", os.getpid(), 2, 1 << 30, epoch=time.time() - steady_time())
    link.reports.add(Hello(pilot, node, 1, steady_time(), None))
    link.reports.flush()
    link.start()


if __name__ == "__main__":
    shared = SessionStore(connect(resolve_address()), sys.argv[1])
    for uid in sys.argv[2:]:
        play(shared, uid)
    sys.stdin.read()
    os._exit(0)
