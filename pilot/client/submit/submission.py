"""Prepares a manager's new and retried units."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import lru_cache, partial
from typing import Any

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection.connection import Connection
from pilot.client.connection.outbox import Drafts
from pilot.client.describe import lazy
from pilot.model.errors import BadParameter
from pilot.model.features import Feature
from pilot.model.records import Need, Unit, Value, profile_of
from pilot.model.states import FINAL
from pilot.model.work import Work, decode_work, settings_of
from pilot.values.paths import DeclaredPath

from .argument_text import argument_text
from .cache.lookup import attach_outcomes
from .code.packer import PackedFunction
from .containers import check_container
from .dedication import DedicatedWorkers
from .drafts import Template, chosen_fields
from .function_packing import held_paths, packed_function, pickled_arguments
from .retries import dropped_inputs, ended_replicas, may_be_other_work, refuse_if_held

_FIRST_PART, _LARGEST_PART = 5000, 20_000  # A small first part starts soon. Large ones keep many agents busy.
_OF_THE_CALL = ("function", "args", "kwargs")
_FIXED = (*_OF_THE_CALL, "cache")


class Drafter:
    """Drafts units of one template, and of a function as it is at this moment."""

    __slots__ = (
        "_connection",
        "_function",
        "_held",
        "_keys",
        "_manager",
        "_needed",
        "_packed",
        "_template",
        "_workers",
    )

    def __init__(
        self,
        connection: Connection,
        manager: str,
        template: Template,
        function: Callable[..., Any] | None,
        workers: DedicatedWorkers | None = None,
    ) -> None:
        self._connection, self._manager, self._template, self._function = connection, manager, template, function
        self._packed: PackedFunction | None = None
        self._needed: frozenset[tuple[str, str]] = frozenset()
        self._held = held_paths(function) if function is not None else ()
        if template.image is not None:
            check_container(connection, manager, template)
        self._keys = None
        if template.chosen.get("cache"):
            from .cache.keys import CacheKeys  # It is slow to import, and most scripts cache nothing.

            self._keys = CacheKeys(connection, manager, template, function)
        self._workers = workers
        if workers is not None:
            workers.pack_initializer(connection, manager, self._keys is not None)

    def parts(self, calls: Iterable[tuple[Any, ...]], kwargs: Mapping[str, Any]) -> Iterable[Drafts]:
        """Give the calls in parts, to keep batches small. All are drafted first, so a bad argument submits nothing."""
        if type(calls) is not list or len(calls) != 1:
            return self._many(calls, kwargs)
        self.add(drafts := Drafts(), calls[0], kwargs)
        return (drafts,)

    def _many(self, calls: Iterable[tuple[Any, ...]], kwargs: Mapping[str, Any]) -> Iterator[Drafts]:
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
        inputs: list[str]
        if self._function is None:
            work, inputs = Work(template.settings), []
        else:
            held: Sequence[DeclaredPath] = ()
            if self._held:
                used = [each for each in self._held if each.position >= len(args) and each.keyword not in kwargs]
                # As an argument, a path arrives as an absolute one.
                kwargs = {each.keyword or "": each.path for each in used if each.can_be_passed} | dict(kwargs)
                held = [each.path for each in used if not each.can_be_passed]
            work, inputs, paths = self._call(self._function, drafts, args, kwargs)
            if paths or held:
                template = Template(template.chosen, template.folder, [*held, *paths])
                work = replace(work, settings=template.settings)
        if keys is not None:
            counted = args if self._workers is None else (*args, *self._workers.cache_arguments)
            key, files = keys.with_files(keys.key(counted, kwargs, inputs, self._packed), template, inputs)
            uid = uid or keys.uid(key, files)
            drafts.before_sending = attach_outcomes
        if uid is not None:
            drafts.derived.append(uid)
        unit = template.unit(uid or connection.new_unit_uid(), self._manager, work, drafts.blobs, inputs)
        if self._packed is not None and len(self._packed.blobs) > 1:
            unit.profile = _with_snapshot(unit.profile)
        unit.cache_key, unit.arguments = key, argument_text(args, kwargs) if work.call else None
        if keys is not None:
            unit.files, unit.holds = files, keys.held(inputs)
        if keys is not None and keys.may_run_other_code and not self._is_met(unit, drafts):
            from .cache.keys import unique

            unit.cache_key, unit.joins = unique(), None
        drafts.units.append(unit)

    def _is_met(self, unit: Unit, drafts: Drafts) -> bool:
        """Whether an earlier outcome or an earlier run's unfinished unit stands in for a unit, so it will not run."""
        if unit.files is not None and unit.files.traced:  # Only its agent may know.
            return False
        attach_outcomes(self._connection.store, alone := Drafts([unit], drafts.blobs))
        drafts.refresh += alone.refresh
        earlier = self._connection.lookup(unit.uid)
        return unit.cached or (earlier is not None and earlier.state not in FINAL and not alone.refresh)

    def _call(
        self, function: Callable[..., Any], drafts: Drafts, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Work, list[str], Sequence[DeclaredPath]]:
        store, packed = self._connection.store, self._packed
        call, inputs, references, paths = pickled_arguments(function, args, kwargs, store)
        if packed is None or (references and not references <= packed.covers and not packed.released):
            self._needed = self._needed.union(references) if references else self._needed
            packed = self._packed = packed_function(function, self._connection, self._manager, self._needed)
            if self._workers is not None:
                packed = self._packed = self._workers.mark(packed)
        if packed.released:
            call, inputs, _, _ = pickled_arguments(function, args, kwargs, store, released=True)
        drafts.blobs.update(packed.blobs)
        return Work(self._template.settings, packed.blob, call), inputs, paths


