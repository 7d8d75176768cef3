"""Large arguments, closures and results, through real workers."""

import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pilot
from pilot import DONE, BadParameter, DoesNotExist, IncorrectState, Session, task
from tests.support import eventually, manager_with, run_script

from .conftest import bytes_in_database, stored_files

MB = 1 << 20


@task
def same(value):
    return value


def numbers(megabytes=2, seed=0):
    return np.random.default_rng(seed).random(megabytes * MB // 8)


def samples():
    flat = numbers()
    square = flat.reshape(512, 512)
    frozen = flat.copy()
    frozen.flags.writeable = False
    return {
        "flat": flat,
        "fortran": np.asfortranarray(square),
        "strided": square[::2, ::-1],
        "read-only": frozen,
        "big-endian": flat.astype(">f4"),
        "dates": np.arange(MB // 8).astype("datetime64[s]"),
        "records": np.rec.fromarrays([flat, flat > 0.5], names="x,high"),
        "masked": np.ma.masked_less(flat, 0.5),
        "objects": np.array([str(each) for each in range(50_000)], dtype=object),
        "frame": pd.DataFrame({"x": flat, "n": np.arange(len(flat)), "kind": pd.Categorical(flat > 0.5)}),
        "table": pa.table({"x": flat, "text": [str(each % 97) for each in range(len(flat))]}),
        "bytes": flat.tobytes(),
        "bytearray": bytearray(flat.tobytes()),
        "text": "é\ud800" * MB,
        "small objects": list(range(300_000)),
        "many parts": [numbers(1, seed)[: 40_000 + seed] for seed in range(24)],
    }


def assert_equal(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, np.ndarray):
        assert got.dtype == wanted.dtype and np.array_equal(got, wanted)
        assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(wanted))
    elif isinstance(wanted, (pd.DataFrame, pa.Table)):
        assert got.equals(wanted)
    elif isinstance(wanted, list) and isinstance(wanted[0], np.ndarray):
        assert len(got) == len(wanted) and all(map(np.array_equal, got, wanted))
    else:
        assert (got == wanted) is True


def test_each_kind_arrives_whole_by_every_way(any_url):
    values = samples()
    with Session(any_url) as session:
        manager_with(session)
        units = {kind: same.distribute(same.distribute(value)) for kind, value in values.items()}
        stored = same.distribute(pilot.put(values))
        closed = task(lambda: values).distribute()
        for kind, value in values.items():
            assert_equal(units[kind].result(), value)
        for together in (stored.result(), closed.result()):
            for kind, value in values.items():
                assert_equal(together[kind], value)
        assert units["fortran"].result().flags.f_contiguous
        if "://" not in any_url or any_url.startswith("sqlite"):
            assert bytes_in_database(session) < MB


def test_tensors_keep_their_layout(manager):
    torch = pytest.importorskip("torch")
    whole = torch.arange(MB, dtype=torch.float32).reshape(1024, 1024)
    values = [whole, whole.T, whole[5:900], whole.bfloat16(), whole.clone().requires_grad_(), whole > 9]
    changed = task(lambda tensor: tensor.add_(1)[0, 0].item()).map([whole] * 3)
    for got, wanted in zip(same.distribute(same.distribute(values)).result(), values, strict=True):
        assert torch.equal(got, wanted) and got.dtype == wanted.dtype and got.requires_grad == wanted.requires_grad
        assert got.stride() == wanted.stride()
    assert [unit.result() for unit in changed] == [1, 1, 1]


def test_each_reader_has_a_writable_copy_of_its_own(manager):
    @task
    def spoil(first, second):
        before = first[0], second[0]
        first[:] = -1
        return before, second[0], first is second

    array = np.ones(MB)
    parent, stored = same.distribute(array), pilot.put(array)
    for source in (array, parent, stored):
        assert [unit.result() for unit in spoil.map([source] * 3, [source] * 3)] == [((1, 1), -1, True)] * 3
    assert spoil.distribute(array, array.copy()).result() == ((1, 1), 1, False)
    for source in (parent, stored):
        source.result()[:] = 5
        assert source.result().max() == 1


def test_a_call_has_the_value_as_it_was_at_its_submission(manager):
    array = np.zeros(MB)
    total, closed = task(lambda value: value.sum()), task(lambda: array.sum())
    stored, units = pilot.put(array), []
    for position in range(3):
        units += [total.distribute(array), closed.distribute(), total.distribute(stored)]
        array[position * 1000 + 77] = 1
    assert [unit.result() for unit in units] == [0, 0, 0, 1, 1, 0, 2, 2, 0]


@pytest.mark.parametrize("make", [numbers, lambda: numbers().tobytes(), lambda: list(range(400_000))])
def test_one_value_passed_to_many_calls_is_stored_once(session, manager, make):
    value, pick = make(), task(lambda value, index: value[index])
    units = [pick.distribute(value, index) for index in range(5)] + pick.map([value] * 5, range(5))
    assert [unit.result() for unit in units] == [value[index] for index in range(5)] * 2
    assert len(stored_files(session)) == 1 and bytes_in_database(session) < 100_000


def test_put(session, manager):
    small, large = pilot.put({"a": 1}), pilot.put(numbers())
    assert small.result() == same.distribute(small).result() == {"a": 1}
    assert same.distribute({"inside": [large]}).result()["inside"][0][7] == numbers()[7]
    assert task(lambda: large.result()[7]).distribute().result() == numbers()[7]
    assert task(lambda: same.distribute(pilot.put(numbers())).result()[7]).distribute().result() == numbers()[7]
    assert task(lambda: pilot.put(numbers(seed=1))).distribute().result().result()[7] == numbers(seed=1)[7]
    with pytest.raises(BadParameter, match="cannot be stored"):
        pilot.put(each for each in ())
    with pytest.raises(BadParameter, match="Pass it to a call"):
        pickle.dumps(large)
    with Session() as other:
        manager_with(other)
        assert task(lambda value: value[7]).distribute(large).result() == numbers()[7]
        assert len(stored_files(other)) == 1


def test_an_actor_takes_and_gives_large_values(session, manager):
    @pilot.actor
    class Sum:
        def __init__(self, start):
            self.total = start

        def add(self, more):
            self.total += more
            return self.total

    with Sum.start(np.ones(MB)) as actor:
        units = actor.add.map([pilot.put(np.ones(MB))] * 3)
        assert [set(unit.result()) for unit in units] == [{2}, {3}, {4}]
    assert bytes_in_database(session) < 100_000


def test_the_cache_tells_values_apart_and_outlives_the_session_that_filled_it(any_url):
    double, array = task(lambda value: value * 2, cache=True), numbers()
    changed = array.copy()
    changed[-1] += 1
    first = Session(any_url)
    manager_with(first)
    assert double.distribute(array).wait() == double.distribute(pilot.put(array)).wait() == DONE
    with Session(any_url) as second:
        manager_with(second)
        units = double.map([array, pilot.put(array), changed, pilot.put(changed)])
        assert [unit.wait() and unit.cached for unit in units] == [True, True, False, False]
        first.close(cleanup=True)
        for unit, source in zip(units, [array, array, changed, changed], strict=True):
            assert np.array_equal(unit.result(), source * 2)


def test_dropped_results_and_deleted_sessions_free_their_files(any_url):
    session = Session(any_url)
    manager_with(session)
    step, last = task(lambda value: value + 1, keep_result=False), np.zeros(MB)
    for _ in range(4):
        last = dropped = step.distribute(last)
    last = same.distribute(last)
    assert set(last.result()) == {4}
    eventually(lambda: len(stored_files(session)) == 2 and bytes_in_database(session) < 17 * MB)
    with pytest.raises(IncorrectState, match="dropped"):
        dropped.result()
    folder = session._connection.store.files.location.folder
    session.close(cleanup=True)
    assert not os.path.exists(folder) and set(last.result()) == {4}


def test_a_later_process_reads_the_result_and_rm_frees_it(tmp_path, pilot_home):
    with pilot.start("kept", cores=1):
        unit = same.distribute(np.arange(MB))
    source = f"""
        import pilot, subprocess, sys
        with pilot.Session(uid="kept") as session:
            print(session.get_unit_managers()[0].get_units({unit.uid!r}).result().sum())
        subprocess.run([sys.executable, "-m", "pilot", "rm", "kept"], check=True, stdout=sys.stderr)
    """
    assert list(pilot_home.glob("pilot.db-values/*/*/*"))
    assert int(run_script(tmp_path, source)) == MB * (MB - 1) // 2
    assert not list(pilot_home.glob("pilot.db-values/*"))


def test_a_damaged_or_missing_file_is_named(session, manager):
    unit = task(lambda: np.ones(MB)).distribute()
    assert unit.wait() == DONE
    (key,) = stored_files(session)
    os.truncate(path := f"{session._connection.store.files.location.folder}/{key}", MB)
    with pytest.raises(DoesNotExist, match="is damaged"):
        unit.result()
    with pytest.raises(DoesNotExist, match="is damaged"):
        same.distribute(unit).result()
    os.unlink(path)
    with pytest.raises(DoesNotExist, match=key):
        unit.result()
