"""docs/reference.md names all that is public, and states the limits that the code has."""

import inspect
import re
from pathlib import Path

import pytest

import pilot
from pilot.agent.context import THREAD_VARIABLES
from pilot.client.describe import fields
from pilot.client.submit import drafts

TEXT = re.sub(r"(?s)```.*?```", "", (Path(__file__).parents[2] / "docs/reference.md").read_text())


def named_in(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def section(title):
    return re.search(rf"^(#+) `?{title}\b.*?(?=^(?!\1#)#+ )", TEXT, re.MULTILINE | re.DOTALL)[0]


def test_every_public_name_is_there():
    assert {*pilot.__all__, *THREAD_VARIABLES} - named_in(TEXT) == set()


@pytest.mark.parametrize("kind", ["ComputePilotDescription", "ComputeUnitDescription"])
def test_the_tables_have_exactly_the_description_fields(kind):
    first_column = " ".join(re.findall(r"^\| ([^|]*)", section(kind), re.MULTILINE))
    assert named_in(first_column) == set(getattr(pilot, kind).model_fields)


@pytest.mark.parametrize(
    ("kind", "title"),
    [
        (pilot.Session, "Session"),
        (pilot.PilotManager, "Managers"),
        (pilot.UnitManager, "Managers"),
        (pilot.ComputePilot, "Handles"),
        (pilot.ComputeUnit, "Handles"),
    ],
)
def test_every_member_and_parameter_is_there(kind, title):
    members = {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}
    methods = [member for member in members.values() if callable(member)]
    parameters = {name for method in methods for name in inspect.signature(method).parameters} - {"self"}
    assert {*members, *parameters} - named_in(section(title)) == set()


def test_the_limits_are_those_of_the_code():
    limits = TEXT.partition("## Limits")[2]
    for stated in (
        f"{drafts.MOST_SETTINGS_BYTES >> 20} MiB",
        f"{fields.MOST_METADATA_BYTES >> 10} KiB as JSON, {fields.MOST_METADATA_DEPTH} levels",
        f"{fields.MOST_NAME_LENGTH:,} characters",
        *(f"{most:,} |" for most in (fields.MOST_DEPENDENCIES, fields.MOST_ITEMS, fields.MOST_SECONDS)),
    ):
        assert f"| {stated}" in limits
