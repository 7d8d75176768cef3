"""Tables for notebooks. Every value passes through `_cell`, which escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from html import escape

from pilot.model.records import Manager, Pilot, Session, Unit
from pilot.model.states import FINAL, UNIT_STATES, State

from .pilots import capacity, resource_label, time_left
from .tables import unit_times

_MAX_PILOTS = 20
_MAX_CHARACTERS = 2000


def session_html(session: Session, counts: Mapping[State, int], pilots: Iterable[Pilot]) -> str:
    title = f"Session {session.uid}" + (" (closed)" if session.closed else "")
    return _box(title, _counts(counts), _pilots(list(pilots)))


def manager_html(manager: Manager, pilots: Iterable[Pilot]) -> str:
    title = f"UnitManager {manager.uid} ({manager.scheduler or ''})"
    return _box(title, _counts(manager.counts), _pilots(list(pilots)))


def pilot_manager_html(uid: str, pilots: Iterable[Pilot]) -> str:
    return _box(f"PilotManager {uid}", _pilots(list(pilots)))


def pilot_html(pilot: Pilot) -> str:
    return _box(f"ComputePilot {pilot.uid}", _pilots([pilot]))


def unit_html(unit: Unit, reason: str | None) -> str:
    facts = {
        "Name": unit.name,
        "Arguments": unit.arguments,
        "State": unit.state,
        "Reason": reason,
        "Exit code": unit.outcome and unit.outcome.exit_code,
        "Pilot": unit.pilot,
        **dict(zip(("Submitted", "Started", "Stopped"), unit_times(unit).values(), strict=True)),
    }
    rows = "".join(f"<tr>{_cell(name, 'th')}{_cell(value)}</tr>" for name, value in facts.items() if value is not None)
    return _box(f"ComputeUnit {unit.uid}", f"<table>{rows}</table>")


def _counts(counts: Mapping[State, int]) -> str:
    shown = {state: counts[state] for state in UNIT_STATES if counts.get(state)}
    return _table(["Units", *shown], [[f"{count:,}" for count in (sum(shown.values()), *shown.values())]])


def _pilots(pilots: Sequence[Pilot]) -> str:
    if not pilots:
        return "<p>No pilots.</p>"
    rows = []
    for pilot in sorted(pilots, key=lambda each: each.state in FINAL)[:_MAX_PILOTS]:
        has, seconds = capacity(pilot), time_left(pilot)
        left = None if seconds is None else timedelta(seconds=round(seconds))
        size = (has.cores, has.gpus) if pilot.nodes else (None, None)
        rows.append([pilot.spec.name or pilot.uid, pilot.state, resource_label(pilot), *size, left, pilot.reason])
    more = f"<p>And {len(pilots) - len(rows)} more.</p>" if len(pilots) > len(rows) else ""
    return _table(["Pilot", "State", "Resource", "Cores", "GPUs", "Time left", "Reason"], rows) + more


def _box(title: str, *parts: str) -> str:
    # The classes keep MathJax from reading "$x$" in users' text as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><strong>{escape(title)}</strong>{"".join(parts)}</div>'


def _table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    return f"<table><thead><tr>{''.join(_cell(head, 'th') for head in heads)}</tr></thead><tbody>{body}</tbody></table>"


def _cell(value: object, tag: str = "td") -> str:
    if isinstance(value, datetime):
        value = f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    text = "" if value is None else str(value)[:_MAX_CHARACTERS].encode(errors="backslashreplace").decode()
    return f'<{tag} style="text-align: left; white-space: pre-wrap">{escape(text)}</{tag}>'
