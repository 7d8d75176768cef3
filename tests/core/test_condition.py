"""The condition variable of the mirror and of futures."""

import threading

import pytest

from pilot.client.connection.condition import Condition


@pytest.mark.parametrize(
    ("ready", "woken"), [(None, True), (lambda: 1, True), (lambda: 0, False), (lambda: 1 / 0, True)]
)
def test_only_a_waiter_that_has_something_to_do_is_woken(ready, woken):
    condition, answers = Condition(), []

    def notify():
        with condition:
            answers.append(condition.notify_ready())
            condition.notify_all()

    with condition, condition:
        (thread := threading.Thread(target=notify)).start()
        assert condition.wait(60, ready)
        assert not condition.notify_ready() and not condition.wait(0)
    thread.join()
    assert answers == [woken]
