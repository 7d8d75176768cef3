import asyncio
import concurrent.futures as cf
import os
import time

import dask
import pytest

from pilot import CANCELED, Executor, Stalled, UnitManager
from pilot.client.api.session import open_sessions
from tests.support import eventually, is_running, manager_with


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
    assert not is_running(last.result(0)) and not open_sessions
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
