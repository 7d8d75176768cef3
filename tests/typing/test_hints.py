"""The TypedDicts list the same fields as the descriptions."""

import ast
import inspect
import itertools
from typing import Any

import pytest

from pilot import (
    BadParameter,
    ComputePilotDescription,
    ComputeUnitDescription,
    PilotFields,
    UnitFields,
    UnitOptions,
    task,
)

PAIRS = [(ComputePilotDescription, PilotFields), (ComputeUnitDescription, UnitFields)]


@pytest.mark.parametrize(("description", "hints"), PAIRS)
def test_the_hints_name_every_field_and_no_other(description, hints):
    assert hints.__optional_keys__ == set(description.model_fields)
    assert not hints.__required_keys__


@pytest.mark.parametrize(("description", "hints"), PAIRS)
def test_an_attribute_accepts_what_its_key_does(description, hints):
    for name, field in description.model_fields.items():
        accepted = field.metadata[-1]
        assert hints.__annotations__[name] == (Any if accepted is Any else accepted | None), name


@pytest.mark.parametrize("description", [ComputePilotDescription, ComputeUnitDescription])
def test_every_field_has_a_docstring(description):
    body = ast.parse(inspect.getsource(description)).body[0].body
    documented = {
        field.target.id
        for field, following in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
    assert documented == set(description.model_fields)


def test_the_options_are_the_fields_that_a_task_takes():
    task(**dict.fromkeys(UnitOptions.__annotations__))
    for name in UnitFields.__optional_keys__ - UnitOptions.__optional_keys__:
        with pytest.raises(BadParameter, match=f"{name} is not an option"):
            task(**{name: None})
