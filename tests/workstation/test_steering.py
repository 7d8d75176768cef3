"""`pause`, `resume` and `update_units` on real pilots."""

import os
import threading

import pytest

from pilot import DONE, EXECUTING, FAILED, BadParameter, IncorrectState, actor
from pilot.client.api import steering
from tests.support import eventually, manager_with


def test_no_unit_starts_after_a_pause_although_many_were_sent_ahead(session, tmp_path, capfd):
    manager, log = manager_with(session), tmp_path / "log"
    log.touch()

    def note():
        with open(log, "a") as file:
            file.write(".")

    manager.submit_units([{"function": note}] * 6000)
    eventually(lambda: log.stat().st_size > 300)
    manager.pause()
    counts = manager.counts()
    started = counts.get(DONE, 0) + counts.get(EXECUTING, 0)
    waiter = threading.Thread(target=manager.wait_units)
    waiter.start()
    eventually(lambda: "it is paused, and this wait goes on" in capfd.readouterr().err)
    assert manager.paused and log.stat().st_size == started < 6000
    manager.resume()
    waiter.join(150)
    assert manager.counts() == {DONE: 6000} and log.stat().st_size == 6000


def test_an_actor_waits_through_a_pause_and_its_calls_take_no_update(manager, monkeypatch):
    monkeypatch.setattr(steering, "_RECALL_TIMEOUT", 1000)  # A pause that waited for the replica would hang.

    @actor(cores=0)
    class Echo:
        def say(self, word):
            return word

    echo = Echo.start()
    assert echo.say.distribute_and_wait(1) == 1
    manager.pause()
    call = echo.say.distribute(2)
    with pytest.raises(IncorrectState, match="a call of an actor"):
        manager.update_units(call, cores=2)
    assert manager.submit_units({"executable": "true"}).wait(timeout=0.5) == call.state == "Unscheduled"
    manager.resume()
    assert call.result() == 2


def test_waiting_units_take_new_fields(session, url, tmp_path):
    manager = manager_with(session, {"cores": 2, "gpus": ["7"]})
    first = manager.submit_units({"command": f"until [ -e {tmp_path}/go ]; do sleep 0.05; done", "cores": 2})
    call, slow, last = manager.submit_units(
        [
            {"function": os.getenv, "args": ["CUDA_VISIBLE_DEVICES"], "memory": "1M"},
            {"command": "sleep 100"},
            {"command": "true", "timeout": 0.001, "pre_exec": "sleep 0.3"},
        ]
    )
    first.wait(EXECUTING)
    assert manager.update_units(cores=2) == [call, slow, last]
    assert manager.update_units([first, slow], timeout=0.2) == [slow]
    assert manager.update_units(last, priority=3, timeout=None) is last
    manager.update_units(call.uid, gpus=1)
    with pytest.raises(IncorrectState, match="Executing"):
        manager.update_units(first, priority=1)
    for changes, words in [
        ({"cores": 3}, "would fit no pilot"),
        ({"command": "ls"}, "cannot change command"),
        ({"gpu_slots": 1}, "not both"),
        ({"priority": "high"}, "priority cannot be"),
        ({}, "needs a change"),
    ]:
        with pytest.raises(BadParameter, match=words):
            manager.update_units(**changes)
    (tmp_path / "go").touch()
    assert manager.wait_units([last, call, slow]) == [DONE, DONE, FAILED]
    assert last.start_time < call.start_time < slow.start_time
    assert call.result() == "7" and "timeout" in slow.reason
    assert (call.description.cores, call.description.memory) == (2, 1 << 20)
