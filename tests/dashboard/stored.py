"""Sessions written straight into a store, where a test needs exact times or very many units."""

import contextlib

from msgspec.msgpack import encode

from pilot import State
from pilot.client.connection.addresses import resolve_address
from pilot.model import history
from pilot.model.messages import Entry
from pilot.model.records import Assignment, Attempt, Manager, Node, Outcome, Pilot, PilotSpec, Place, Profile, Unit
from pilot.model.records import Session as SessionRecord
from pilot.model.work import Work, encode_settings
from pilot.store import connect
from pilot.store.session_store import SessionStore

START = 1_700_000_000.0


def _history(*steps):
    packed = b""
    for state, seconds in steps:
        packed = history.extended(packed, state, START + seconds, 1)
    return packed


def stored_unit(number, state, *spans, name=None, manager="umgr", **needs):
    """`spans` are its tries, in seconds from START. All but the last have failed."""
    places = (Place(0, devices=(0,) if needs.get("gpus") or needs.get("gpu_slots") else ()),)
    work = encode(Work(encode_settings({"executable": "echo", "arguments": [f"a {number}"]})))
    unit = Unit(f"unit.{number:06d}", manager, encode(Profile(**needs)), work, state, 1, order=number, name=name)
    unit.history = _history((State.SCHEDULING, 0), (state, spans[-1][-1] if spans else 0))
    unit.tries = len(spans)
    for position, (start, *stop) in enumerate(spans, 1):
        if stop:
            code, reason = (0, None) if state is State.DONE and position == len(spans) else (1, "it exited with code 1")
            unit.attempts += (Attempt("pilot.a", START + start, START + stop[0], places, code, reason),)
            unit.outcome, unit.reason = Outcome(code), reason
        else:
            unit.assignment, unit.pilot = Assignment(places, started=START + start), "pilot.a"
    return unit


def store_session(uid, units, folder, cores=4, seconds=None):
    """Write only the journal, as if the service died before any fold. The one pilot ends after `seconds`."""
    steps = [(State.ACTIVE, 0), *([(State.DONE, seconds)] if seconds else [])]
    nodes = (Node(0, "node1", 1, cores, 1 << 30, ("0", "1"), (0, 0)),)
    spec = PilotSpec(slots_per_gpu=4)
    pilot = Pilot("pilot.a", None, spec, steps[-1][0], 1, _history(*steps), serves=("umgr",), nodes=nodes)
    managers = {
        each: Manager(each, "backfilling", hidden=each != "umgr", entry=1) for each in {u.manager for u in units}
    }
    for unit in units:
        counts = managers[unit.manager].counts
        counts[unit.state] = counts.get(unit.state, 0) + 1
    with contextlib.closing(connect(resolve_address())) as backend:
        store = SessionStore(backend, uid)
        store.records.create(SessionRecord(uid, START, "elsewhere", str(folder)))
        store.journal.append(Entry(1, "service", None, list(managers.values()), [pilot], units, []), {})
