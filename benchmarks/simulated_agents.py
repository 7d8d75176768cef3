"""`python -m benchmarks.simulated_agents own|shared SESSION NODES PILOT...`: agents that end each unit at once.

Each has the real agent's link to the store, with threads, heartbeats and batches of its own. They pose as agents on
another host, which no wake-up reaches. They end when stdin closes.

A real agent has its `own` MongoClient. A thousand of those keep most of a core busy while idle, with threads that wake
twice a second. That is no work of the service or the store, so a measurement of their rate lets the agents share one.
"""

import os
import resource
import socket
import sys
import threading
import time
from functools import cache, partial

from pymongo import MongoClient

from pilot.agent.core import events as e
from pilot.agent.link import link as links
from pilot.client.connection.addresses import resolve_address
from pilot.model.features import SUPPORTED
from pilot.model.messages import Cause, Ended, Hello, Run
from pilot.model.records import Node, Outcome, Place
from pilot.store.backends.mongo import MongoBackend
from pilot.store.backends.mongo_connection import ClientMaker
from pilot.store.session_store import SessionStore
from pilot.system.heartbeat import HEARTBEAT_INTERVAL
from pilot.system.linux import steady_time
from pilot.system.wakeups import Wakeup


def play(session: str, pilot: str, index: int, nodes: int, make_client: ClientMaker) -> links.Link:
    def post(event: e.Event) -> None:
        now, place = steady_time(), Place(index)
        orders = [order for order, _ in event.deliveries] if isinstance(event, e.OrdersArrived) else []
        for order in [event.order] if isinstance(event, e.FetchEnded) else orders:
            if isinstance(order, Run):
                link.reports.add(Ended(order.uid, order.attempt, now, now, place, Cause.SUCCEEDED, Outcome(0)))
        link.reports.flush()

    (backend := MongoBackend(resolve_address(), make_client, create=False)).format_version()
    link = links.Link(SessionStore(backend, session), pilot, 1 << 30, post, spool=os.devnull)
    node = Node(index, f"simulated{index}", os.getpid(), 2, 1 << 30, epoch=time.time() - steady_time())
    node.features = SUPPORTED
    link.reports.add(Hello(pilot, node, nodes, steady_time(), None))
    link.reports.flush()
    link.start()
    link.heartbeat_due.set()
    return link


def pace_heartbeats(playing: list[links.Link]) -> None:
    while True:
        time.sleep(HEARTBEAT_INTERVAL)
        for link in playing:
            link.heartbeat_due.set()


def main(clients: str, session: str, nodes: str, *pilots: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(1)  # Thousands of threads wait for one GIL here, and each would wake at this interval.
    socket.gethostname = lambda: "simulated"
    vars(links).update(is_listening=lambda uid: False, Wakeup=lambda uid: Wakeup(f"{uid}.afar"))
    make_client = cache(partial(MongoClient, maxPoolSize=None)) if clients == "shared" else MongoClient
    playing: list[links.Link] = []
    threading.Thread(target=pace_heartbeats, args=(playing,), daemon=True).start()
    for pilot in pilots:
        for index in range(int(nodes)):
            playing.append(play(session, pilot, index, int(nodes), make_client))
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
