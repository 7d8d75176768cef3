"""Prepares a manager's new and retried units."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pilot.model.errors import BadParameter
from pilot.model.records import Need
from pilot.model.work import Work, settings_of

from .descriptions import ComputeUnitDescription
from .drafts import Drafts, Template, chosen_fields

if TYPE_CHECKING:
    from .connection import Connection
    from .handles import ComputeUnit

_FIXED = ("function", "args", "kwargs", "cache")


def draft_new(
    connection: "Connection", manager: str, descriptions: list[Any], kind: type[ComputeUnitDescription]
) -> Drafts:
    drafts = Drafts()
    for position, description in enumerate(descriptions):
        try:
            template = Template(kind.checked(description))
            drafts.units.append(
                template.unit(connection.new_unit_uid(), manager, Work(template.settings), drafts.blobs)
            )
        except BadParameter as error:
            which = f"Unit {position + 1} of {len(descriptions)}: " if len(descriptions) > 1 else ""
            raise BadParameter(f"{which}{error} Nothing was submitted.") from None
    return drafts


def draft_retries(units: Iterable["ComputeUnit"], changes: dict[str, Any]) -> Drafts:
    if fixed := [name for name in _FIXED if name in changes]:
        raise BadParameter(f"A retry cannot change {fixed[0]}. Submit a new unit instead.")
    changed = ComputeUnitDescription.checked(changes)
    other_work = any(name in changes for name in ("executable", "arguments", "command", "kernel", "environment"))
    drafts = Drafts()
    for unit in units:
        record, work = unit._record, unit._work()
        kept = {name: value for name, value in chosen_fields(record, work).items() if name not in changes}
        function = {"function": work.function} if work.function is not None else {}
        template = Template(kept | changed | function, settings_of(work.settings).folder)
        inputs = [uid for uid, need in record.parents if need is Need.RESULT]
        work = Work(template.settings, work.function, work.call)
        drafts.units.append(template.unit(record.uid, record.manager, work, drafts.blobs, inputs))
        drafts.units[-1].cache_key = None if other_work else record.cache_key
    return drafts
