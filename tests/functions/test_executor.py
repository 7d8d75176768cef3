import asyncio
import concurrent.futures as cf
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool

import dask
import pytest

from pilot import CANCELED, BadParameter, Executor, PilotException, Stalled, UnitFailed, UnitManager, task
from pilot.client.api import session as sessions
from tests.support import eventually, is_running, manager_with, run_script


def test_it_serves_those_who_take_an_executor(url):
    with Executor(cores=2) as pool:
        assert isinstance(pool, cf.Executor)
        futures = [pool.submit(pow, number, exp=2) for number in range(20)]
        called = []
        futures[0].add_done_callback(called.append)
        assert sorted(future.result() for future in cf.as_completed(futures)) == [n * n for n in range(20)]
        assert called == futures[:1]
        assert list(pool.map(divmod, [7, 9], [2, 4, 6], chunksize=5)) == [(3, 1), (2, 1)]
        assert isinstance(pool.submit(int, "x").exception(), ValueError)

        async def main():
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -3)

        assert asyncio.run(main()) == 3
        squares = [dask.delayed(pow)(number, 2) for number in range(10)]
        assert dask.compute(dask.delayed(sum)(squares), scheduler=pool) == (285,)
        last = pool.submit(lambda: (time.sleep(0.2), os.getpid())[1])
    assert not is_running(last.result(0)) and not sessions.open_sessions
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_cancelling(url, session, tmp_path):
    def until(flag):
        while not flag.exists():
            time.sleep(0.01)
        return "released"

    manager = manager_with(session, {"cores": 1})
    pool = Executor(manager)
    running, queued = pool.submit(until, tmp_path / "go"), pool.submit(os.mkdir, tmp_path / "never")
    eventually(running.running)
    assert not running.cancel() and queued.cancel() and queued.cancelled()
    assert cf.wait([running, queued], return_when=cf.FIRST_COMPLETED) == ({queued}, {running})
    assert queued.unit.state == CANCELED
    with pytest.raises(TimeoutError):
        list(pool.map(os.mkdir, [tmp_path / "nor", tmp_path / "this"], timeout=0.1))
    rest = [pool.submit(os.mkdir, tmp_path / "no") for _ in range(3)]
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in rest) and not running.done()
    (tmp_path / "go").touch()
    pool.shutdown()
    assert running.result(0) == "released"
    assert manager.wait_units() == ["Done", *[CANCELED] * 6] and os.listdir(tmp_path) == ["go"]

    ended = Executor().submit(time.sleep, 600)
    eventually(ended.running)
    ended.unit.cancel()
    with pytest.raises(cf.CancelledError):
        ended.result()

    def nested():
        with Executor() as inner:
            return sum(future.result() for future in cf.wait([inner.submit(abs, -n) for n in range(4)]).done)

    assert Executor().submit(nested).result() == 6  # on one core


def test_futures_that_cannot_end_say_why(session):
    with Executor(UnitManager(session)) as pool, pytest.raises(Stalled, match="no live pilot"):
        pool.submit(int).result()


@pytest.mark.parametrize(
    "given",
    [
        {"max_workers": 0},
        {"max_workers": -1},
        {"max_workers": "2"},
        {"initializer": 5},
        {"max_tasks_per_child": 0},
        {"max_tasks_per_child": 1.5},
    ],
    ids=str,
)
def test_bad_arguments_raise_what_the_standard_pool_raises(given):
    with pytest.raises((TypeError, ValueError)) as standard:
        cf.ProcessPoolExecutor(**given)
    with pytest.raises(standard.type, match=next(iter(given))) as ours:
        Executor(**given)
    assert isinstance(ours.value, BadParameter) and not sessions.open_sessions


