"""A unit that overwrites a file waits for its earlier users, even if a writer between them never runs."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Files, Need, Outcome
from tests.simulation.machine import new_unit

from .harness import MANAGER, Harness, ran

READS, WRITES = Files(reads=("/data/file",)), Files(writes=("/data/file",))


@pytest.fixture(params=[READS, WRITES, Files(reads=("/data",))], ids=["reader", "writer", "folder's reader"])
def harness(request):
    harness = Harness()
    harness.add_pilot("p", cores=8)
    assert ran(harness.submit("first", files=request.param)) == ["first"]
    return harness


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("between", [["a"], ["a", "b"]])
@pytest.mark.parametrize("files", [WRITES, Files(writes=("/data",))], ids=["file", "folder"])
def test_a_writer_that_follows_cancelled_ones(harness, files, between, restart):
    harness.submit(*between, files=files)
    harness.cancel(*between)
    if restart:
        harness.restart()
    assert harness.submit("last", files=files) == []
    assert ran(harness.end("first")) == ["last"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_writer_whose_predecessors_are_cancelled_while_it_waits(harness, restart):
    harness.submit("fails")
    harness.submit("a", files=WRITES, parents=(("fails", Need.DONE),))
    harness.submit("in place", files=Files(reads=READS.reads, writes=WRITES.writes))
    harness.submit("last", files=WRITES)
    harness.submit("reads last", files=READS)
    assert harness.end("fails", m.Cause.FAILED) == []
    if restart:
        assert harness.restart() == []
    assert [ran(harness.end(uid)) for uid in ("first", "last")] == [["last"], ["reads last"]]


def test_a_writer_that_follows_a_cache_hit(harness):
    harness.submit("hit", files=WRITES, cache_key="key", cached=True, outcome=Outcome())
    assert harness.submit("middle", files=WRITES) == []
    harness.cancel("middle")
    harness.request(m.SubmitUnits([new_unit("hit", MANAGER, files=WRITES, cache_key="key")], derived=["hit"]))
    assert harness.submit("last", files=WRITES) == []
    assert ran(harness.end("first")) == ["last"]


def retry(harness, *uids, files=WRITES):
    return harness.try_request(m.RetryUnits([new_unit(uid, MANAGER, files=files) for uid in uids]))


@pytest.mark.parametrize("restart", [False, True])
def test_a_retry_waits_for_the_earlier_and_the_later_users_of_its_outputs(harness, restart):
    harness.submit("writer", files=WRITES)
    harness.cancel("writer")
    assert (retry(harness, "writer"), harness.refusal) == ([], None)
    assert ran(harness.end("first")) == ["writer"]
    harness.end("writer")
    assert ran(harness.submit("reader", files=READS)) == ["reader"]
    assert (retry(harness, "writer"), harness.refusal) == ([], None)
    if restart:
        assert harness.restart() == []
    assert ran(harness.end("reader")) == ["writer"]


def test_writers_that_are_retried_together_keep_their_order(harness):
    harness.submit("a", "b", "c", files=WRITES)
    harness.cancel("first", "a", "b", "c")
    harness.end("first", m.Cause.CANCELED)
    assert ran(retry(harness, "a", "b", "c")) == ["a"]
    assert [ran(harness.end(uid)) for uid in "ab"] == [["b"], ["c"]]


def test_a_retry_is_refused_while_a_writer_that_came_after_it_is_unfinished(harness):
    harness.submit("a", "b", "c", files=WRITES)
    harness.end("first")
    assert ran(harness.end("a", m.Cause.FAILED)) == ["b"]
    assert retry(harness, "a") == []
    assert "b was to come after a" in harness.refusal.message
    assert ran(harness.end("b")) == ["c"]
    assert (retry(harness, "a"), harness.refusal) == ([], None)
    assert ran(harness.end("c")) == ["a"]
