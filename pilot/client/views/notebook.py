"""Tables for notebooks. Every value passes through `_cell`, which escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from html import escape
from typing import TYPE_CHECKING, Any

from pilot.model.states import FINAL, UNIT_STATES

if TYPE_CHECKING:
    from pilot.client.api.handles import ComputePilot, ComputeUnit
    from pilot.client.api.pilot_manager import PilotManager
    from pilot.client.api.session import Session
    from pilot.client.api.unit_manager import UnitManager

_MOST_PILOTS = 20
_MOST_CHARACTERS = 2000


def session_html(session: "Session") -> str:
    pilots = list(session._connection.mirror.pilots.values())
    title = f"Session {session.uid}" + (" (closed)" if session.closed else "")
    return _box(title, _counts(session._counts()), _pilots(pilots))


def manager_html(manager: "UnitManager") -> str:
    title = f"UnitManager {manager.uid} ({manager.scheduler})"
    return _box(title, _counts(manager._record.counts), _pilots(manager._own()))


def pilot_manager_html(manager: "PilotManager") -> str:
    return _box(f"PilotManager {manager.uid}", _pilots(manager._own()))


def pilot_html(pilot: "ComputePilot") -> str:
    return _box(f"ComputePilot {pilot.uid}", _pilots([pilot]))


def unit_html(unit: "ComputeUnit") -> str:
    facts = {
        "Name": unit.name,
        "State": unit.state,
        # Working out why a unit waits reads the store, which a Session that was let go no longer does.
        "Reason": unit.reason if unit.state in FINAL or not unit._connection.closed else None,
        "Exit code": unit.exit_code,
        "Pilot": unit.pilot_id,
        "Submitted": unit.submission_time,
        "Started": unit.start_time,
        "Stopped": unit.stop_time,
    }
    rows = "".join(f"<tr>{_cell(name, 'th')}{_cell(value)}</tr>" for name, value in facts.items() if value is not None)
    return _box(f"ComputeUnit {unit.uid}", f"<table>{rows}</table>")


def _counts(counts: Mapping[Any, int]) -> str:
    shown = {state: counts[state] for state in UNIT_STATES if counts.get(state)}
    return _table(["Units", *shown], [[f"{count:,}" for count in (sum(shown.values()), *shown.values())]])


def _pilots(pilots: Sequence["ComputePilot"]) -> str:
    if not pilots:
        return "<p>No pilots.</p>"
    rows = []
    for pilot in sorted(pilots, key=lambda each: each.state in FINAL)[:_MOST_PILOTS]:
        detail = pilot.resource_detail
        left = None if detail["time_left"] is None else timedelta(seconds=round(detail["time_left"]))
        size = (detail["cores"], detail["gpus"]) if detail["nodes"] else (None, None)
        rows.append([pilot.name or pilot.uid, pilot.state, pilot.resource, *size, left, pilot.reason])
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
    text = "" if value is None else str(value)[:_MOST_CHARACTERS].encode(errors="backslashreplace").decode()
    return f'<{tag} style="text-align: left; white-space: pre-wrap">{escape(text)}</{tag}>'
