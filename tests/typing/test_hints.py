"""The TypedDicts list the same fields as the descriptions."""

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


def test_the_options_are_the_fields_that_a_task_takes():
    task(**dict.fromkeys(UnitOptions.__annotations__))
    for name in UnitFields.__optional_keys__ - UnitOptions.__optional_keys__:
        with pytest.raises(BadParameter, match=f"{name} is not an option"):
            task(**{name: None})
