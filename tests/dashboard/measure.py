"""Times the dashboard's answers on 100,000 units: `python -m tests.dashboard.measure sqlite|mongo`."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from pilot import DONE, FAILED, UNSCHEDULED
from tests.servers.mongo import Mongod

from .conftest import Dashboard
from .stored import store_session, stored_unit

QUESTIONS = (
    *("sessions?", "session?", "units?", "units?page=3999", "units?state=Failed", "units?search=run-9999"),
    *("unit?unit=unit.050000", "failures?", "activity?", "forecast?", "timeline?"),
)


def unit(number):
    start = number / 64
    if number > 90_000:
        return stored_unit(number, UNSCHEDULED, name=f"run-{number}")
    return stored_unit(number, DONE if number % 100 else FAILED, (start, start + 1), name=f"run-{number}")


def milliseconds(dashboard, question):
    url = f"http://127.0.0.1:{dashboard.port}/api/{question}&session=large"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {dashboard.token}"})
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        response.read()
    return 1000 * (time.perf_counter() - began)


def main(store):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        url = stack.enter_context(Mongod(Path(folder))).url if store == "mongo" else f"sqlite:///{folder}/pilot.db"
        os.environ.update(PILOT_HOME=folder, PILOT_DB_URL=url)
        store_session("large", [unit(number) for number in range(1, 100_001)], folder, cores=64, seconds=1410)
        dashboard = Dashboard()
        stack.callback(dashboard.stop)
        milliseconds(dashboard, "session?")  # folds the journal, as a service would have
        for question in QUESTIONS:
            print(f"{question:24}{statistics.median(milliseconds(dashboard, question) for _ in range(5)):6.0f} ms")
        print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main(sys.argv[1])
