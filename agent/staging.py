"""A unit's COPY, LINK and MOVE directives. These functions block, and return the reason if they fail."""

import os
from collections.abc import Mapping

from pilot.model.errors import StagingError
from pilot.model.states import Action
from pilot.model.work import Directive, Settings
from pilot.staging.local import Item, LocalStager, locate, unit_item


def stage_in(settings: Settings, sandbox: str, root: str, sources: Mapping[str, str]) -> str | None:
    """`sources` has the sandboxes of the units whose files are asked for."""
    here, stager = settings.cwd or sandbox, LocalStager()
    try:
        for directive in _without_transfers(settings.input_staging):
            target = locate(directive.target, here, root)
            if directive.unit is not None:
                item = unit_item(directive.source, target, sources[directive.unit], root)
            else:
                item = Item(locate(directive.source, here, root), target)
                if item.source == item.destination or not os.path.exists(item.source):  # No earlier directive made it.
                    item = Item(locate(directive.source, settings.folder, root), target)
            if directive.action is not Action.MOVE or not _moved_by_earlier_try(item.expanded()):
                stager.apply(directive.action, item)
    except StagingError as error:
        return f"input staging failed: {error}"
    return None


def stage_out(settings: Settings, sandbox: str, root: str) -> str | None:
    folder, stager = settings.folder if os.path.isdir(settings.folder) else sandbox, LocalStager(durable=True)
    try:
        for directive in _without_transfers(settings.output_staging):
            target = locate(directive.target, folder, root)
            stager.apply(directive.action, unit_item(directive.source, target, sandbox, root, settings.cwd))
    except StagingError as error:
        return f"output staging failed: {error}"
    return None


def _without_transfers(directives: tuple[Directive, ...]) -> list[Directive]:
    return [each for each in directives if each.action is not Action.TRANSFER]


def _moved_by_earlier_try(item: Item) -> bool:
    target = item.destination
    moved = os.path.join(target, item.name) if os.path.basename(target) == "." else target
    return not os.path.exists(item.source) and os.path.exists(moved)
