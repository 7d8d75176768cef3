"""Drafts new values for the fields of units that are still waiting."""

from collections.abc import Mapping
from typing import Any

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection.connection import Connection
from pilot.client.connection.outbox import Drafts
from pilot.client.describe import lazy
from pilot.client.describe.hints import UnitChanges
from pilot.model.errors import BadParameter
from pilot.model.reasons import label
from pilot.model.records import Profile, Unit, profile_of
from pilot.model.work import Settings, decode_work, settings_of
from pilot.store.blobs import inline_or_blob

from .drafts import Template, chosen_fields

_CHANGEABLE = tuple(UnitChanges.__annotations__)


def draft_updates(
    connection: Connection, units: list[Unit], changes: Mapping[str, Any]
) -> tuple[Drafts, tuple[str, ...]]:
    """Return a draft for each unit, and the names of the fields of Unit and Profile to take from it."""
    checked = lazy.ComputeUnitDescription.checked(changes)
    if not changes or changes.keys() - _CHANGEABLE:
        wrong = next((f"cannot change {name}" for name in changes if name not in _CHANGEABLE), "needs a change")
        raise BadParameter(f"An update {wrong}. It can change {', '.join(_CHANGEABLE)}.")
    needs = [name for name in changes if name in Profile.__struct_fields__]
    fields = [*needs, *(name for name in ("priority", "estimate") if name in changes)]
    needs += ["estimated"] * ("estimate" in changes)
    new_work = any(name in Settings.__struct_fields__ for name in changes)
    drafts = Drafts()
    for unit in units:
        draft = Unit(unit.uid, unit.manager, unit.profile, b"")
        draft.priority, draft.estimate = checked.get("priority", 0), checked.get("estimate")
        if needs or new_work:
            work = decode_work(connection.read(unit, unit.work))
            kept = {name: value for name, value in chosen_fields(unit, work).items() if name not in changes}
            function = {"function": work.function} if work.function is not None else {}
            try:
                template = Template(kept | checked | function, settings_of(work.settings).folder)
            except BadParameter as error:
                raise BadParameter(f"{label(unit)}: {error} Nothing was changed.") from None
            wanted = profile_of(template.profile)
            requires = tuple(dict.fromkeys((*unit.needs.requires, *wanted.requires)))
            draft.profile = encode(replace(wanted, requires=requires))
            if new_work:
                draft.work = inline_or_blob(encode(replace(work, settings=template.settings)), drafts.blobs)
        drafts.units.append(draft)
    derived = [*needs, "requires"] if needs else []
    return drafts, tuple(dict.fromkeys([*fields, *derived, *["work"] * new_work]))