@lru_cache(maxsize=1024)
def _with_snapshot(profile: bytes) -> bytes:
    """An agent of the first release would not fetch the snapshot, so the unit must not go to one."""
    needs = profile_of(profile)
    return encode(replace(needs, requires=tuple(sorted({*needs.requires, Feature.CODE_SNAPSHOTS.value}))))


def draft_new(
    connection: Connection, manager: str, descriptions: Iterable[Any], kind: "type[lazy.ComputeUnitDescription]"
) -> Drafts:
    """Check descriptions as instances of `kind`, and draft a unit for each. An error says which one is wrong.

    Each is drafted before the next is taken, since a generator may yield the same one again after it has changed it.
    """
    drafts = Drafts()
    template, earlier = None, None
    for position, description in enumerate(descriptions):
        try:
            chosen = kind.checked(description)
            shared = chosen | dict.fromkeys(chosen.keys() & _OF_THE_CALL)
            # Equal metadata may still differ in JSON, as 1 and True do. An Input equals an Output.
            if template is None or shared != earlier or "metadata" in shared or template.declared:
                template, earlier = Template(chosen), shared
            drafter = Drafter(connection, manager, template, chosen.get("function"))
            drafter.add(drafts, chosen.get("args", ()), chosen.get("kwargs", {}))
        except BadParameter as error:
            count = len(descriptions) if isinstance(descriptions, Sized) else None
            which = "" if count == 1 else f"Unit {position + 1}{f' of {count}' if count else ''}: "
            raise type(error)(f"{which}{error} Nothing was submitted.") from error.__cause__
    return drafts


def draft_retries(connection: Connection, units: list[Unit], changes: Mapping[str, Any]) -> Drafts:
    """Draft new records for final units, with `changes` to their description fields.

    Units whose dropped results they need are drafted too, without the changes.
    """
    from .cache.keys import CacheKeys, unique  # Both are slow to import, and most scripts retry nothing.
    from .code.mending import with_present_code

    if fixed := [name for name in _FIXED if name in changes]:
        raise BadParameter(f"A retry cannot change {fixed[0]}. Submit a new unit instead.")
    units = [*units, *ended_replicas(connection, units)]
    checked, asked_for = lazy.ComputeUnitDescription.checked(changes), {unit.uid for unit in units}
    units = [*units, *dropped_inputs(connection, units)]
    drafts = Drafts()
    # A unit's key matches nothing until the loop below has worked out the new one.
    renewed = {unit.uid: unique() for unit in units}
    mended: dict[Value, Value] = {}
    unknown: set[Value] = set()
    for record in sorted(units, key=lambda each: each.order):
        work = decode_work(connection.read(record, record.work))
        replaced, changed = (changes, checked) if record.uid in asked_for else ({}, {})
        kept = {name: value for name, value in chosen_fields(record, work).items() if name not in replaced}
        function: dict[str, Any] = {"function": work.function} if work.function is not None else {}
        if Feature.DEDICATED_WORKERS in record.needs.requires:
            kept["requires"] = (Feature.DEDICATED_WORKERS.value,)
        if (part := record.needs.actor) is not None:
            function["actor"] = part
        template = Template(kept | changed | function, settings_of(work.settings).folder)
        inputs = [uid for uid, need in record.parents if need is Need.RESULT]
        stored = work.function
        if stored is not None and stored not in mended:
            mended[stored] = with_present_code(stored, partial(connection.read, record), drafts.blobs)
            unknown.update([stored] if may_be_other_work(connection.read(record, stored)) else [])
        work = Work(template.settings, stored and mended[stored], work.call)
        drafts.units.append(unit := template.unit(record.uid, record.manager, work, drafts.blobs, inputs))
        unit.arguments, unit.holds = record.arguments, record.holds
        if Feature.CODE_SNAPSHOTS in record.needs.requires:
            unit.profile = _with_snapshot(unit.profile)
        if record.cache_key is not None:
            keys = CacheKeys(connection, record.manager, template, renewed=renewed)
            # The key of edited code cannot be worked out without loading it, and the old key must not name its outcome.
            same = work.function == stored and stored not in unknown and not record.holds
            key = record.cache_key if same or isinstance(template.chosen["cache"], str) else unique()
            key, unit.files = keys.with_files(keys.renew(key, inputs), template, inputs)
            unit.cache_key = renewed[record.uid] = key
        elif not replaced and work.function == stored and stored not in unknown:
            del renewed[record.uid]
    refuse_if_held(connection, [each for each in units if renewed.get(each.uid) != each.cache_key])
    return drafts