def test_map_takes_items_only_as_its_buffer_has_room(manager):
    taken, pool = [], Executor(manager)

    def numbers():
        for number in range(20):
            taken.append(number)
            yield -number

    for chunksize, ahead in (1, 2), (3, 6):
        taken.clear()
        results = pool.map(abs, numbers(), chunksize=chunksize, buffersize=2)
        assert len(taken) == ahead
        for position, value in enumerate(results):
            assert value == position and min(20, position + 2) <= len(taken) <= position + 1 + ahead
        assert value == 19
    for kind, given in (
        (ValueError, {"chunksize": 0}),
        (ValueError, {"buffersize": 0}),
        (TypeError, {"buffersize": 2.0}),
    ):
        with pytest.raises(kind, match=next(iter(given))) as caught:
            pool.map(abs, [1], **given)
        assert isinstance(caught.value, BadParameter)
    with pytest.raises(TimeoutError):
        next(pool.map(time.sleep, [600], timeout=-0.01))


PROGRAM = """
import concurrent.futures, functools, multiprocessing, os, sys, pilot, tables

TABLE, STATE = None, {}
ALIAS, NESTED = STATE, {"state": STATE}

class Model:
    weights, seen = None, []

@functools.cache
def token():
    return os.urandom(8)

def init(value, queue, counter, lock):
    global TABLE, FRESH, TOKEN, SHARED
    TABLE, FRESH, TOKEN, SHARED = [value], "fresh", token(), (queue, counter, lock)
    STATE["k"], Model.weights, marked.mark, tables.LOADED = value, value, value, value
    Model.seen.append(value)
    tables.ROWS.append(value)
    os.environ["OMP_NUM_THREADS"] = "7"
    os.chdir("/")
    with counter.get_lock():
        counter.value += 1

def read():
    return TABLE, FRESH, STATE, Model.weights, Model.seen, tables.LOADED, tables.rows(), token() == TOKEN
def marked(): return marked.mark
def aliased(state=STATE): return ALIAS, NESTED, state, ALIAS is STATE
def place(): return os.getcwd(), os.environ["OMP_NUM_THREADS"]
def count():
    with SHARED[2]:
        SHARED[0].put(len(TABLE))
    TABLE.append(None)

def outcome(kind):
    queue, counter = multiprocessing.Queue(), multiprocessing.Value("i", 0)
    with kind(1, None, init, ("set", queue, counter, multiprocessing.Lock())) as pool:
        calls = [read, marked, aliased, place, count, functools.partial(read), count, tables.rows, marked, read]
        found = [pool.submit(call).result() for call in calls]
        tables.ROWS.append("by the script")
        found.append(pool.submit(read).result())
        tables.ROWS.clear()
        return found, queue.get(timeout=30), queue.get(timeout=30), counter.value

standard, ours = outcome(concurrent.futures.ProcessPoolExecutor), outcome(pilot.Executor)
assert ours == standard and ours[0][0][0] == ["set"], (ours, standard)
"""


def test_every_call_sees_what_the_initializer_has_set_as_in_the_standard_pool(url, tmp_path):
    (tmp_path / "tables.py").write_text("LOADED, ROWS = None, []\ndef rows(): return ROWS\n")
    run_script(tmp_path, PROGRAM)


def test_initialized_workers_serve_one_executor_and_keep_its_cached_results_apart(url, manager):
    def mark():
        return os.environ.get("MARK"), os.getpid()

    def set_mark(value):
        os.environ["MARK"] = value

    cached = {"cache": True, "cores": 2}
    pools = [Executor(initializer=set_mark, initargs=[value], options=cached) for value in "aba"] + [Executor()]
    first, second, again, plain = (pool.submit(mark).result() for pool in pools)
    assert [first[0], second[0], plain[0]] == ["a", "b", None] and again == first
    assert len({first[1], second[1], plain[1]}) == 3
    assert pools[0].submit(lambda: task(mark).distribute().result()[0]).result() is None


