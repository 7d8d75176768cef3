"""Reuses earlier outcomes for units with `cache`."""

from pilot.store.session_store import SessionStore

from .drafts import Drafts


def attach_outcomes(store: SessionStore, drafts: Drafts) -> None:
    """Give each unit with a cache key the outcome of a Done twin from the records, if there is one."""
