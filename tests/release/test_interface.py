"""What has been released keeps its names, parameters, defaults, flags and routes."""

from .interface import PINNED, facts


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(facts())) == []


def test_all_that_is_public_is_pinned():
    assert sorted(set(facts()) - set(PINNED.read_text().splitlines())) == [], "run python -m tests.release.interface"
