"""Tables show a call's arguments."""

import argparse
import collections
import csv
import dataclasses
import datetime
import enum
import io
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from pilot import Overview, task
from pilot.client.submit.argument_text import MOST_CHARACTERS, argument_text


@dataclasses.dataclass
class Config:
    rate: float
    token: str = dataclasses.field(default="secret", repr=False)


class Loud:
    def __repr__(self):
        raise SystemExit


Mode = enum.Enum("Mode", "FAST")
Pair = collections.namedtuple("Pair", "a b")
loop = []
loop.append(loop)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (True, "True"),
        ("a\n\udc80", r"'a\n\udc80'"),
        (Path("/data/a.nii"), "'/data/a.nii'"),
        ((1, [2.5, None], {"a": b"x"}), "(1, [2.5, None], {'a': b'x'})"),
        (list(range(10**5)), "[0, 1, 2, 3, 4, 5, 6, 7, ...]"),
        (Config(0.1), "Config(rate=0.1)"),
        (Pair(1, Mode.FAST), "Pair(a=1, b=Mode.FAST)"),
        (argparse.Namespace(size=3), "Namespace(size=3)"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        ([numpy.float32(0.5), numpy.int64(3), numpy.str_("a"), numpy.zeros(9)], "[0.5, 3, 'a', <ndarray>]"),
        ([len, Loud, Loud()], "[len, Loud, <Loud>]"),
        (loop, "[[[<list>]]]"),
        pytest.param(10**5000, "<int>", id="huge"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_text_of_a_value(value, text):
    assert argument_text((value,), {}) == text


def test_the_text_is_bounded_and_keeps_the_end_of_a_long_path():
    assert len(argument_text(("x" * 10**6,) * 1000, {"key": 1})) == MOST_CHARACTERS
    assert argument_text((Path("/long" * 100, "subject7.nii"),), {}).endswith("/subject7.nii'")


def test_every_table_shows_them_also_after_a_retry(url, manager):
    @task
    def train(rate, data, label):
        return 1

    def pilot(*words):
        command = [sys.executable, "-m", "pilot", *words, manager.session.uid]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    units = train.map([0.5, -2], [numpy.zeros(100_000)] * 2, label="<b>")
    manager.wait_units()
    manager.retry_units(units[0]).wait()
    texts = ["0.5, <ndarray>, label='<b>'", "-2, <ndarray>, label='<b>'"]
    assert [row["arguments"] for row in manager.records()] == texts
    with Overview() as overview:
        assert [row["arguments"] for row in overview.units(manager.session.uid)] == texts
    assert all(text in line for text, line in zip(texts, pilot("units").splitlines()[1:], strict=True))
    assert [row["arguments"] for row in csv.DictReader(io.StringIO(pilot("export")))] == [texts[0], f"'{texts[1]}"]
    assert "&lt;b&gt;" in units[0]._repr_html_() and "<b>" not in units[0]._repr_html_()


def test_a_metadata_key_keeps_its_column(manager):
    task(abs, metadata={"arguments": "mine"}).distribute(-1)
    (row,) = manager.records()
    assert (row["arguments"], row["call.arguments"]) == ("mine", "-1")
