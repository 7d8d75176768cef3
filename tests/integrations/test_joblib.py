"""The joblib back end, on a local pilot."""

import os
import signal
import threading
import time
import traceback
from concurrent.futures.process import BrokenProcessPool

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config

import pilot
import pilot.integrations.joblib
from tests.support import eventually, is_running, manager_with, run_script, start_script
from tests.test_examples import ROOT

from .joblib_study import search


@pytest.fixture
def backend(manager):
    with parallel_config(backend="pilot"):
        yield manager


def block(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    time.sleep(600)


def fail_after(path):
    eventually(path.exists)
    raise KeyError("no such fold")


def test_a_grid_search_gives_what_loky_gives(backend, tmp_path):
    source = "from tests.integrations.joblib_study import search; print(search(n_jobs=2))"
    assert f"{search()}\n" == run_script(tmp_path, source, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert set(backend.counts()) == {pilot.DONE}


def test_batches_generators_and_inner_loops(backend):
    assert Parallel(batch_size=50, pre_dispatch="all")(delayed(pow)(n, 2) for n in range(200)) == [
        n * n for n in range(200)
    ]
    assert backend.counts() == {pilot.DONE: 4}
    assert Parallel()(delayed(abs)(-n) for n in range(3000)) == list(range(3000))
    assert backend.counts()[pilot.DONE] < 1500

    squares = Parallel(return_as="generator")(delayed(pow)(n, 2) for n in range(60))
    negated = Parallel(return_as="generator_unordered")(delayed(int.__neg__)(n) for n in squares)
    assert sorted(negated, reverse=True) == [-n * n for n in range(60)]

    def inner(**options):
        return os.environ["PILOT_UNIT_ID"], Parallel(**options)(delayed(os.getenv)("PILOT_UNIT_ID") for _ in range(3))

    # The outer calls outnumber the cores, so their inner units can run only on the cores that they lend.
    options = [{"n_jobs": 2}] * 3 + [{}, {"n_jobs": 2, "prefer": "threads"}]
    found = Parallel()(delayed(inner)(**each) for each in options)
    assert [inside.count(own) for own, inside in found] == [0, 0, 0, 3, 3]


def test_n_jobs_and_unit_fields_are_kept_to(session):
    manager_with(session)
    manager = manager_with(session, {"cores": 6, "gpus": ["5"]})
    with parallel_config(backend="pilot", manager=manager, gpus=0.1, inner_max_num_threads=3):
        found = Parallel(n_jobs=2, batch_size=1, initializer=os.environ.update, initargs=[{"SET_UP": "yes"}])(
            delayed(os.getenv)(name) for name in ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SET_UP"] * 3
        )
    assert found == ["5", "3", "yes"] * 3
    units = manager.get_units()
    assert (
        max(sum(each.submission_time <= unit.submission_time < each.stop_time for each in units) for unit in units) == 2
    )


def test_a_failure_is_raised_and_cancels_only_its_own_loop(backend, tmp_path):
    with parallel_config(backend="pilot", cores=0):
        bystander = Parallel(return_as="generator")([delayed(eventually)((tmp_path / "go").exists)])
    with Parallel() as parallel:
        with pytest.raises(KeyError, match="no such fold") as raised:
            parallel([delayed(block)(tmp_path / "pid"), delayed(fail_after)(tmp_path / "pid")])
        assert 'raise KeyError("no such fold")' in "".join(traceback.format_exception(raised.value))
        assert not is_running(int((tmp_path / "pid").read_text()))
        (tmp_path / "go").touch()
        assert list(bystander) == [True] and parallel([delayed(abs)(-1)]) == [1]

    with pytest.raises(BrokenProcessPool):
        Parallel()([delayed(os._exit)(3)])
    with pytest.raises(pilot.BadParameter, match="cannot pickle"):  # It is submitted from a callback.
        Parallel()(delayed(id)(threading.Lock() if n == 50 else n) for n in range(60))
    results = Parallel(return_as="generator")([delayed(abs)(-1), delayed(block)(tmp_path / "other")])
    assert next(results) == 1
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    assert set(backend.counts()) <= set(pilot.FINAL)


def test_ctrl_c_cancels_the_calls(tmp_path):
    source = """
        import joblib, os, pathlib, time
        import pilot.integrations.joblib

        def block(n):
            pathlib.Path("started").touch()
            time.sleep(600)

        pilot.start("interrupted", cores=1)
        with joblib.parallel_config(backend="pilot"):
            joblib.Parallel()(joblib.delayed(block)(n) for n in range(100))
    """
    script = start_script(tmp_path, source)
    eventually((tmp_path / "started").exists)
    script.send_signal(signal.SIGINT)
    assert script.communicate(timeout=120)[1].rstrip().endswith("KeyboardInterrupt")
    assert set(pilot.Session(uid="interrupted").get_unit_managers()[0].counts()) == {pilot.CANCELED}


def test_a_shared_array_is_stored_once_and_is_never_stale(backend, pilot_home):
    def stored():
        return sum(path.stat().st_size for path in pilot_home.rglob("*") if path.is_file())

    array = numpy.ones(2_000_000)
    with Parallel(batch_size=1) as parallel:
        assert parallel(delayed(lambda n, of: of[n])(n, of=array) for n in range(20)) == [1] * 20
        assert parallel(delayed(lambda n, held: held["of"][n])(n, {"of": array}) for n in range(10)) == [1] * 10
        assert array.nbytes < stored() < 2 * array.nbytes
        array[:] = 2
        assert parallel(delayed(numpy.sum)(array) for _ in range(2)) == [4_000_000] * 2
        with pytest.raises(ValueError, match="read-only"):  # As with loky
            parallel([delayed(numpy.ndarray.fill)(array, 3)])
    assert Parallel()(delayed(numpy.sum)(numpy.full(200_000, n)) for n in range(12)) == [200_000 * n for n in range(12)]


def test_writes_to_a_memory_map_reach_its_file(backend, tmp_path):
    def write(target, value):
        (target["of"] if isinstance(target, dict) else target)[:] = value

    table = numpy.lib.format.open_memmap(tmp_path / "table.npy", "w+", int, (3, 2))
    targets = [table[0], {"of": table[1, ::-1]}, numpy.asarray(table)[2]]
    Parallel()(delayed(write)(target, [n, n + 10]) for n, target in enumerate(targets))
    assert table.tolist() == [[0, 10], [11, 1], [2, 12]]
    pilot.task(write).distribute_and_wait(table, 0)  # Outside joblib, a call still gets a copy.
    assert table.tolist() == [[0, 10], [11, 1], [2, 12]]