def test_a_retry_runs_the_mended_initializer(tmp_path):
    (tmp_path / "lib.py").write_text("X = None\ndef init():\n    global X\n    X = 0\ndef f(): return 6 / X\n")
    source = """
        import pathlib, pilot, lib
        with pilot.Session() as session:
            future = pilot.Executor(initializer=lib.init).submit(lib.f)
            assert isinstance(future.exception(), ZeroDivisionError)
            (path := pathlib.Path(lib.__file__)).write_text(path.read_text().replace("X = 0", "X = 2.0"))
            session.get_unit_managers()[0].retry_units([future.unit.uid])
            print(future.unit.result())
    """
    assert run_script(tmp_path, source).strip() == "3.0"


def test_a_failing_initializer_breaks_the_executor(url):
    def fail(submitted):
        submitted.wait(60)
        int("x")

    with Executor(2, initializer=fail, initargs=(submitted := multiprocessing.Event(),)) as pool:
        futures = [pool.submit(abs, number) for number in range(20)]
        submitted.set()
        for future in futures:
            assert isinstance(error := future.exception(), BrokenProcessPool) and isinstance(error, PilotException)
            assert isinstance(error.__cause__, ValueError)
        with pytest.raises(BrokenProcessPool, match="initializer raised ValueError"):
            pool.submit(abs, 1)


def test_a_worker_exits_after_its_number_of_calls(url):
    with Executor(1, initializer=os.umask, initargs=(0o077,), max_tasks_per_child=3) as pool:
        pids, masks = zip(*pool.map(lambda _: (os.getpid(), os.umask(0)), range(7)), strict=True)
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 3, 1]
    assert masks == (0o077, 0, 0, 0o077, 0, 0, 0o077)


@pytest.mark.parametrize("more", [{"cores": 5}, {"options": {"cores": 0.25}}], ids=str)
def test_max_workers_bounds_the_calls_that_run_at_once(more):
    with multiprocessing.Manager() as shared, Executor(2, **more) as pool:
        futures = [pool.submit(barrier.wait, 60) for barrier in [shared.Barrier(2)] * 6]
        assert not any(future.exception() for future in futures)
    spans = [(future.unit.start_time, future.unit.stop_time) for future in futures]
    assert max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans) == 2


def test_a_lost_worker_or_a_call_that_cannot_be_sent_harms_no_other_call(manager):
    pool = Executor(manager)
    error = pool.submit(signal.raise_signal, signal.SIGKILL).exception()
    assert isinstance(error, BrokenProcessPool) and isinstance(error, UnitFailed)
    with pytest.raises(pickle.PicklingError) as caught:
        pool.submit(id, threading.Lock())
    assert isinstance(caught.value, BadParameter) and pool.submit(abs, -1).result() == 1


def test_results_and_executors_that_nobody_holds_are_freed(url):
    pool = Executor(2)
    slow = pool.submit(time.sleep, 600)
    eventually(slow.running)
    watched = weakref.ref(pool.submit(set).result())
    eventually(lambda: watched() is None)
    worker = pool.submit(os.getpid)
    del pool
    gc.collect()
    assert is_running(worker.result()) and slow.running()
    slow.unit.cancel()
    eventually(lambda: not sessions.open_sessions and not is_running(worker.result()))


def test_done_callbacks_have_run_at_shutdown_and_at_exit_and_no_call_is_taken_then(url, tmp_path):
    source = """
        import atexit, time

        @atexit.register
        def late():
            try:
                pool.submit(abs, 1)
            except RuntimeError:
                print("refused")

        import pilot

        def slowly(future):
            time.sleep(1)
            print(future.result())

        with pilot.Executor(1) as pool:
            pool.submit(abs, -1).add_done_callback(slowly)
            pool.submit(abs, -1).add_done_callback(lambda future: pool.shutdown())
        print("ended")
        pool = pilot.Executor(1)
        pool.submit(abs, -2).add_done_callback(slowly)
    """
    assert run_script(tmp_path, source).split() == ["1", "ended", "2", "refused"]
