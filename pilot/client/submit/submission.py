"""Prepares a manager's new and retried units."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pilot.client.api.calls import pickled_arguments
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.model.errors import BadParameter
from pilot.model.records import Need
from pilot.model.work import Work, settings_of

from .cache.keys import CacheKeys, unique
from .drafts import Drafts, Template, chosen_fields
from .function_packing import packed_function

if TYPE_CHECKING:
    from pilot.client.api.handles import ComputeUnit
    from pilot.client.connection.connection import Connection

_FIRST_PART, _LARGEST_PART = 5000, 20_000  # the first starts soon; large ones give many agents whole batches
_OF_THE_CALL = ("function", "args", "kwargs")
_FIXED = (*_OF_THE_CALL, "cache")


class Drafter:
    """Drafts units of one template, and of a function as it is at this moment."""

    __slots__ = ("_connection", "_function", "_keys", "_manager", "_packed", "_template")

    def __init__(
        self, connection: "Connection", manager: str, template: Template, function: Callable[..., Any] | None
    ) -> None:
        self._connection, self._manager, self._template, self._function = connection, manager, template, function
        self._packed = None if function is None else packed_function(function, manager)
        self._keys = CacheKeys(connection, manager, template, function) if template.chosen.get("cache") else None

    def parts(self, calls: Iterable[tuple[Any, ...]], kwargs: Mapping[str, Any]) -> Iterator[Drafts]:
        """All are drafted before any is sent, so that a bad argument submits nothing. Parts keep batches small."""
        parts: deque[Drafts] = deque()
        end = 0
        for position, args in enumerate(calls):
            if position == end:
                end += min(max(_FIRST_PART, position), _LARGEST_PART)
                parts.append(drafts := Drafts())
            self.add(drafts, args, kwargs)
        while parts:  # let go of each, since its records are soon replaced by the journal's
            yield parts.popleft()

    def add(self, drafts: Drafts, args: tuple[Any, ...], kwargs: Mapping[str, Any], uid: str | None = None) -> None:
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
        if uid is not None:
            drafts.derived.append(uid)
        unit = template.unit(uid or connection.new_unit_uid(), self._manager, work, drafts.blobs, inputs)
        unit.cache_key = key
        drafts.units.append(unit)


def draft_new(
    connection: "Connection", manager: str, descriptions: list[Any], kind: type[ComputeUnitDescription]
) -> Drafts:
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


def draft_retries(units: list["ComputeUnit"], changes: dict[str, Any]) -> Drafts:
    if fixed := [name for name in _FIXED if name in changes]:
        raise BadParameter(f"A retry cannot change {fixed[0]}. Submit a new unit instead.")
    changed = ComputeUnitDescription.checked(changes)
    drafts = Drafts()
    renewed = {unit.uid: unique() for unit in units if unit._record.cache_key}  # each until its turn has come
    for unit in sorted(units, key=lambda each: each._record.order):
        record, work = unit._record, unit._work()
        kept = {name: value for name, value in chosen_fields(record, work).items() if name not in changes}
        function = {"function": work.function} if work.function is not None else {}
        template = Template(kept | changed | function, settings_of(work.settings).folder)
        inputs = [uid for uid, need in record.parents if need is Need.RESULT]
        work = Work(template.settings, work.function, work.call)
        drafts.units.append(template.unit(record.uid, record.manager, work, drafts.blobs, inputs))
        if record.cache_key is not None:
            keys = CacheKeys(unit._connection, record.manager, template, renewed=renewed)
            drafts.units[-1].cache_key = renewed[record.uid] = keys.renew(record.cache_key, inputs)
        elif changes:
            renewed[record.uid] = unique()
    return drafts
