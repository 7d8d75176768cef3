"""The service's thread for one pilot, with a launcher that fails."""

import threading
from types import SimpleNamespace

from msgspec.structs import replace

from pilot.model.errors import PilotException
from pilot.model.records import Ending, Pilot, PilotSpec
from pilot.model.states import State
from pilot.service.runtime import launching


def test_a_cancelled_pilot_whose_job_cannot_be_looked_up_is_still_polled_slowly(monkeypatch, tmp_path):
    queries = threading.Semaphore(0)

    def find():
        queries.release()
        raise PilotException("squeue does not answer")

    launcher = SimpleNamespace(find=find, poll_interval=60, close=lambda: None)
    monkeypatch.setattr(launching, "launcher_for", lambda _: launcher)
    pilot = Pilot("pilot", None, PilotSpec(), State.LAUNCHING)
    thread = launching.LauncherThread(pilot, None, SimpleNamespace(uid="session"), tmp_path, lambda _: None)
    thread.start()
    try:
        assert queries.acquire(timeout=30)
        thread.update(pilot := replace(pilot, ending=Ending(State.CANCELED, "it was cancelled"), kill=True))
        assert queries.acquire(timeout=30) and not queries.acquire(timeout=0.2)
    finally:
        thread.update(replace(pilot, state=State.CANCELED))
        thread.join()
