"""Descriptions, the values that their fields take, and the limits on them."""

import copy
import enum
import itertools
import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pilot
from pilot import BadParameter, ComputePilotDescription, ComputeUnitDescription
from pilot.client.describe.fields import MOST_DEPENDENCIES, MOST_METADATA_BYTES, MOST_METADATA_DEPTH, MOST_NAME_LENGTH
from pilot.client.submit.drafts import Template
from pilot.model.work import Work


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_keywords_assignment_items_and_dicts_are_alike():
    assigned = ComputeUnitDescription()
    assigned.executable = Path("/bin/echo")
    assigned["arguments"] = [1, 2.5, Path("a b")]
    assigned.cores = assigned.retries = 4
    assigned.retries = None
    fields = {"executable": "/bin/echo", "arguments": ["1", "2.5", "a b"], "cores": 4}
    assert assigned.chosen() == ComputeUnitDescription(**fields, memory=None).chosen() == fields
    assert assigned == ComputeUnitDescription(fields) == ComputeUnitDescription(**assigned.as_dict())
    assert assigned == copy.deepcopy(assigned) == pickle.loads(pickle.dumps(assigned))
    assert (assigned["cores"], assigned.retries) == (4, 0)


def test_a_member_of_an_enum_of_text_arrives_as_its_value():
    fast = enum.Enum("Mode", {"FAST": "fast"}, type=str).FAST
    chosen = ComputeUnitDescription(arguments=[fast], environment={"MODE": fast}, name=fast).chosen()
    assert chosen == {"arguments": ["fast"], "environment": {"MODE": "fast"}, "name": "fast"}


@pytest.mark.parametrize("kind", [ComputeUnitDescription, ComputePilotDescription])
def test_a_slip_is_named_with_the_right_spelling(kind):
    description = kind(cores=2)
    for slip in (lambda: kind(corse=1), lambda: setattr(description, "corse", 1), lambda: description["corse"]):
        with pytest.raises(BadParameter, match=r"no field 'corse'\. Did you mean 'cores'"):
            slip()
    with pytest.raises(BadParameter, match=r"cores cannot be 'many'"):
        description.cores = "many"
    with pytest.raises(BadParameter, match="cores cannot be -1"):
        description.model_copy(update={"cores": -1})
    assert description.model_copy(update={"memory": "1G"}).chosen() == {"cores": 2, "memory": 1 << 30}
    with pytest.raises(BadParameter, match="keywords"):
        kind("echo")
    assert description.cores == 2
    description.tags.append(object())
    with pytest.raises(BadParameter, match="tags"):
        kind.checked(description)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("timeout", [(90, 90), ("90s", 90), ("2h", 7200), ("1h 30m", 5400), ("01:30:00", 5400), ("1-00:00:01", 86401)]),
        ("estimate", [(timedelta(minutes=2), 120), ("250ms", 0.25), (0, 0), (numpy.float32(0.5), 0.5)]),
        ("memory", [("4G", 4 << 30), ("4GiB", 4 << 30), ("1.5 kb", 1536), (1 << 20, 1 << 20), (0, 0), ("10B", 10)]),
        ("cores", [(0, 0), (0.25, 0.25), (numpy.int64(3), 3)]),
        ("arguments", [("one word", ["one word"]), (range(2), ["0", "1"]), ([b"raw"], ["raw"])]),
        ("checkpoint_signal", [("usr1", signal.SIGUSR1), (signal.SIGTERM, 15)]),
        ("metadata", [({"at": Path("p"), "n": numpy.arange(2)}, {"at": "p", "n": [0, 1]})]),
    ],
)
def test_accepted_values(field, values):
    assert [ComputeUnitDescription({field: value})[field] for value, _ in values] == [each for _, each in values]


def test_a_pilots_runtime_counts_minutes():
    values = (90, "90", "1.5h", "01:30:00", timedelta(hours=1.5))
    assert {ComputePilotDescription(runtime=value).runtime for value in values} == {90}


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("timeout", [0, -1, "soon", "30:00", "5 parsecs", float("nan"), float("inf"), True, 10**400, 1e300]),
        ("memory", [4, "512", 0.5, -1, "4 gallons", "9" * 30 + "G", 10**400]),
        ("cores", [-1, float("nan"), True, [2], 10**400]),
        ("retries", [-1, 1.5]),
        ("executable", ["", "a\0b", ["ls"], "\ud800"]),
        ("arguments", [[None], [["a"]], {"a": 1}]),
        ("environment", [["A=1"], {"A=B": 1}, {"": 1}, {"A": None}]),
        ("checkpoint_signal", ["KILL", "NOPE"]),
        ("metadata", [{"a": object()}, {(1, 2): 3}]),
    ],
)
def test_refused_values(field, values):
    for value in values:
        with pytest.raises(BadParameter, match=f"ComputeUnitDescription.{field} cannot be"):
            ComputeUnitDescription({field: value})


def test_each_limit_holds_exactly_and_refuses_quickly():
    wide_cycle = []
    wide_cycle += [wide_cycle] * 100_000
    for field, most, beyond in [
        ("metadata", nested(MOST_METADATA_DEPTH), [nested(MOST_METADATA_DEPTH + 1), nested(500), wide_cycle]),
        ("metadata", "x" * (MOST_METADATA_BYTES - 2), ["x" * (MOST_METADATA_BYTES - 1)]),
        ("depends_on", ["u"] * MOST_DEPENDENCIES, [["u"] * (MOST_DEPENDENCIES + 1), itertools.repeat("u")]),
        ("name", "x" * MOST_NAME_LENGTH, ["x" * (MOST_NAME_LENGTH + 1)]),
        ("arguments", ["x"], [itertools.count()]),
        ("timeout", 10**9, ["1" * 10**6]),
    ]:
        assert ComputeUnitDescription({field: most})[field] == most
        for value in beyond:
            began = time.process_time()
            with pytest.raises(BadParameter, match=field) as caught:
                ComputeUnitDescription({field: value})
            assert time.process_time() - began < 2
            assert len(str(caught.value)) < 1000


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=4)
ANYTHING = st.recursive(SCALARS, lambda each: st.lists(each) | st.dictionaries(SCALARS, each), max_leaves=4)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(ComputeUnitDescription().keys()), st.sampled_from(ComputePilotDescription().keys()), ANYTHING)
def test_any_value_is_taken_or_refused_as_a_bad_parameter(unit_field, pilot_field, value):
    def draft():
        template = Template(ComputeUnitDescription.checked({"executable": "true", unit_field: value}))
        template.unit("unit", "umgr", Work(template.settings), {})

    for field, attempt in (unit_field, draft), (pilot_field, lambda: ComputePilotDescription({pilot_field: value})):
        try:
            attempt()
        except BadParameter as error:
            assert field in str(error)


def test_constants_and_errors():
    assert (f"{pilot.PENDING_INPUT_STAGING}", repr([pilot.DONE])) == ("PendingInputStaging", "['Done']")
    for name in [state.name for state in pilot.State] + ["TRANSFER", "COPY", "LINK", "MOVE"]:
        assert getattr(pilot, name) == name.title().replace("_", "")
    assert pilot.UNIT_MANAGER_METRICS == [pilot.UNIT_STATE, pilot.WAIT_QUEUE_SIZE]
    assert {pilot.PilotException, BadParameter, ValueError, KeyError} <= set(pilot.DoesNotExist.__mro__)
