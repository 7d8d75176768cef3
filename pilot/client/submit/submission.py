"""Prepares a manager's new and retried units."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pilot.client.connection.connection import Connection
from pilot.client.connection.outbox import Drafts
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.model.errors import BadParameter
from pilot.model.records import Need, Unit
from pilot.model.work import Work, decode_work, settings_of

from .cache.keys import CacheKeys, unique
from .cache.lookup import attach_outcomes
from .drafts import Template, chosen_fields
from .function_packing import packed_function, pickled_arguments

_FIRST_PART, _LARGEST_PART = 5000, 20_000  # A small first part starts soon. Large ones keep many agents busy.
_OF_THE_CALL = ("function", "args", "kwargs")
_FIXED = (*_OF_THE_CALL, "cache")


class Drafter:
    """Drafts units of one template, and of a function as it is at this moment."""

    __slots__ = ("_connection", "_function", "_keys", "_manager", "_packed", "_template")

    def __init__(
        self, connection: Connection, manager: str, template: Template, function: Callable[..., Any] | None
    ) -> None:
        self._connection, self._manager, self._template, self._function = connection, manager, template, function
        self._packed = None if function is None else packed_function(function, manager)
        self._keys = CacheKeys(connection, manager, template, function) if template.chosen.get("cache") else None

    def parts(self, calls: Iterable[tuple[Any, ...]], kwargs: Mapping[str, Any]) -> Iterator[Drafts]:
        """Yield the calls in parts, to keep batches small. All are drafted first, so a bad argument submits nothing."""
        parts: deque[Drafts] = deque()
        end = 0
        for position, args in enumerate(calls):
            if position == end:
                end += min(max(_FIRST_PART, position), _LARGEST_PART)
                parts.append(drafts := Drafts())
            self.add(drafts, args, kwargs)
        while parts:  # Drop each part once it is yielded, since the journal's records soon replace its own.
            yield parts.popleft()

    def add(self, drafts: Drafts, args: tuple[Any, ...], kwargs: Mapping[str, Any], uid: str | None = None) -> None:
        """Append one unit to `drafts`. A command ignores `args` and `kwargs`."""
        connection, template, keys, key = self._connection, self._template, self._keys, None
        if self._function is None or self._packed is None:
            work, inputs = Work(template.settings), list[str]()
        else:
            call, inputs = pickled_arguments(self._function, args, kwargs, connection.store.uid)
            blob, data = self._packed
            drafts.blobs[blob] = data
            work = Work(template.settings, blob, call)
        if keys is not None:
            key = keys.key((args, dict(kwargs)), inputs)
            uid = uid or keys.uid(key)
            drafts.before_sending = attach_outcomes
        if uid is not None:
            drafts.derived.append(uid)
        unit = template.unit(uid or connection.new_unit_uid(), self._manager, work, drafts.blobs, inputs)
        unit.cache_key = key
        drafts.units.append(unit)


def draft_new(
    connection: Connection, manager: str, descriptions: list[Any], kind: type[ComputeUnitDescription]
) -> Drafts:
    """Check descriptions as instances of `kind`, and draft a unit for each. An error says which one is wrong."""
    drafts = Drafts()
    template, earlier = None, None
    for position, description in enumerate(descriptions):
        try:
            chosen = kind.checked(description)
            shared = chosen | dict.fromkeys(chosen.keys() & _OF_THE_CALL)
            # Equal metadata may still differ in JSON, as 1 and True do.
            if template is None or shared != earlier or "metadata" in shared:
                template, earlier = Template(chosen), shared
            drafter = Drafter(connection, manager, template, chosen.get("function"))
            drafter.add(drafts, chosen.get("args", ()), chosen.get("kwargs", {}))
        except BadParameter as error:
            which = f"Unit {position + 1} of {len(descriptions)}: " if len(descriptions) > 1 else ""
            raise type(error)(f"{which}{error} Nothing was submitted.") from error.__cause__
    return drafts


def draft_retries(connection: Connection, units: list[Unit], changes: Mapping[str, Any]) -> Drafts:
    """Draft new records for final units, with `changes` to their description fields."""
    if fixed := [name for name in _FIXED if name in changes]:
        raise BadParameter(f"A retry cannot change {fixed[0]}. Submit a new unit instead.")
    changed = ComputeUnitDescription.checked(changes)
    drafts = Drafts()
    # A unit's key matches nothing until the loop below has worked out the new one.
    renewed = {unit.uid: unique() for unit in units if unit.cache_key}
    for record in sorted(units, key=lambda each: each.order):
        work = decode_work(connection.read(record, record.work))
        kept = {name: value for name, value in chosen_fields(record, work).items() if name not in changes}
        function = {"function": work.function} if work.function is not None else {}
        template = Template(kept | changed | function, settings_of(work.settings).folder)
        inputs = [uid for uid, need in record.parents if need is Need.RESULT]
        work = Work(template.settings, work.function, work.call)
        drafts.units.append(template.unit(record.uid, record.manager, work, drafts.blobs, inputs))
        if record.cache_key is not None:
            keys = CacheKeys(connection, record.manager, template, renewed=renewed)
            drafts.units[-1].cache_key = renewed[record.uid] = keys.renew(record.cache_key, inputs)
        elif changes:
            renewed[record.uid] = unique()
    return drafts
