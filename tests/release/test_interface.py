"""What has been released keeps its names, parameters, defaults, flags and routes."""

import inspect
import pkgutil
import re

from .interface import PINNED, facts


def test_nothing_that_was_released_has_gone_or_changed():
    present = set(facts())
    # A parameter that has gained a default still takes every call that it took.
    present |= {re.sub(r"^([\w.]+\([^:]+: \w+)=.*\)$", r"\1)", line) for line in present}
    assert sorted(set(PINNED.read_text().splitlines()) - present) == []


def test_all_that_is_public_is_pinned():
    assert sorted(set(facts()) - set(PINNED.read_text().splitlines())) == [], "run python -m tests.release.interface"


def test_every_public_class_function_and_property_has_a_docstring():
    names = [line for line in PINNED.read_text().splitlines() if re.fullmatch(r"[\w.]+", line) and line != "pilot"]
    members = {name: pkgutil.resolve_name(f"pilot.{name}") for name in names}
    assert len(members) > 200
    # A method may inherit its docstring, as in an editor. A class may not, since every class has a base with one.
    lacking = [
        name
        for name, member in members.items()
        if (inspect.isclass(member) and not member.__doc__)
        or ((inspect.isroutine(member) or isinstance(member, property)) and not inspect.getdoc(member))
    ]
    assert lacking == []
