"""Turns tries into events of Chrome's trace format, which Perfetto reads."""

import heapq
from collections import defaultdict

from .rows import Row


def trace_events(tries: list[Row], now: float) -> list[Row]:
    """Each node of a pilot becomes a process, with as many threads as it ran units at once."""
    events: list[Row] = []
    processes: dict[tuple[str, str], int] = {}
    lanes: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # Each is a heap of (end time, lane).
    origin = min((each["start_time"] for each in tries), default=0)
    for each in sorted(tries, key=lambda each: each["start_time"]):
        start, stop = (round((moment - origin) * 1e6) for moment in (each["start_time"], each["stop_time"] or now))
        for place in each["places"]:
            if (key := (each["pilot_id"], place["node"])) not in processes:
                processes[key] = len(processes) + 1
                events.append(_title("process_name", processes[key], 0, f"{key[1]} ({key[0]})"))
            busy = lanes[process := processes[key]]
            if busy and busy[0][0] <= start:
                lane = heapq.heappop(busy)[1]
            else:
                lane = process * 1_000_000 + len(busy)  # Thread ids must be unique across processes.
                events.append(_title("thread_name", process, lane, f"slot {len(busy)}"))
            heapq.heappush(busy, (stop, lane))
            facts = {name: each[name] for name in ("uid", "state", "exit_code", "reason")} | place
            when = {"ph": "X", "pid": process, "tid": lane, "ts": start, "dur": max(0, stop - start)}
            events.append(when | {"name": each["name"] or each["uid"], "cat": each["state"], "args": facts})
    return events


def _title(kind: str, process: int, thread: int, text: str) -> Row:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": text}}
